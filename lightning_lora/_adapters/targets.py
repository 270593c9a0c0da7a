"""Which layers get an adapter."""

import re
from collections.abc import Iterable, Sequence

from torch import nn

from lightning_lora._models.structure import LINEAR_TYPES, leaf, linear_layers, output_head, text_decoder
from lightning_lora._models.weight_reads import weight_reads
from lightning_lora.errors import UserError

PRESETS = ("all-linear", "attention", "qv")
_QUERY_OR_VALUE = {"q_proj", "v_proj", "query", "value", "q", "v", "wq", "wv", "q_lin", "v_lin", "q_b_proj"}
# Where one matrix makes the values together with the keys or queries, the preset adapts all of it.
_FUSED = {"qkv_proj", "c_attn", "query_key_value", "Wqkv", "qkv", "W_pack", "kv_b_proj"}
# Training reads the weights of these in place of calling them, though other branches of the model's code do call them.
_BYPASSED = {"dt_proj", "correction_coefs"}
_INDEXER = r"\.indexer\."  # of sparse attention: it only picks keys, and so gets no gradient
# By model type, a pattern for the layers whose adapters PEFT does not load or merge as they were trained.
_NOT_IN_PEFT = {
    **dict.fromkeys(("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), "out_proj"),  # it forbids these
    # It garbles these keys with the renamings that transformers has for the base's own.
    **dict.fromkeys(("inkling2_text", "inkling2_loop_text"), "weight_proj"),
    "laguna": "shared_experts",
    **dict.fromkeys(("zamba", "zamba2"), "shared_transf"),  # layers that share one weight cannot each be merged
    "rwkv": r"attention\.output|feed_forward\.value",  # in eval mode, the model rescales their weights and no adapter
}


def bypassed_names(model: nn.Module) -> frozenset[str]:
    """The layers on which an adapter has no effect."""
    reads = weight_reads(model)
    return reads.never_called | (reads.read & _BYPASSED)


def left_out_of_presets(model: nn.Module, paths: Iterable[str]) -> set[str]:
    """Those of the layers that would not train, or that PEFT would not load."""
    model_type = getattr(getattr(text_decoder(model), "config", None), "model_type", "")
    bypassed, unloadable = bypassed_names(model), _NOT_IN_PEFT.get(model_type, "(?!)")
    return {path for path in paths if leaf(path) in bypassed or re.search(f"{_INDEXER}|{unloadable}", path)}


def select_layers(model: nn.Module, targets: str | Sequence[str]) -> list[str]:
    """Full paths, in the model's order. A name matches the end of a path, as in PEFT."""
    layers = linear_layers(model)
    if targets in PRESETS:
        left_out = left_out_of_presets(model, layers)
        layers = {path: layer for path, layer in layers.items() if path not in left_out}
    if targets == "all-linear":
        return _require_any(list(layers), targets, layers)
    if targets == "attention":
        return _require_any([path for path in layers if _in_attention(model, path)], targets, layers)
    if targets == "qv":
        return _require_any([path for path in layers if leaf(path) in _QUERY_OR_VALUE | _FUSED], targets, layers)
    head = output_head(model)
    layers |= {path: m for path, m in model.named_modules() if m is head and isinstance(m, LINEAR_TYPES)}
    chosen: set[str] = set()
    for name in [targets] if isinstance(targets, str) else targets:
        chosen.update(_require_any([path for path in layers if f".{path}".endswith(f".{name}")], name, layers))
    return _require_any([path for path in layers if path in chosen], targets, layers)


def _in_attention(model: nn.Module, path: str) -> bool:
    parent = path.rpartition(".")[0]
    return bool(re.search("attn|attention", f"{parent} {type(model.get_submodule(parent)).__name__}".lower()))


def _require_any(paths: list[str], wanted: object, layers: dict[str, nn.Module]) -> list[str]:
    if not paths:
        names = ", ".join(dict.fromkeys(leaf(path) for path in layers)) or "none"
        raise UserError(
            f"The target {wanted!r} matches no layer. This model's linear layers are: {names}. "
            f"Give a list of these, or one of {', '.join(PRESETS)}."
        )
    return paths
