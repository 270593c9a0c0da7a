import math

import pytest
import torch
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision
from transformers import get_cosine_with_min_lr_schedule_with_warmup

from lightning_lora import LoRAModule
from lightning_lora.callbacks import LossScaling, WarmupCosine
from lightning_lora.errors import UserError
from tests import runs, tiny, toy


def rates(schedule, factors, *others, module=None, **options):
    watch = runs.Watch()
    runs.trainer(schedule, watch, *others, **options).fit(module or toy.Toy(), toy.batches(*factors))
    return watch.rates


def test_the_default_equals_transformers_and_counts_updates_not_batches():
    optimizer = toy.adam([torch.zeros(1)])
    stock = get_cosine_with_min_lr_schedule_with_warmup(optimizer, 2, 20, min_lr_rate=0.1)
    expected = [0.1 * stock.lr_lambdas[0](step) for step in range(20)]
    assert rates(WarmupCosine(), [1.0] * 29, accumulate_grad_batches=3, max_epochs=2) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("warmup", "decay", "expected"),
    [(0, 2, [10, 6, 2, 2, 2]), (2, 2, [0, 5, 2, 2, 2]), (4, 1, [0, 2.5, 5, 7.5, 2]), (0, 0, [2] * 5)],
)
def test_edge_cases_end_flat_at_min_lr(warmup, decay, expected):
    found = rates(WarmupCosine(warmup, decay_steps=decay, min_lr=0.02), [1.0] * 5)
    assert found == pytest.approx([value / 100 for value in expected])


@pytest.mark.parametrize("scaler", ["ours", "lightning", "lightning-fused"])
def test_a_skipped_update_does_not_move_the_schedule(scaler):
    module = toy.Toy(lambda parameters: torch.optim.Adam(parameters, lr=0.1, fused="fused" in scaler))
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))
    others = [LossScaling(4)] * (scaler == "ours")
    found = rates(WarmupCosine(10), [1.0, math.inf, math.nan, 1.0, 1.0], *others, module=module, plugins=[plugin])
    assert found == pytest.approx([0, 0.01, 0.01, 0.01, 0.02])


def test_each_group_keeps_its_own_peak():
    module = toy.Toy(lambda ps: torch.optim.SGD([{"params": [next(ps)], "lr": 0.01}, {"params": list(ps)}], lr=0.1))
    trainer = runs.trainer(WarmupCosine(4))
    trainer.fit(module, toy.batches(1.0, 1.0))
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == pytest.approx([0.005, 0.05])


def test_set_learning_rate_moves_the_peak_and_lasts():
    class Raise(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 2:
                module.set_learning_rate(1e-2)

    module, watch = LoRAModule(tiny.model()), runs.Watch()
    module.set_learning_rate(1e-3)
    runs.trainer(WarmupCosine(4, decay_steps=6), Raise(), watch).fit(
        module, runs.loader(*[tiny.padded(tiny.rows())] * 7)
    )
    assert watch.rates == pytest.approx([0, 2.5e-4, 5e-3, 7.5e-3, 1e-2, 5.5e-3, 1e-3])
    assert (watch.series("lr"), module.learning_rate) == (pytest.approx(watch.rates), 1e-2)


def test_what_it_cannot_schedule_is_refused():
    scheduled = toy.Toy(lambda ps: ([o := toy.adam(ps)], [torch.optim.lr_scheduler.StepLR(o, 1)]))
    with pytest.raises(UserError, match="second scheduler"):
        rates(WarmupCosine(), [1.0], module=scheduled)
    with pytest.raises(UserError, match="length is unknown"):
        rates(WarmupCosine(), [1.0], max_epochs=-1)
    with pytest.raises(UserError, match="above the learning rate"):
        rates(WarmupCosine(min_lr=1), [1.0])
