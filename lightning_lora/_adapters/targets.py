"""Which layers get an adapter, and which modules are trained whole."""

import re
from collections.abc import Collection, Iterable, Sequence

from torch import nn

from lightning_lora._models.experts.storage import expert_layers, other_experts, routers
from lightning_lora._models.structure import LINEAR_TYPES, leaf, linear_layers, output_head, plain_path, text_decoder
from lightning_lora._models.vision import vision_parts
from lightning_lora._models.weight_reads import weight_reads
from lightning_lora.errors import UserError

PRESETS = ("all-linear", "attention", "qv", "experts", "vision")
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_QUERY_OR_VALUE = {"q_proj", "v_proj", "query", "value", "q", "v", "wq", "wv", "q_lin", "v_lin", "q_b_proj"}
# Where one matrix makes the values together with the keys or queries, the preset adapts all of it.
_FUSED = {"qkv_proj", "c_attn", "query_key_value", "Wqkv", "qkv", "W_pack", "kv_b_proj"}
# Training reads the weights of these in place of calling them, though other branches of the model's code do call them.
_BYPASSED = {"dt_proj", "correction_coefs"}
_ONE_EXPERT = r"\.experts\.(expert_)?\d+\."  # where a model has not fused them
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


def split_names(names: str | Sequence[str], argument: str) -> list[str]:
    """From a list, or from text such as `q_proj,v_proj` or `[all-linear, lm_head]`."""
    items = [names] if isinstance(names, str) else names
    if not isinstance(items, Iterable) or not all(isinstance(item, str) for item in items):
        raise UserError(f"{argument} must be a name or a list of names, not {names!r}.")
    return [name for item in items for part in item.split(",") if (name := part.strip(" \t\n[]'\""))]


def has_preset(targets: str | Sequence[str]) -> bool:
    return any(name in PRESETS for name in split_names(targets, "targets"))


def select_layers(model: nn.Module, targets: str | Sequence[str]) -> list[str]:
    """Full paths, in the model's order. A name matches the end of a path, as in PEFT."""
    decoder_layers, head = linear_layers(model), output_head(model)
    layers = decoder_layers | {
        path: m for path, m in model.named_modules() if m is head and isinstance(m, LINEAR_TYPES)
    }
    fused = {path: layer for path, layer in (routers(model) | expert_layers(model)).items() if path not in layers}
    chosen: set[str] = set()
    names, tower = split_names(targets, "targets"), []
    if "vision" in names and not any(ends_with(path, "vision") for path in layers):
        tower = _require_any(_vision_layers(model), "vision", layers)
        names = [name for name in names if name != "vision"] or ["all-linear"]
    for name in names:
        named = [path for path in layers if ends_with(path, name)]
        named += [path for path in fused if "." in name and ends_with(path, name)]  # a bare down_proj is a linear layer
        if name in PRESETS and (name == targets or not named):  # in a list, a layer may have a preset's name
            named = _preset_layers(model, name, decoder_layers)
        chosen.update(_require_any(named, name, layers))
    return tower + _require_any([path for path in layers | fused if path in chosen], targets, layers)


def select_modules(model: nn.Module, names: str | Sequence[str]) -> list[str]:
    """The full paths for `modules_to_save`."""
    paths = [plain_path(path) for path, module in model.named_modules() if path and list(module.parameters())]
    chosen = []
    for name in split_names(names, "modules_to_save"):
        if not (named := [path for path in paths if ends_with(path, name)]):
            known = ", ".join(dict.fromkeys(leaf(path) for path in paths if not leaf(path).isdigit()))
            raise UserError(f"modules_to_save has {name!r}, which matches no module. This model has: {known}.")
        chosen += named
    return outermost(without_containers(model, chosen))


def ends_with(path: str, name: str) -> bool:
    return f".{path}".endswith(f".{name}")


def is_within(path: str, modules: Collection[str]) -> bool:
    return any(f"{path}.".startswith(f"{module}.") for module in modules)


def outermost(paths: Collection[str]) -> list[str]:
    return [path for path in dict.fromkeys(paths) if not is_within(path.rpartition(".")[0], paths)]


def without_containers(model: nn.Module, paths: Iterable[str]) -> list[str]:
    """A list of modules is never called, so its members take its place."""
    found = []
    for path in paths:
        if isinstance(module := model.get_submodule(path), _CONTAINERS):
            members = [f"{path}.{name}" for name, child in module.named_children() if child.state_dict()]
            found += without_containers(model, members)
        elif not isinstance(module, nn.ParameterList | nn.ParameterDict):
            found.append(path)
    return found


def _preset_layers(model: nn.Module, preset: str, layers: Collection[str]) -> list[str]:
    left_out = left_out_of_presets(model, layers)
    paths = [path for path in layers if path not in left_out]
    if preset == "experts":
        return _experts(model, paths)
    if preset == "attention":
        return [path for path in paths if _in_attention(model, path)]
    return paths if preset == "all-linear" else [path for path in paths if leaf(path) in _QUERY_OR_VALUE | _FUSED]


def _vision_layers(model: nn.Module) -> list[str]:
    """Those of the tower and the projector. SigLIP's pooling head is never used."""
    inside = {layer for part in vision_parts(model) for layer in part.modules()}
    layers = {
        path: layer for path, layer in model.named_modules() if layer in inside and isinstance(layer, LINEAR_TYPES)
    }
    return [path for path in layers if ".head." not in path]


def _experts(model: nn.Module, layers: Iterable[str]) -> list[str]:
    """The routed ones, fused or not. Shared experts are ordinary layers, which all-linear has."""
    if found := [*(path for path in layers if re.search(_ONE_EXPERT, path)), *expert_layers(model)]:
        return found
    if others := other_experts(model):
        raise UserError(f"The target 'experts' cannot adapt {others[0]}, which only the model's own code can run.")
    raise UserError(f"The target 'experts' matches no layer: {type(model).__name__} has no experts that take LoRA.")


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
