"""Replayed steps give the answers of plain ones. A stand-in for CUDA's graphs records each operation on the CPU."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_lora._generation import replay
from lightning_lora._generation.complete import complete
from lightning_lora._generation.request import Sampling
from tests import tiny
from tests.generation.test_batching import CONTINUOUS, Tokens, alone, ours, prompts, watch_inputs
from tests.generation.test_sampling import repeated, sample


class Graph(TorchDispatchMode):
    """As on a GPU, a replay runs no Python, reads the tensors that were recorded, and the host can read none."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "item", "is_nonzero"):
            raise RuntimeError("called a synchronizing operation")
        result = func(*args, **kwargs or {})
        self.operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self, output):
        new = {}

        def current(tensor):
            return new.get(id(tensor), tensor)

        for func, args, kwargs, result in self.operations:
            args, kwargs = tree_map_only(torch.Tensor, current, (args, kwargs))
            new |= zip(map(id, tree_leaves(result)), tree_leaves(func(*args, **kwargs)), strict=True)
        return output.copy_(new[id(output)])


@pytest.fixture
def graphs(monkeypatch):
    """Call it to turn them on. It returns the counts of recordings and replays."""
    counts = Counter()

    def record(run, device):
        counts["recorded"] += 1
        with Graph() as graph:
            output = run()
        return lambda: counts.update(["replayed"]) or graph.replay(output)

    def turn_on():
        monkeypatch.setattr(replay, "has_graphs", lambda _: True)
        monkeypatch.setattr(replay, "record", record)
        monkeypatch.setattr(replay, "refusing_to_wait", Graph)
        return counts

    return turn_on


@pytest.mark.parametrize("name", CONTINUOUS.split())
def test_each_architecture_answers_as_it_does_alone(name, graphs, caplog):
    model = tiny.model(name, **{"attn_implementation": "eager"} if name == "gemma2" else {})
    expected = [alone(model, ids, 20) for ids in prompts()]
    counts = graphs()
    assert ours(model, prompts(), 20) == expected
    assert counts["replayed"] or not replay.may_replay(model)
    assert "CUDA graph" not in caplog.text


@pytest.mark.parametrize("rows", [5, 72])
@pytest.mark.parametrize("shared", [0, 40])
def test_samples_are_those_of_plain_steps_as_the_cache_grows_and_shrinks(rows, shared, graphs):
    model, given = tiny.model(), repeated(prompts(shared, (3, 60, 1, 8, 70, 2)), 12 if rows > 5 else 2)
    expected = sample(model, given, 90, rows)
    counts = graphs()
    for found, plain in zip(sample(model, given, 90, rows), expected, strict=True):
        assert found.tokens == plain.tokens and found.log_probs == pytest.approx(plain.log_probs, abs=1e-4)
    assert counts["replayed"] > 4 * counts["recorded"] > 4


def test_one_prompt_is_streamed_from_a_graph(graphs):
    model, ids, pieces = tiny.model(), prompts()[1], []
    model.generation_config.min_new_tokens = 30
    expected, _ = alone(model, ids, 30)
    graphs()
    complete(model, Tokens(), [ids], Sampling(4))  # the model is tried once
    passes = watch_inputs(model)

    class Text(Tokens):
        def decode(self, ids, after):
            return "".join(map(chr, ids))

    (found,) = complete(model, Text(), [ids], Sampling(30), on_text=pieces.append)
    assert found.text == "".join(map(chr, expected)) and pieces == list(found.text)
    assert len(passes) == 5  # the prompt, and two for each size of the cache


def test_a_step_that_the_host_reads_is_not_recorded(graphs, caplog):
    model = tiny.model()
    model.model.norm.register_forward_hook(lambda _, __, out: out / out.abs().max().item())
    expected = [alone(model, ids) for ids in prompts()]
    counts = graphs()
    assert ours(model, prompts()) == expected
    assert not counts and "CUDA graph" not in caplog.text


@pytest.mark.parametrize("record", [lambda *_: 1 / 0, lambda run, _: lambda: 2 * run()], ids=["fails", "differs"])
def test_a_faulty_graph_is_left_unused(record, graphs, monkeypatch, caplog):
    model = tiny.model()
    expected = [alone(model, ids) for ids in prompts()]
    graphs()
    monkeypatch.setattr(replay, "record", record)
    assert ours(model, prompts()) == expected
    assert caplog.text.count("without a CUDA graph") == 1
