"""What training and decoding share: a model's traits, patches, trials and the plumbing of attention."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn
from transformers import masking_utils

from lightning_lora import LoRAModule
from lightning_lora._models.attention_interface import attention_set, hidden_keys
from lightning_lora._models.patching import FunctionPatch, attributes_set
from lightning_lora._models.traits import ModelTraits
from lightning_lora._models.trial import Failure, agree, attempt
from tests import tiny
from tests.generation.test_batching import alone, ours, prompts


def test_traits_need_no_weights():
    with torch.device("meta"):
        names = ("llama", "gemma2", "gpt_oss", "lfm2", "llama4", "phi3_longrope")
        llama, gemma2, gpt_oss, lfm2, llama4, phi3 = (ModelTraits(tiny.model(name)) for name in names)
    assert (llama.stock_attention, llama.has_mixers, llama.longrope_limit) == ("sdpa", False, math.inf)
    assert gemma2.stock_attention == "eager" and not gemma2.is_eager_only
    assert gpt_oss.is_eager_only and gpt_oss.has_sinks
    assert lfm2.has_mixers and not lfm2.caches_only_keys_and_values
    assert llama4.has_chunked_attention and llama4.temperature_limit == 8
    assert phi3.longrope_limit == 20


def test_nested_patches_run_hooks_and_come_off_after_an_error():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    layer.register_forward_hook(lambda _, __, out: out + 1)
    with FunctionPatch(layer, torch.neg):
        with pytest.raises(KeyError), FunctionPatch(layer, torch.exp):
            assert torch.equal(layer(x), x.exp() + 1)
            raise KeyError
        assert torch.equal(layer(x), 1 - x)
    assert "forward" not in vars(layer)


def test_attributes_come_back_and_new_ones_go():
    layer = nn.Identity().eval()
    with pytest.raises(KeyError), attributes_set(layer, training=True, scale=2):
        assert layer.training and layer.scale == 2
        raise KeyError
    assert not layer.training and not hasattr(layer, "scale")


def test_a_failed_attempt_keeps_no_tensor_and_lack_of_memory_is_no_failure():
    made = []

    def failing(error):
        tensor = torch.ones(1)
        made.append(weakref.ref(tensor))
        raise error("first\nsecond")

    gc.disable()
    try:
        failure = attempt(failing, NotImplementedError)
        assert isinstance(failure, Failure) and made[0]() is None
    finally:
        gc.enable()
    assert failure.first_line == "first" and failure.unsupported is None
    with pytest.raises(torch.OutOfMemoryError):
        attempt(failing, torch.OutOfMemoryError)


def test_agreement_is_relative_and_neither_overflows_nor_accepts_nan():
    expected = torch.full((100,), 30000, dtype=torch.float16)  # its norm is beyond fp16
    assert agree(expected * 1.01, expected, 0.02) and not agree(expected * 1.05, expected, 0.02)
    assert not agree(expected * torch.nan, expected, 0.02)


def test_a_sliding_window_hides_what_that_of_transformers_does():
    queries, keys = torch.arange(4, 9), torch.arange(9)
    seen = masking_utils.sliding_window_causal_mask_function(3)(0, 0, queries[:, None], keys)
    assert torch.equal(hidden_keys(queries, keys, 3), ~seen)


def test_setting_the_attention_for_a_while_leaves_a_vision_tower_alone():
    model = tiny.model("gemma3_vision")
    parts = (model.config.text_config, model.config.vision_config)
    with attention_set(model, "eager"):
        assert [part._attn_implementation for part in parts] == ["eager", "sdpa"]
    assert [part._attn_implementation for part in parts] == ["sdpa", "sdpa"]


@pytest.mark.parametrize(("value", "is_refused"), [(1.0, True), (False, False), (None, False)])
def test_training_and_decoding_refuse_the_same_unknown_argument(value, is_refused, caplog):
    def model():
        built = tiny.model()
        built.model.layers[0].self_attn.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"novelty": value}), with_kwargs=True
        )
        return built

    reason = "its attention takes novelty"
    assert LoRAModule(model()).execution_path()["slower_because"] == (reason if is_refused else None)
    caplog.clear()
    assert ours(model(), prompts()[:2]) == [alone(model(), ids) for ids in prompts()[:2]]
    assert (reason in caplog.text) == is_refused
