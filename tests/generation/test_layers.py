"""The layers that decoding runs compute what the model's own do, and leave the model as it was."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from lightning_lora import LoRAModule, apply_lora, load_base
from lightning_lora._adapters.parts import without_adapters
from lightning_lora._generation.layers import decoding_layers, merge_where_exact
from lightning_lora._generation.linear import DecodingLinear, LowRank
from lightning_lora._models.nf4.tensor import NF4Tensor
from tests import judge, tiny
from tests.exports import logits, stock_answer, trained

HELLO = [{"role": "user", "content": "Hello"}]


def adapted(model, **options):
    judge.stir(apply_lora(model, **options))
    return model.eval()


def error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize(("threads", "d_out"), [(2, 12), (5, 12), (2, 13)])
@pytest.mark.parametrize("tokens", [1, 5, 200])
def test_a_linear_layer_is_right_for_any_threads_and_tokens(threads, d_out, tokens, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    weight, bias, a, b, x = map(torch.randn, [(d_out, 8), (d_out,), (2, 8), (d_out, 2), (2, tokens, 8)])
    found = DecodingLinear(weight, bias, LowRank(a, b, 0.5))(x)
    torch.testing.assert_close(found, F.linear(x, weight + 0.5 * b @ a, bias), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_the_logits_are_pefts_and_the_weights_stay_identical(name, quantize, dora, tmp_path):
    model = adapted(load_base(tiny.save_base(tmp_path, name), quantize=quantize, dtype="float32"), dora=dora)
    base = judge.round_to_nf4(tiny.model(name)) if quantize else tiny.model(name)
    plain, before = logits(base), copy.deepcopy(model.state_dict())
    tuned = logits(model if dora else judge.peft_twin(base, model))  # DoRA's own code is judged by PEFT elsewhere
    with decoding_layers(model, copy_weights=True):
        assert error(logits(model), tuned) < 1e-5 < 0.1 < error(plain, tuned)
        with without_adapters(model):
            assert error(logits(model), plain) < 1e-5
    with without_adapters(model), decoding_layers(model, copy_weights=True):
        assert error(logits(model), plain) < 1e-5
    judge.assert_identical(model.state_dict(), before)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_16_bit_matmuls_keep_an_update_too_small_for_the_weight(dtype, quantize, dora, base_folder):
    model = apply_lora(load_base(base_folder, quantize=quantize, dtype=dtype), dora=dora).eval()
    layer = model.model.layers[0].mlp.up_proj
    layer.lora_A.weight.data.fill_(1e-3)
    layer.lora_B.weight.data.fill_(1e-3)  # adds 3.2e-5 to weights of about 0.1
    x = (1 + torch.randn(200, 64, generator=torch.Generator().manual_seed(0))).to(getattr(torch, dtype))
    with torch.autocast("cpu", enabled=dtype == "float32"), torch.no_grad():
        with without_adapters(model):
            plain = layer(x).float()
        if dtype == "bfloat16":
            merge_where_exact(model)
        with decoding_layers(model, copy_weights=True):
            found = model.model.layers[0].mlp.up_proj(x).float()
    small = plain.abs() < 0.06  # where the output's own rounding does not hide it
    assert small.any() and (found - plain)[small].mean() == pytest.approx(64 * 3.2e-5, rel=0.25)


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_merging_leaves_tied_embeddings_alone(name):
    model = adapted(tiny.model(name), targets=["all-linear", "lm_head"])
    expected = logits(model)
    merge_where_exact(model)
    assert error(logits(model), expected) < 1e-5
    assert [key for key in model.state_dict() if "lora_A" in key] == ["lm_head.lora_A.weight"]


def test_nf4_is_dequantized_once_if_memory_allows_and_else_for_each_token(monkeypatch):
    module, calls, dequantize = trained(quantize="nf4").module, [], NF4Tensor.dequantize
    monkeypatch.setattr(NF4Tensor, "dequantize", lambda *args: calls.append(1) or dequantize(*args))
    answer = module.generate("Hello", max_new_tokens=4)
    assert len(calls) == 14
    monkeypatch.setattr("lightning_lora._generation.layers.free_memory", lambda _: 1000)
    assert module.generate("Hello", max_new_tokens=4) == answer and len(calls) == 14 + 4 * 14


def test_threads_can_generate_at_once_and_a_later_change_shows(base_folder):
    module = LoRAModule(base_folder, quantize="nf4", dtype="float32")
    plain = module.generate("Hello", max_new_tokens=6)
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda _: module.generate("Hello", max_new_tokens=6), range(6))) == {plain}
    judge.stir(module.model)
    twin = judge.peft_twin(judge.round_to_nf4(tiny.model()), module.model)
    assert module.generate("Hello", max_new_tokens=6) == stock_answer(twin, tiny.tokenizer(), HELLO, 6) != plain
