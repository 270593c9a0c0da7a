"""Stock transformers and PEFT, run row by row, for our results to be compared with."""

import peft
import torch
import torch.nn.functional as F
from bitsandbytes.functional import dequantize_blockwise, quantize_4bit
from transformers.pytorch_utils import Conv1D

from lightning_lora import lora_state_dict


def stir(model, seed=1):
    """B starts at zero, where half of the gradients vanish."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in lora_state_dict(model).items():
        if "lora_B" in name:
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.05)


def through_nf4(weight):
    """Quantized by bitsandbytes, and read back here nibble by nibble."""
    packed, state = quantize_4bit(weight.contiguous(), compress_statistics=True, quant_type="nf4")
    absmax = dequantize_blockwise(state.absmax, state.state2) + state.offset
    codes = torch.stack([packed >> 4, packed & 15], dim=-1).flatten().long()[: weight.numel()]
    return (state.code[codes] * absmax.repeat_interleave(64)[: weight.numel()]).view(weight.shape)


def round_to_nf4(model):
    for path, layer in model.named_modules():
        if layer is model.get_output_embeddings() or "vision" in path:
            continue
        if type(layer) is torch.nn.Linear:
            layer.weight.data = through_nf4(layer.weight.data)
        elif isinstance(layer, Conv1D):
            layer.weight.data = through_nf4(layer.weight.data.T).T.contiguous()
    return model


def peft_twin(base, ours, rank=16, alpha=32, **options):
    """`base` with the adapters of our model."""
    state = lora_state_dict(ours)
    paths = [key.removesuffix(".lora_A.weight") for key in state if "lora_A" in key]
    conv1d = isinstance(base.get_submodule(paths[0]), Conv1D)
    base.set_attn_implementation("eager")
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=paths, fan_in_fan_out=conv1d, **options)
    twin = peft.get_peft_model(base, config)
    assert adapter_parameters(twin).keys() == state.keys()
    for name, parameter in adapter_parameters(twin).items():
        parameter.data.copy_(state[name])
    return twin


def adapter_parameters(model):
    return {
        name.removeprefix("base_model.model.").replace(".default", ""): parameter
        for name, parameter in model.named_parameters()
        if "lora_" in name
    }


def gradients(model):
    return {name: parameter.grad.clone() for name, parameter in adapter_parameters(model).items()}


def mean_loss(model, rows):
    total = sum(
        F.cross_entropy(model(input_ids=ids[None], use_cache=False).logits[0, :-1].float(), labels[1:], reduction="sum")
        for ids, labels in rows
    )
    return total / sum(int((labels[1:] != -100).sum()) for _, labels in rows)


def assert_same(found, expected, tolerance=1e-4):
    """Each tensor, relative to its own norm."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert tensor.norm() > 0, name
        assert (found[name] - tensor).norm() <= tolerance * tensor.norm(), name


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
