"""Reading from a model's layers, with or without their weights, what a pass through it holds."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from lightning_lora._forward.kernels.attention import holds_weights
from lightning_lora._forward.kernels.find_fusions import is_gated
from lightning_lora._memory.estimate import Needs
from lightning_lora._memory.layer_settings import layer_settings
from lightning_lora._models.linear import features
from lightning_lora._models.structure import blocks, is_hybrid, linear_layers, output_head, text_decoder
from lightning_lora._system.devices import matmul_dtype

_OUTPUTS = {"o_proj", "out_proj", "c_proj", "dense", "down_proj", "fc2", "fc_out", "dense_4h_to_h", "w2"}
_KEPT_BY = {"NewGELUActivation": 4, "FastGELUActivation": 5, "QuickGELUActivation": 2}  # written out of several steps


def measure_needs(
    model: Any,
    ranks: Mapping[str, int],
    dropout: float,
    dtype: torch.dtype,
    device: torch.device,
    *,
    nf4: bool,
    packed: bool | None = None,
) -> Needs:
    """`ranks` is by the path of each adapted layer. `packed` is the layout, where a trial has shown it."""
    config, on_cpu = model.config.get_text_config(), device.type == "cpu"
    width = dtype.itemsize
    product = matmul_dtype(torch.empty(0, dtype=dtype)).itemsize if on_cpu else width
    stack = list(blocks(text_decoder(model)).values())
    inside = {part for block in stack for part in block.modules()}
    parts = {name: part for name, part in model.named_modules() if part in inside}
    layers = {path.removesuffix(".base_layer"): features(m) for path, m in linear_layers(model).items() if m in inside}
    vocabulary, embedded = model.get_input_embeddings().weight.shape
    hidden, heads = _mean(config, "hidden_size") or embedded, _mean(config, "num_attention_heads") or 1
    d_head = _mean(config, "head_dim") or hidden // heads
    queries, keys = heads * d_head, (_mean(config, "num_key_value_heads") or heads) * d_head
    inner = max((d_in for d_in, _ in layers.values()), default=hidden)

    inputs = {}  # q, k and v keep one input between them, as do gate and up
    total = 0.0
    for path, (d_in, _) in layers.items():
        parent, _, name = path.rpartition(".")
        if path in ranks:
            total += ranks[path] * product + d_in * bool(dropout)
            if not (name == "down_proj" and is_gated(parts[parent])):
                inputs[parent, name in _OUTPUTS] = d_in * width
    total += sum(inputs.values()) + width * sum(
        _kept_by(n, p, ranks, hidden, inner, queries, keys) for n, p in parts.items()
    )
    if any("expert" in name for name in parts):
        total += len(stack) * width * _kept_by_experts(config, hidden, inner)

    attention_width = 4 if on_cpu else width
    capped = getattr(config, "attn_logit_softcapping", None) is not None
    drops = any(getattr(config, key, 0) for key in ("attention_dropout", "attn_pdrop"))
    forms_weights = holds_weights(device, dropout=drops, softcap=capped)
    eager = not capped and model.get_correct_attn_implementation(None) == "eager"
    packed = not is_hybrid(model) if packed is None else packed
    keeps_weights = eager or (forms_weights and not packed)  # only our own attention makes them again
    largest = max(map(math.prod, layers.values()), default=0)
    head = output_head(model)
    return Needs(
        layers=len(stack),
        kept=total / max(1, len(stack)) + 2 * (queries + keys) * attention_width,
        kept_shared=2 * keys * attention_width,
        kept_pair=heads * (4 + width * (width < 4)) * keeps_weights,
        passing=(3 * inner + 4 * hidden) * product,
        passing_pair=3 * heads * 4 * forms_weights,
        state=hidden * width,
        unpacked=largest * product * (nf4 or product != width),
        head=vocabulary * embedded * product * (product != width),
        vocabulary=vocabulary,
        logit=4 + product * (product < 4) + 4 * bool(getattr(config, "final_logit_softcapping", None)),
        chunked=head is not None and all(model.get_submodule(path) is not head for path in ranks),
    )


def _kept_by(path: str, part: Any, ranks: Mapping[str, int], hidden: int, inner: int, queries: int, keys: int) -> int:
    """Values of each token that a norm, an activation or a dropout keeps."""
    kind, name = type(part).__name__, path.rpartition(".")[2]
    if kind.endswith("Norm"):
        return {"q": queries, "k": keys}.get(name.split("_")[0], hidden)
    if isinstance(part, nn.Dropout):
        return hidden * (part.p > 0 and name != "attn_dropout")
    if is_gated(part):  # gate and up, and unless its last layer makes it again, the activation
        return inner * (1 if f"{path}.down_proj" in ranks else 2)
    if hasattr(part, "gate_up_proj") and "expert" not in path:
        return 2 * inner
    return inner * _KEPT_BY.get(kind, 1) * (name.startswith("act") and "expert" not in path)


def _kept_by_experts(config: Any, hidden: int, inner: int) -> int:
    size = _mean(config, "moe_intermediate_size") or _mean(config, "intermediate_size") or inner
    return (_mean(config, "num_experts_per_tok") or 2) * (4 * size + hidden)


def _mean(config: PreTrainedConfig, name: str) -> int:
    """Over the layers; 0 where it is not set."""
    values = layer_settings(config, name)
    return math.ceil(sum(values) / max(1, len(values)))
