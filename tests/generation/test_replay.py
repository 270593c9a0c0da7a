"""Replayed steps give the answers of plain ones. The graphs are a stand-in's, on the CPU."""

import pytest

from lightning_lora._generation import replay
from lightning_lora._generation.complete import complete
from lightning_lora._generation.request import Sampling
from tests import tiny
from tests.generation.test_batching import CONTINUOUS, Tokens, alone, ours, prompts, watch_inputs
from tests.generation.test_sampling import repeated, sample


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
    counts = graphs()

    class Text(Tokens):
        def decode(self, ids, after):
            return "".join(map(chr, ids))

    (found,) = complete(model, Text(), [ids], Sampling(30), on_text=pieces.append)
    assert found.text == "".join(map(chr, expected)) and pieces == list(found.text)
    assert counts == {"recorded": 2, "replayed": 29}  # one for each size of the cache, and one replay is the trial


def test_a_step_that_the_host_reads_is_not_replayed(graphs, caplog):
    model = tiny.model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    expected = [alone(model, ids) for ids in prompts()]
    counts = graphs()
    assert ours(model, prompts()) == expected
    assert counts == {"recorded": 1} and "CUDA graph" not in caplog.text


def test_a_hook_sees_every_step(graphs):
    model = tiny.model()
    model.generation_config.min_new_tokens = 9
    counts, passes = graphs(), watch_inputs(model)
    ours(model, prompts()[:1], 9)
    assert len(passes) == 9 and not counts


def test_a_faulty_graph_is_left_unused(graphs, caplog):
    model = tiny.model()
    expected = [alone(model, ids) for ids in prompts()]
    graphs(faulty=True)
    assert ours(model, prompts()) == expected
    assert caplog.text.count("without a CUDA graph") == 1
