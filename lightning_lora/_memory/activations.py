"""Estimating from a model's layers and config, with or without its weights, what a pass through it holds."""

import math
from collections.abc import Container, Mapping
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from lightning_lora._adapters.base import Adapter
from lightning_lora._forward.kernels.attention import EAGER_NAME, materializes_weights
from lightning_lora._forward.kernels.fused_lora import is_gated
from lightning_lora._forward.kernels.masks import QUERY_BLOCK
from lightning_lora._forward.kernels.tiling import find_tiled
from lightning_lora._forward.select_path import why_never_packed
from lightning_lora._memory.estimate import ActivationEstimate
from lightning_lora._memory.mixers import mixer_bytes
from lightning_lora._models import structure
from lightning_lora._models.experts.storage import expert_layers, layer_at
from lightning_lora._models.experts.weights import expert_sizes
from lightning_lora._models.structure import features, layer_settings
from lightning_lora._system.devices import has_fused_grouped_mm, matmul_dtype
from lightning_lora._system.heap import ALLOWED_GROWTH
from lightning_lora._system.transformers_internals import attention_implementations

_OUTPUTS = {"o_proj", "out_proj", "c_proj", "dense", "down_proj", "fc2", "fc_out", "dense_4h_to_h", "w2"}
_CHOICES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_ACTIVATION_STEPS = {"NewGELUActivation": 4, "FastGELUActivation": 5, "QuickGELUActivation": 2}  # each saves a tensor


class _Widths(NamedTuple):
    hidden: int
    inner: int  # of the MLP
    queries: int
    keys: int


class _Experts(NamedTuple):
    saved: int  # bytes per token, in all blocks
    temporary: int  # values per token, while one block runs
    weight: int  # the values that are dequantized at once


def estimate_activations(
    model: PreTrainedModel,
    adapters: Mapping[str, Adapter],
    dtype: torch.dtype,
    device: torch.device,
    *,
    nf4: bool,
    packed: bool | None = None,
) -> ActivationEstimate:
    """`packed` is the layout, where it is known already."""
    config, on_cpu = model.config.get_text_config(), device.type == "cpu"
    itemsize = dtype.itemsize
    matmul_itemsize = matmul_dtype(torch.empty(0, dtype=dtype)).itemsize if on_cpu else itemsize
    stack = list(structure.blocks(structure.text_decoder(model)).values())
    inside = {part for block in stack for part in block.modules()}
    parts = {path: part for path, part in model.named_modules() if part in inside}
    linear = structure.linear_layers(model)
    layers = {path.removesuffix(".base_layer"): layer for path, layer in linear.items() if layer in inside}
    vocabulary, embedded = structure.embedding_weight(model).shape
    hidden, heads = _mean(config, "hidden_size") or embedded, _mean(config, "num_attention_heads") or 1
    d_head = _mean(config, "head_dim") or hidden // heads
    inner = max((features(layer)[0] for layer in layers.values()), default=hidden)
    widths = _Widths(hidden, inner, heads * d_head, (_mean(config, "num_key_value_heads") or heads) * d_head)

    tiled = {part for block in stack for mlp in find_tiled(block) for part in mlp.modules()}
    saved = matrices = in_mlps = 0  # by all blocks; but for the matrices, per token
    inputs: dict[tuple[str, bool], list[str]] = {}  # q, k and v save one input between them, as do gate and up
    for path in (path for path in layers if path in adapters):
        parent, _, name = path.rpartition(".")
        saved += adapters[path].activation_bytes(layers[path], matmul_itemsize)
        sizes = [math.prod(shape) for shape in adapters[path].shapes(layers[path]).values()]
        matrices += sum(sizes) * matmul_itemsize if matmul_itemsize != 4 else 4 * sizes[0] * (name not in _OUTPUTS)
        if not (name == "down_proj" and is_gated(parts[parent])):
            inputs.setdefault((parent, name in _OUTPUTS), []).append(path)
    packed = why_never_packed(model) is None if packed is None else packed
    attention_itemsize = 4 if on_cpu else itemsize
    values = 0
    for (parent, is_output), paths in inputs.items():
        is_attended = paths == [f"{parent}.o_proj"] and packed and attention_itemsize == itemsize  # attention saved it
        # With dropout, each layer has its own mask and runs alone.
        run_together = not is_output and len(paths) > 1 and not adapters[paths[0]].peft_config()["lora_dropout"]
        is_normalized = run_together and dtype != torch.float16 and _is_prenorm(parent, parts)
        width = 0 if is_attended or is_normalized else features(layers[paths[0]])[0]
        values, in_mlps = values + width, in_mlps + width * (parts[parent] in tiled)
    for path, part in parts.items():
        width = _saved_by(path, part, adapters, widths)
        values, in_mlps = values + width, in_mlps + width * (part in tiled)
    is_grouped = dtype == torch.bfloat16 and has_fused_grouped_mm(device)
    experts = _experts_estimate(model, adapters, itemsize, grouped=is_grouped)
    saved += experts.saved
    if not experts.saved and any("expert" in path for path in parts):
        expert = _mean(config, "moe_intermediate_size") or _mean(config, "intermediate_size") or inner
        values += len(stack) * (_mean(config, "num_experts_per_tok") or 2) * (4 * expert + hidden)
    saved += values * itemsize + round(mixer_bytes(model, dtype))

    has_softcap = getattr(config, "attn_logit_softcapping", None) is not None
    has_dropout = any(getattr(config, key, 0) for key in ("attention_dropout", "attn_pdrop"))
    makes_weights = materializes_weights(device, dropout=has_dropout, softcap=has_softcap)
    eager = not has_softcap and model.get_correct_attn_implementation(None) == "eager"
    saves_weights = (eager or makes_weights) and not packed  # only our own attention recomputes them

    upcasts = matmul_itemsize != itemsize
    largest = max((math.prod(features(layer)) for layer in layers.values()), default=0)
    head = structure.output_head(model)
    return ActivationEstimate(
        layers=len(stack),
        saved=saved / max(1, len(stack)) + 2 * (widths.queries + widths.keys) * attention_itemsize,
        shared_copy=4 * widths.keys * attention_itemsize,
        saved_pair=heads * _with_fp32_copy(itemsize) if saves_weights else 0 if packed else itemsize,  # or else a mask
        saved_mlp=(in_mlps * itemsize + experts.saved) / max(1, len(stack)),
        saved_matrices=matrices / max(1, len(stack)),
        temporary=4 * hidden * matmul_itemsize,
        temporary_mlp=max(4 * inner, experts.temporary) * matmul_itemsize,
        temporary_pair=5 * heads * 4 if makes_weights or saves_weights else 0,
        query_block=QUERY_BLOCK if packed else math.inf,
        heap_gaps=ALLOWED_GROWTH if on_cpu else 0,
        hidden_state=hidden * itemsize,
        weight_copy=(max(largest, experts.weight) if nf4 or upcasts else 0) * matmul_itemsize,
        head_copy=vocabulary * embedded * matmul_itemsize if upcasts else 0,
        vocabulary=vocabulary,
        logit=_with_fp32_copy(matmul_itemsize) + (4 if getattr(config, "final_logit_softcapping", None) else 0),
        chunked=head is not None and all(layer_at(model, path) is not head for path in adapters),
    )


def _is_prenorm(path: str, parts: Mapping[str, nn.Module]) -> bool:
    """Whether this attention or MLP follows an RMSNorm, whose saved input then serves its adapters too."""
    block = parts.get(path.rpartition(".")[0])
    return type(getattr(block, "input_layernorm", None)).__name__.endswith("RMSNorm")


def _experts_estimate(
    model: PreTrainedModel, adapters: Mapping[str, Adapter], itemsize: int, *, grouped: bool
) -> _Experts:
    """`grouped` products take all experts at once."""
    config = model.config.get_text_config()
    choices = next(filter(None, (_mean(config, name) for name in _CHOICES)), 2)
    saved = temporary = weight = 0
    for path, layer in expert_layers(model).items():
        count, d_in, d_out = expert_sizes(layer)
        saved += choices * adapters[path].activation_bytes(layer, itemsize) if path in adapters else 0
        if not path.endswith(".down_proj"):  # the input, the router's scores, and each choice's projection and indices
            saved += d_in * itemsize + 8 * count + choices * (d_out * itemsize + 24)
            temporary = max(temporary, (3 * choices if grouped else 2) * (d_in + d_out))
        weight = max(weight, d_in * d_out * (count if grouped else 1))
    return _Experts(saved, temporary, weight)


def _saved_by(path: str, part: nn.Module, adapted: Container[str], widths: _Widths) -> int:
    """The values per token that a norm, a dropout or an activation function saves."""
    kind, name = type(part).__name__, structure.leaf(path)
    if kind.endswith("Norm"):
        return {"q": widths.queries, "k": widths.keys}.get(name.split("_")[0], widths.hidden)
    if isinstance(part, nn.Dropout):
        return widths.hidden if part.p > 0 and name != "attn_dropout" else 0
    if is_gated(part):  # gate and up, and the activation unless the down projection recomputes it
        return widths.inner * (1 if f"{path}.down_proj" in adapted else 2)
    if "expert" in path:
        return 0
    if hasattr(part, "w1") and hasattr(part, "w3"):  # a gated MLP under other names, which runs unfused
        return 3 * widths.inner
    if hasattr(part, "gate_up_proj"):
        return 2 * widths.inner
    return widths.inner * _ACTIVATION_STEPS.get(kind, 1) if name.startswith("act") else 0


def _with_fp32_copy(itemsize: int) -> int:
    return 4 if itemsize == 4 else itemsize + 4


def _mean(config: PreTrainedConfig, name: str) -> int:
    """Over the layers; 0 where it is not set."""
    values = layer_settings(config, name)
    return math.ceil(sum(values) / max(1, len(values)))


def inference_bytes(
    config: PreTrainedConfig, rows: int, length: int, width: int, hidden_states: bool, attentions: bool
) -> int:
    """What a pass without gradients holds, one layer at a time. `width` is the bytes of a value."""
    tokens, hidden, layers = rows * length, config.hidden_size, config.num_hidden_layers
    heads = max(layer_settings(config, "num_attention_heads"), default=0)
    widths = (layer_settings(config, key) for key in ("intermediate_size", "n_inner", "ffn_dim"))
    inner = max(next(filter(None, widths), [4 * hidden]))
    queries = max(hidden, heads * max(layer_settings(config, "head_dim"), default=0))
    pairs = rows * length**2

    stream = tokens * 4 * hidden * width  # the embeddings, the layer's input, the residual and its norm
    feed_forward = tokens * inner * width * (5 if getattr(config, "activation_function", "") == "gelu_new" else 3)
    attention = tokens * 6 * queries * width + pairs * width  # with a padding mask
    if attentions or attention_implementations(config)[""] in ("eager", EAGER_NAME):
        attention += pairs * heads * (2 * width if width == 4 else width + 8)  # the softmax is taken in fp32
        feed_forward += pairs * heads * width
    rescaled = any(getattr(config, key, None) for key in ("final_logit_softcapping", "logit_scale", "logits_scaling"))
    logits = tokens * (config.vocab_size * (2 if rescaled else 1) + hidden) * width
    kept = hidden_states * max(0, layers - 2) * tokens * hidden * width  # those not in the last layer's stream
    kept += attentions * layers * pairs * heads * width
    return kept + max(stream + max(attention, feed_forward), 0 if hidden_states or attentions else logits)
