import copy
import math

import pytest
import torch
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision

from lightning_lora import LoRAModule
from lightning_lora.callbacks import LossScaling
from lightning_lora.errors import DivergedError, UserError
from tests import judge, runs, tiny, toy

INF = math.inf


def fp16():
    return {"plugins": [MixedPrecision("16-mixed", "cpu")]}


def logged(scaling, factors, name="loss_scale", **options):
    watch = runs.Watch()
    runs.trainer(watch, scaling, **options).fit(toy.Toy(), toy.batches(*factors))
    return watch.series(name)


@pytest.mark.parametrize(
    ("options", "factors", "expected"),
    [
        ({}, [INF, 1, 1, 1], [512, 512, 1024, 1024]),
        ({}, [1, math.nan, 1, 1], [1024, 512, 512, 1024]),
        ({"max_scale": 2048}, [1] * 4, [1024, 2048, 2048, 2048]),
        ({"min_scale": 400}, [INF] * 3, [512, 400, 400]),
        ({"dynamic": False}, [INF, 1, 1], [1024] * 3),
    ],
)
def test_the_scale_backs_off_and_grows_within_its_bounds(options, factors, expected):
    assert logged(LossScaling(1024, growth_interval=2, **options), factors) == expected


def test_it_equals_torchs_scaler_through_real_fp16_overflows():
    factors = [1.0, 1.0, 300.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]
    module, watch, scaling = toy.Toy(), runs.Watch(), LossScaling(2**20, growth_interval=2)
    runs.trainer(watch, scaling, gradient_clip_val=0.1, **fp16()).fit(module, toy.batches(*factors))

    twin, scales = toy.Toy(), []
    optimizer, scaler = twin.configure_optimizers(), torch.amp.GradScaler("cpu", 2.0**20, growth_interval=2)
    for batch in toy.batches(*factors):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = twin.training_step(batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert watch.series("loss_scale") == scales
    assert 2 <= scaling.skipped_steps < 8
    judge.assert_identical(module.state_dict(), twin.state_dict())


class Snapshots(Callback):
    def __init__(self):
        self.taken = []

    def on_train_batch_end(self, trainer, module, *_):
        self.taken.append(copy.deepcopy((module.state_dict(), trainer.optimizers[0].state_dict()["state"])))


@pytest.mark.parametrize("clipping", ["norm", "value"])
@pytest.mark.parametrize("options", [dict, lambda: {"precision": "bf16-mixed"}, fp16])
def test_a_nan_batch_leaves_weights_and_optimizer_untouched(options, clipping):
    module, snapshots, watch = LoRAModule(tiny.model(), weight_decay=0.1), Snapshots(), runs.Watch()
    module.model.model.embed_tokens.weight[260] = math.nan
    good, bad = tiny.padded(tiny.rows()), tiny.padded(tiny.rows())
    bad["input_ids"][0, 0] = 260
    trainer = runs.trainer(snapshots, watch, gradient_clip_val=1e-3, gradient_clip_algorithm=clipping, **options())
    trainer.fit(module, runs.loader(good, bad, good))
    judge.assert_identical(snapshots.taken[1], snapshots.taken[0])
    assert snapshots.taken[2][1][0]["step"] == 2
    assert watch.series("skipped_steps") == [0, 1, 1]
    assert watch.series("loss_scale") == ([65536, 32768, 32768] if options is fp16 else [1, 1, 1])


@pytest.mark.parametrize("tokens", [1000, 30])
def test_fp16_overflows_until_the_scale_fits_and_then_has_the_true_gradient(tokens):
    torch.manual_seed(0)
    module, watch = LoRAModule(tiny.model(), dtype="float16", micro_batch_tokens=tokens), runs.Watch()
    judge.stir(module.model)
    twin, scaling = judge.peft_twin(tiny.model(), module.model), LossScaling(2**24)
    judge.mean_loss(twin, tiny.rows()).backward()
    runs.trainer(watch, scaling, max_epochs=12).fit(module, runs.loader(tiny.padded(tiny.rows())))
    assert 0 < scaling.skipped_steps < 12
    judge.assert_same(next(filter(None, watch.gradients)), judge.gradients(twin), 0.02)


def test_disabled_it_neither_scales_nor_skips():
    module, scaling = toy.Toy(), LossScaling(1024, enabled=False)
    runs.trainer(scaling).fit(module, toy.batches(math.nan))
    assert (scaling.scale, scaling.skipped_steps) == (1, 0)
    assert module.net[0].weight.isnan().all()


def test_too_many_skips_in_a_row_stop_the_run_with_advice():
    assert logged(LossScaling(max_consecutive_skips=3), [INF, INF, 1, INF, INF], "skipped_steps") == [1, 2, 2, 3, 4]
    with pytest.raises(DivergedError, match=r"3 steps in a row.*Lower the learning rate"):
        logged(LossScaling(max_consecutive_skips=3), [INF] * 9)


def manual():
    module = toy.Toy()
    module.automatic_optimization = False
    return module


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (manual, {}, "automatic optimization"),
        (toy.Toy, {"precision": "16-true"}, "fp32 copy"),
        (toy.Toy, {"precision": "bf16-true"}, "fp32 copy"),
        (lambda: toy.Toy().half(), {}, "fp16, where small updates vanish"),
        (toy.Toy, {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"}, "by value"),
        (
            lambda: toy.Toy(lambda ps: torch.optim.AdamW(ps, fused=True)),
            {"gradient_clip_val": 1, "precision": "bf16-mixed"},
            "fused",
        ),
        (lambda: toy.Toy(torch.optim.LBFGS), {}, "LBFGS"),
    ],
)
def test_what_it_cannot_make_right_is_refused_at_set_up(module, options, message):
    trainer = runs.trainer(LossScaling(), **options)
    with pytest.raises(UserError, match=message):
        trainer.fit(module(), toy.batches(1.0))
    assert trainer.global_step == 0


def test_a_modules_own_scheduler_gets_a_warning():
    module = toy.Toy(lambda ps: ([o := toy.adam(ps)], [torch.optim.lr_scheduler.StepLR(o, 1)]))
    with pytest.warns(UserWarning, match="moves on skipped steps"):
        runs.trainer(LossScaling()).fit(module, toy.batches(1.0))
