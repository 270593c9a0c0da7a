"""Replayed passes give the gradients of plain ones. test_cuda.py runs these checks on real graphs too."""

import copy
import weakref
from itertools import cycle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback

from lightning_lora import LoRAModule
from lightning_lora._adapters.lora import LoRALinear
from lightning_lora._forward import replay
from lightning_lora._forward.batch import Row
from lightning_lora._forward.fixed_packing import FixedPacking, Shape, most_tokens
from lightning_lora._forward.packing import Packing
from lightning_lora.callbacks import LossScaling, PhaseProfiler
from tests import judge, runs, tiny

# The third shares a graph with the second, the fourth needs more memory, and the last two go back.
LENGTHS = [(23, 5, 14), (30, 9, 41, 7), (12, 50, 3), (140, 90, 60, 33), (8, 40), (130, 100, 70)]


class Gradients(runs.Watch):
    """With the weights of each step."""

    def __init__(self):
        super().__init__()
        self.weights = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        trained = {name: one for name, one in module.named_parameters() if one.grad is not None}
        self.gradients.append({name: one.grad.cpu().clone() for name, one in trained.items()})
        self.weights.append({name: one.cpu().clone() for name, one in module.state_dict().items()})


def check_run(make, *callbacks, prefix=0, tolerance=1e-4, **trainer):
    """Each step against a plain one on the CPU in float32, from the same weights. Returns the passes replayed."""
    prefixes = cycle(np.atleast_1d(prefix).tolist())
    batches = [tiny.padded(tiny.rows(lengths, seed, next(prefixes))) for seed, lengths in enumerate(LENGTHS)]
    module, watch = make(), Gradients()
    judge.stir(module.model)
    runs.trainer(watch, LossScaling(256), *callbacks, **trainer).fit(module, runs.loader(*batches))
    plain = make(dtype="float32", compile_kernels=False).cpu()
    for batch, weights, found in zip(batches, watch.weights, watch.gradients, strict=True):
        plain.load_state_dict(weights)
        plain.zero_grad()
        plain.training_step(batch).backward()
        expected = {name: one.grad for name, one in plain.named_parameters() if one.grad is not None}
        judge.assert_same(found, expected, tolerance)
    return module.execution_path()["replayed_passes"]


def maker(name="llama", kind=LoRAModule, **options):
    return lambda **own: kind(tiny.model(name), lr=1e-3, **options | own)


class TwoPasses(LoRAModule):
    def training_step(self, batch, batch_idx=0):
        reversed_ids = batch | {"input_ids": 200 - batch["input_ids"].clamp_max(200)}
        return super().training_step(batch) + 0.5 * super().training_step(reversed_ids)


@pytest.mark.parametrize("prefix", [0, 12])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("mistral", {"quantize": "nf4"}),
        ("gpt2", {"modules_to_save": ["ln_f"]}),
        ("qwen2", {"dora": True, "train_tokens": [3, 256]}),
    ],
)
def test_every_pass_after_the_first_is_replayed_with_the_plain_gradients(name, options, prefix, graphs):
    counts = graphs()
    assert check_run(maker(name, **options), PhaseProfiler(layers=False, report_interval=0), prefix=prefix) == 5
    assert counts["recorded"] < 2 * 5


def test_a_replayed_pass_equals_peft(graphs):
    graphs()
    module, rows = LoRAModule(tiny.model()), tiny.rows(prefix=12)
    judge.stir(module.model)
    twin = judge.peft_twin(tiny.model(), module.model)
    judge.mean_loss(twin, rows).backward()
    for given_rows in (tiny.rows(seed=1), tiny.rows(seed=2, prefix=11), rows):
        module.zero_grad()
        module.training_step(tiny.padded(given_rows)).backward()
    assert module.execution_path()["replayed_passes"] == 2
    judge.assert_same(judge.gradients(module.model), judge.gradients(twin))


def test_two_passes_before_one_backward_pass(graphs):
    graphs()
    assert check_run(maker(kind=TwoPasses)) == 11


def test_a_batch_of_several_passes(graphs):
    graphs()
    assert check_run(maker(micro_batch_tokens=100)) > 6


@pytest.mark.parametrize("options", [{"dropout": 0.1}, {"activation_checkpointing": True}, {"compile_kernels": False}])
def test_these_settings_replay_nothing(options, graphs):
    counts = graphs()
    runs.trainer(max_epochs=3).fit(maker(**options)(), runs.loader(tiny.padded(tiny.rows())))
    assert not counts


@pytest.mark.parametrize("name", ["gemma2", "llama4", "lfm2"])
def test_a_model_that_no_graph_can_hold_trains_plainly(name, graphs, caplog):
    graphs()
    assert check_run(maker(name), tolerance=1e-3) == 0
    assert "CUDA graph" not in caplog.text


def test_a_faulty_graph_is_left_unused(graphs, caplog):
    graphs(faulty=True)
    assert check_run(maker()) == 0
    assert caplog.text.count("without CUDA graphs") == 1


def halve_scales(model):
    for layer in model.modules():
        if isinstance(layer, LoRALinear):
            layer.scale /= 2


def replace_data(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 1.1


CHANGES = {
    "scale": halve_scales,
    "data": replace_data,
    "frozen": lambda model: model.model.layers[0].requires_grad_(False),
    "hook": lambda model: model.model.norm.register_forward_hook(lambda _, __, out: out * 2),
    "forward": lambda model: setattr(model.model.norm, "forward", lambda x: x),
    "layer": lambda model: setattr(model.model.layers[0], "input_layernorm", torch.nn.Identity()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_model_in_the_midst_of_a_run_takes_effect(change, graphs):
    graphs()
    check_change(change, 1e-3)


def check_change(change, tolerance, dtype="float32", **trainer):
    def gradients(**options):
        torch.manual_seed(0)
        module, watch = maker(dtype=dtype, **options)(), Gradients()
        judge.stir(module.model)
        changing = LambdaCallback(on_train_batch_start=lambda *args: args[3] == 3 and CHANGES[change](module.model))
        runs.trainer(watch, changing, LossScaling(256), **trainer).fit(
            module, runs.loader(*[tiny.padded(tiny.rows())] * 6)
        )
        return watch.gradients, module.execution_path()["replayed_passes"]

    (found, replayed), (expected, _) = gradients(), gradients(compile_kernels=False)
    for pair in zip(found, expected, strict=True):
        judge.assert_same(*pair, tolerance)
    assert replayed == (2 if change in ("hook", "forward") else 4)


def test_validation_and_sampling_keep_the_graphs_and_the_module_can_be_copied(graphs, base_folder):
    counts, module, batches = graphs(), LoRAModule(base_folder), runs.loader(*[tiny.padded(tiny.rows())] * 3)
    sampling = LambdaCallback(
        on_validation_end=lambda *_: (module.generate("Hi", max_new_tokens=1), copy.deepcopy(module.model))
    )
    runs.trainer(sampling, max_epochs=2).fit(module, batches, batches)
    assert module.execution_path()["replayed_passes"] == 5 and counts["recorded"] == 2
    judge.assert_identical(copy.deepcopy(module).state_dict(), module.state_dict())


def test_graphs_take_a_third_of_the_memory_and_make_way_for_a_long_pass(graphs, monkeypatch):
    graphs()
    monkeypatch.setattr(replay.PassReplayer, "_bytes", lambda _, tokens: tokens * 10**9)
    monkeypatch.setattr(replay, "free_memory", lambda _: 602 * 10**9)
    assert check_run(maker()) == 2  # the fourth has over 300 tokens


def test_passes_with_and_without_shared_prefixes_take_turns(graphs):
    graphs()
    assert check_run(maker("qwen3"), prefix=[0, 0, 40]) == 5


def test_distillation_is_replayed(graphs):
    graphs()
    assert check_run(lambda **own: LoRAModule(tiny.model(), teacher=tiny.model(seed=1), **own)) == 5


@pytest.mark.parametrize("ending", ["a long pass", "an error"])
def test_the_graphs_memory_is_free_after(ending, graphs, monkeypatch):
    graphs()
    monkeypatch.setattr(replay.PassReplayer, "_bytes", lambda _, tokens: tokens * 10**9)
    monkeypatch.setattr(replay, "free_memory", lambda _: 602 * 10**9)
    made, alive, make, embed = [], [], replay.PassGraphs, torch.nn.functional.embedding
    monkeypatch.setattr(replay, "PassGraphs", lambda *args: made.append(weakref.ref(one := make(*args))) or one)

    def watch_long_pass(ids, *args, **kwargs):
        if ids.numel() > 400:
            alive.append(made[0]() is not None)
        return embed(ids, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "embedding", watch_long_pass)
    module = maker(micro_batch_tokens=256)()
    batches = runs.loader(*(tiny.padded(tiny.rows(lengths)) for lengths in [(30, 9), (30, 9), (30, 40, 450)]))
    if ending == "an error":
        with pytest.raises(ZeroDivisionError):
            runs.trainer(LambdaCallback(on_train_batch_start=lambda *args: 1 / (2 - args[3]))).fit(module, batches)
        alive.append(made[0]() is not None)
    else:
        runs.trainer().fit(module, batches)
    assert alive == [False]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 1500), min_size=1, max_size=40), st.sampled_from([0, 1, 40, 2000]))
def test_a_shape_holds_the_pass_that_it_was_made_for(lengths, prefix):
    rows = [np.concatenate([np.zeros(prefix, int), np.full(n, row + 1)]) for row, n in enumerate(lengths)]
    packing = Packing([Row(ids, ids) for ids in rows], torch.device("cpu"), share=True)
    shape = Shape.around(packing, [])
    assert shape.holds(packing) and shape.tokens <= most_tokens(sum(packing.own))
    fixed = FixedPacking(shape, torch.from_numpy(shape.fill(packing)))
    queries, keys = fixed.spans.query_ends.diff(), fixed.spans.key_ends.diff()
    assert (queries.sum(), keys.sum()) == shape[:2] and keys[: len(rows)].tolist() == list(map(len, rows))
    assert (queries > 0).all() and (queries <= keys).all() and keys.max() <= shape.longest
