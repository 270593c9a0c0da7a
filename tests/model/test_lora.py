import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lightning_lora import apply_lora, lora_state_dict
from lightning_lora._adapters.lora import LoRA
from lightning_lora._models.nf4.linear import NF4Linear
from lightning_lora._system import devices
from tests import judge, tiny


def layer_and_weight(kind, **options):
    torch.manual_seed(0)
    base = (Conv1D(40, 96) if kind == "conv1d" else nn.Linear(96, 40)).requires_grad_(False)
    weight, bias = base.weight.T if kind == "conv1d" else base.weight, base.bias.normal_()
    if kind == "nf4":
        base, weight = NF4Linear.quantize(base), judge.through_nf4(weight)
    layer = LoRA(4, 8, **options).build(base)
    layer.lora_B.weight.data.normal_()
    return layer, weight, bias


@pytest.mark.parametrize("kind", ["linear", "conv1d", "nf4"])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_output_and_gradients_equal_plain_torch(kind, dropout):
    layer, weight, bias = layer_and_weight(kind, dropout=dropout)
    x, a, b = torch.randn(3, 5, 96, requires_grad=True), layer.lora_A.weight, layer.lora_B.weight
    torch.manual_seed(1)
    found = layer(x)
    torch.manual_seed(1)
    keep = torch.empty(x.shape, dtype=torch.bool).bernoulli_(1 - dropout) / (1 - dropout)
    expected = x @ weight.T + bias + 2 * (x * keep) @ a.T @ b.T
    torch.testing.assert_close(found, expected)
    outer = torch.randn_like(found)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (x, a, b), outer) for y in (found, expected)), atol=1e-4, rtol=1e-4
    )


def test_it_saves_its_input_once_and_no_dequantized_weight():
    layer, _, _ = layer_and_weight("nf4")
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(tuple(t.shape)) or t, lambda t: t):
        layer(torch.randn(7, 96, requires_grad=True))
    assert sorted(shapes) == [(4, 96), (7, 4), (7, 96), (40, 4)]


@pytest.mark.parametrize("native", [True, False])
def test_bf16_rounds_the_sum_once_so_a_small_update_survives(native, monkeypatch):
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: native)
    torch.manual_seed(0)
    layer = LoRA(4, 4).build(nn.Linear(64, 256, bias=False).bfloat16().requires_grad_(False))
    x = torch.randn(64, 64).bfloat16()
    before = layer(x).float()
    layer.lora_B.weight.data.normal_(std=1e-4)
    update = x.float() @ layer.lora_A.weight.T @ layer.lora_B.weight.T
    kept = ((layer(x).float() - before) * update).sum() / update.square().sum()
    rounded_twice = (((before + update).bfloat16().float() - before) * update).sum() / update.square().sum()
    assert kept.item() == pytest.approx(1, abs=0.15)
    assert rounded_twice < 0.6


def test_it_follows_autocast_and_keeps_fp32_gradients():
    layer, _, _ = layer_and_weight("linear")
    x = torch.randn(5, 96)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
    out.sum().backward()
    assert (out.dtype, layer.lora_A.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(out.float(), layer(x), atol=0.1, rtol=0.02)


@pytest.mark.parametrize("shape", [(8, 32), (10, 48), (7, 96), (3, 160), (5, 33), (64, 64), (1, 64)])
def test_nf4_is_right_at_any_width(shape):
    linear = nn.Linear(shape[1], shape[0])
    torch.testing.assert_close(
        NF4Linear.quantize(linear).dequantize(torch.float32), judge.through_nf4(linear.weight.data)
    )


def test_apply_lora_gives_a_module_of_ones_own_the_same_layers():
    model = apply_lora(tiny.model(), rank=4, alpha=8, targets="attention")
    judge.stir(model)
    twin = judge.peft_twin(tiny.model(), model, rank=4, alpha=8)
    assert judge.mean_loss(model, tiny.rows()).item() == pytest.approx(judge.mean_loss(twin, tiny.rows()).item())
    assert {name for name, p in model.named_parameters() if p.requires_grad} == lora_state_dict(model).keys()
    other = apply_lora(tiny.model(), rank=4, alpha=8, targets="attention")
    assert not other.load_state_dict(lora_state_dict(torch.compile(model)), strict=False).unexpected_keys
    judge.assert_identical(lora_state_dict(other), lora_state_dict(model))


@pytest.mark.parametrize(
    ("name", "targets", "expected"),
    [
        ("llama", "qv", "q_proj v_proj"),
        ("llama", "attention", "q_proj k_proj v_proj o_proj"),
        ("llama", "all-linear", "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
        ("llama", ["mlp.up_proj", "k_proj"], "k_proj up_proj"),
        ("llama", "o_proj", "o_proj"),
        ("phi3", "qv", "qkv_proj"),
        ("gpt2", "qv", "c_attn"),
        ("gpt2", "attention", "c_attn c_proj"),
        ("gemma3_vision", ["q_proj"], "q_proj"),
    ],
)
def test_targets_pick_the_decoders_layers(name, targets, expected):
    keys = [key for key in lora_state_dict(apply_lora(tiny.model(name), targets=targets)) if "lora_A" in key]
    assert sorted(key.split(".")[-3] for key in keys) == sorted(expected.split() * 2)
    assert not any("vision" in key for key in keys)
