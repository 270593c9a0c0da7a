"""Samples follow stock transformers' distribution, and a step's work does not grow with its rows."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_lora._generation import batch
from lightning_lora._generation.complete import complete
from lightning_lora._generation.continuous import Limits
from lightning_lora._generation.request import Sampling, seed_of_prompt
from lightning_lora._generation.sampler import draw
from lightning_lora.errors import UserError
from tests import tiny
from tests.generation.test_batching import CONTINUOUS, Tokens, prompts, text, watch_inputs


def sample(model, given, count=8, rows=None, seed=0, **options):
    sampling = Sampling(count, seed=seed, **{"temperature": 1.0} | options)
    return complete(model, Tokens(), given, sampling, limits=rows and Limits(rows), with_log_probs=True)


def repeated(given, times):
    return [ids for ids in given for _ in range(times)]


def assert_follows(tokens, probabilities):
    """By Pearson's statistic, within four standard deviations."""
    counts, possible = torch.bincount(tokens, minlength=len(probabilities)), probabilities > 0
    assert not counts[~possible].any()
    expected = probabilities[possible] * len(tokens)
    freedom = len(expected) - 1
    assert ((counts[possible] - expected) ** 2 / expected).sum() <= freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("vocabulary", [2, 16, 17, 50])
@pytest.mark.parametrize("changing", ["seed", "position"])
def test_draws_follow_the_softmax(vocabulary, changing):
    scores = torch.randn(vocabulary)
    scores[2::3] = -torch.inf
    keys = [range(6000), [7] * 6000][:: 1 if changing == "seed" else -1]
    assert_follows(draw(scores.expand(6000, -1), *keys), scores.softmax(-1))


def test_rounding_seldom_changes_a_draw():
    scores = torch.randn(300, 20_000) * 3
    tokens, rounded = (draw(one, range(300), [0] * 300) for one in (scores, scores.bfloat16().float()))
    assert (tokens != rounded).sum() <= 12


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize(
    ("options", "config"),
    [
        ({"temperature": 0.05, "top_k": 6}, {}),
        ({"temperature": 0.03, "top_p": 0.5}, {"repetition_penalty": 1.5}),
        ({"temperature": 0.05}, {"min_p": 0.3, "no_repeat_ngram_size": 1}),
    ],
    ids=str,
)
def test_samples_follow_the_scores_of_stock_transformers(name, options, config):
    model, ids = tiny.model(name), text(60, 0)
    model.generation_config.update(**config)
    returned = {"output_scores": True, "return_dict_in_generate": True}
    stock = model.generate(torch.tensor([ids]), do_sample=True, max_new_tokens=1, **{"top_k": 0} | options, **returned)
    found = complete(model, Tokens(), [ids] * 300, Sampling(1, seed=0, **options))
    assert_follows(torch.tensor([one.tokens[0] for one in found]), stock.scores[0][0].softmax(-1))


@pytest.mark.parametrize("name", [*CONTINUOUS.split(), "lfm2"])
@pytest.mark.parametrize("shared", [0, 40])
def test_log_probabilities_of_grouped_samples_are_stock_transformers(name, shared):
    model = tiny.model(name, **{"attn_implementation": "eager"} if name == "gemma2" else {})
    given = repeated(prompts(shared, (3, 19, 1, 8)), 3)
    for ids, found in zip(given, sample(model, given, rows=10, temperature=0.7), strict=True):
        logits = model(input_ids=torch.tensor([[*ids, *found.tokens]])).logits[0, len(ids) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(logits)), found.tokens]
        assert found.log_probs == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("rows", [1, 3, 5, 64])
@pytest.mark.parametrize("lengths", [(30,), (30, 1, 17, 70)])
def test_a_sample_in_a_group_is_the_one_that_its_seed_gives_alone(rows, lengths):
    model = tiny.model("mistral", sliding_window=24)
    given = repeated(prompts(0, lengths), 4)[1:]
    alone = [sample(model, [ids], 30, seed=seed_of_prompt(0, row))[0].tokens for row, ids in enumerate(given)]
    assert [one.tokens for one in sample(model, given, 30, rows)] == alone
    assert len(set(map(len, alone))) > 1


def test_neighbouring_seeds_share_no_sample():
    model, given = tiny.model(), repeated(prompts(0, (9,)), 8)
    model.generation_config.min_new_tokens = 8
    assert len({tuple(one.tokens) for seed in range(4) for one in sample(model, given, seed=seed)}) == 32


def test_a_prompt_is_computed_and_stored_once_for_its_samples(monkeypatch):
    model, given = tiny.model(max_position_embeddings=1024), repeated(prompts(0, (500, 480)), 8)
    sample(model, given, 1)  # the model is tried once
    caches, make = [], batch.KVCache
    monkeypatch.setattr(batch, "KVCache", lambda *args: caches.append(make(*args)) or caches[-1])
    shapes = watch_inputs(model)
    sample(model, given, 1)
    (cache,) = caches
    stored = sum(len(keys) * keys.shape[2] for keys, _ in (cache.groups.layers[0], cache.rows.layers[0]))
    assert sum(shape.numel() for shape in shapes) == 499 + 479 + 16
    assert stored <= 2 * 512 + 16 * 64


class Steps(TorchDispatchMode):
    """Each operation and its shapes, from one pass of the model to the next. A read by the host is "wait"."""

    def __init__(self, model, monkeypatch):
        super().__init__()
        self.steps = [[]]
        model.register_forward_pre_hook(lambda *_: self.steps.append([]))
        to_list = torch.Tensor.tolist
        monkeypatch.setattr(torch.Tensor, "tolist", lambda one: self.steps[-1].append(("wait", ())) or to_list(one))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        waits = name in ("_local_scalar_dense", "nonzero", "equal", "is_nonzero", "masked_select", "item")
        self.steps[-1].append(("wait" if waits else name, getattr(result, "shape", ())))
        return result


@pytest.mark.parametrize("samples", [1, 8])
def test_a_step_waits_once_and_its_operations_do_not_grow_with_the_rows(samples, monkeypatch):
    model = tiny.model()
    model.generation_config.update(repetition_penalty=1.1, suppress_tokens=list(Tokens.stops))
    sample(model, prompts(), 1)
    counts = []
    for count in (2, 5):
        with Steps(model, monkeypatch) as seen:
            sample(model, repeated(prompts(0, [9] * count), samples), 4, top_p=0.9)
        counts.append(Counter(name for name, _ in seen.steps[2]))
        monkeypatch.undo()
    assert counts[0] == counts[1] and counts[0]["wait"] == 1


def test_steps_have_few_shapes(monkeypatch):
    model, given = tiny.model(), repeated(prompts(0, range(5, 21)), 8)
    sample(model, given, 1)
    shapes = watch_inputs(model)
    with Steps(model, monkeypatch) as seen:
        found = sample(model, given, 60)
    rows = {8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 112, 128, *range(1, 8)}
    assert len({len(one.tokens) for one in found}) > 30
    assert {shape[1] for shape in shapes[1:]} <= rows
    key_counts = {shape[-1] for step in seen.steps[2:] for name, shape in step if name.endswith("softmax")}
    assert key_counts - {tiny.VOCABULARY} == {48, 64, 80, 96}  # the longest prompt's 32, and an answer's


@pytest.mark.parametrize("count", [1, 2])
def test_logits_that_overflow_are_refused(count):
    model = tiny.model()
    sample(model, prompts())
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(UserError, match="infinite or NaN"):
        sample(model, prompts()[:count])
