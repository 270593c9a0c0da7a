"""Whatever shares its batch, a prompt gets the answer that stock transformers gives it alone."""

import random

import pytest
import torch
import transformers

from lightning_lora._generation.complete import complete
from lightning_lora._generation.continuous import Limits
from lightning_lora._generation.request import Sampling, seed_of_prompt
from tests import tiny

STOPS = set(range(243, 257))  # so many that the answers of a random model are uneven
CONTINUOUS = "llama qwen3 mistral gemma2 gpt2 gemma3_vision opt qwen3_moe gpt_oss gemma4 deepseek_v3"
PADDED = "bloom lfm2 qwen3_5"


class Tokens:
    """A prompter whose text is the tokens themselves."""

    stops, on_bytes = STOPS, False

    def decode(self, ids, after):
        return list(ids)


def text(length, seed):
    return random.Random(seed).choices(range(230), k=length)


def prompts(shared=40, lengths=(3, 19, 1, 8, 0, 5, 11)):
    return [text(shared, -1) + text(length, seed) for seed, length in enumerate(lengths)]


def ours(model, given, count=8, rows=3, **sampling):
    completions = complete(model, Tokens(), given, Sampling(count, **sampling), limits=Limits(rows))
    return [(one.text, one.finished) for one in completions]


def alone(model, ids, count=8, **options):
    inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
    output = model.generate(**inputs, max_new_tokens=count, eos_token_id=sorted(STOPS), pad_token_id=256, **options)
    *tokens, last = output[0, len(ids) :].tolist()
    return (tokens, True) if last in STOPS else ([*tokens, last], False)


def watch_inputs(model):
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda _, args, __: shapes.append(args[0].shape))
    return shapes


@pytest.mark.parametrize("name", [*CONTINUOUS.split(), *PADDED.split(), "llama4"])
def test_each_architecture_answers_as_it_does_alone(name, caplog):
    model = tiny.model(name, **{"attn_implementation": "eager"} if name == "gemma2" else {})
    expected = [alone(model, ids) for ids in prompts()]
    shapes = watch_inputs(model)
    assert ours(model, prompts()) == expected
    assert all(rows == 1 for rows, _ in shapes) == (name not in PADDED.split()) and "padded" not in caplog.text
    assert alone(model, prompts()[0]) == expected[0]  # its attention is its own again


@pytest.mark.parametrize("rows", [1, 2, 32])
def test_prompts_of_any_shape_share_a_batch(rows):
    first, second = text(50, 100), text(300, 101)
    given = [[*first, 1], [7], [*second, 2, 3], [*first, 4, 5], first, [*second, 9], [*first, 1], first[:20], [7, 8]]
    model = tiny.model("mistral", sliding_window=100)
    assert ours(model, given, rows=rows) == [alone(model, ids) for ids in given]


def test_long_answers_outgrow_their_slots():
    model = tiny.model()
    model.generation_config.min_new_tokens = 70
    assert ours(model, prompts()[:2], 75) == [alone(model, ids, 75) for ids in prompts()[:2]]


@pytest.mark.parametrize("outlier", [[], [[1, 2]]])
def test_a_shared_prefix_is_computed_once_and_a_finished_row_no_more(outlier):
    model, given = tiny.model(), prompts(lengths=(3, 19, 1, 8, 5, 11)) + outlier
    ours(model, given)  # the model is tried once
    shapes = watch_inputs(model)
    lengths = [len(tokens) + finished for tokens, finished in ours(model, given)]
    computed = sum(shape.numel() for shape in shapes)
    assert len(set(lengths)) > 2
    assert computed <= sum(map(len, given)) - 5 * 40 + sum(lengths) - len(given)
    assert len(shapes) <= 1 + sum(lengths) // 3 + max(lengths)  # a waiting row takes a free slot at once


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.8, "no_repeat_ngram_size": 1},
        {"min_length": 48, "forced_eos_token_id": 256, "encoder_repetition_penalty": 1.5},
        {"min_new_tokens": 3, "begin_suppress_tokens": list(range(150)), "suppress_tokens": list(range(170, 200))},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_generation_config_applies_to_each_row_as_if_alone(settings):
    model = tiny.model()
    model.generation_config.min_new_tokens = 8 if "repetition_penalty" in settings else None  # time to repeat itself
    plain = ours(model, prompts())
    model.generation_config.update(**settings)
    assert ours(model, prompts()) == [alone(model, ids) for ids in prompts()] != plain


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_sampled_row_has_its_own_seed_at_any_batch_size(name):
    model, given = tiny.model(name), prompts() + prompts()[:1]
    options = {"temperature": 0.8, "top_p": 0.9}
    state = torch.get_rng_state()
    expected = [ours(model, [ids], seed=seed_of_prompt(5, index), **options)[0] for index, ids in enumerate(given)]
    for rows in (2, 8):
        assert ours(model, given, rows=rows, seed=5, **options) == expected
    assert expected[0] != expected[-1] and torch.equal(state, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_row_at_the_position_limit_cuts_no_other_short(name):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny.model(name, max_position_embeddings=61, rope_parameters=rope)
    model.generation_config.min_new_tokens = 8
    assert ours(model, prompts()) == [alone(model, ids, min(8, 61 - len(ids))) for ids in prompts()]


def test_longrope_scales_each_row_by_its_own_length():
    model, given = tiny.model("phi3_longrope"), prompts(0, (4, 30, 12, 13, 20, 21, 9, 17))
    model.generation_config.min_new_tokens = 8
    assert ours(model, given) == [alone(model, ids) for ids in given]


def test_a_model_that_mixes_tokens_outside_attention_is_found_out_and_named(caplog):
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + out.mean(1, keepdim=True))
    given = prompts(lengths=(4, 4, 4))
    assert ours(model, given) == [alone(model, ids) for ids in given]
    assert "answers in padded batches" in caplog.text


def test_a_model_that_reads_its_padding_answers_one_prompt_at_a_time(caplog):
    config = transformers.RwkvConfig(vocab_size=tiny.VOCABULARY, hidden_size=16, num_hidden_layers=2)
    torch.manual_seed(0)
    model, given = transformers.RwkvForCausalLM(config).eval(), prompts(0, (2, 9, 2))
    assert ours(model, given) == [alone(model, ids) for ids in given]
    assert "one prompt at a time" in caplog.text


def test_fewer_rows_run_together_where_memory_is_short(monkeypatch):
    model = tiny.model()
    expected, shapes = ours(model, prompts()), watch_inputs(model)
    token_bytes = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, d_head, float32
    monkeypatch.setattr("lightning_lora._generation.complete.free_memory", lambda _: 3 * 60 * token_bytes)
    assert ours(model, prompts()) == expected
    assert len(shapes) == 1 + sum(len(tokens) + finished for tokens, finished in expected)  # one row at a time


def test_an_interruption_leaves_the_model_as_it_was():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = tiny.model().train()
    with pytest.raises(KeyboardInterrupt):
        complete(model, Tokens(), prompts(), Sampling(4), on_completion=interrupt)
    assert model.training and torch.is_grad_enabled()
    assert alone(model.eval(), prompts()[0]) == alone(tiny.model(), prompts()[0])
