"""Finding a model's fused experts, and changing how their weights are stored."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lightning_lora._models.experts.forward import set_projection
from lightning_lora._models.experts.weights import (
    FloatExperts,
    NF4Experts,
    is_fused_experts,
    projection,
    projection_names,
    without_adapter,
)
from lightning_lora._models.nf4.tensor import NF4Tensor, frozen
from lightning_lora._models.structure import leaf, plain_path


def expert_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Each projection of the fused experts by its path, without any adapter."""
    layers = {
        f"{plain_path(path)}.{name}": projection(module, name)
        for path, module in model.named_modules()
        if is_fused_experts(module)
        for name in projection_names(module)
    }
    return {path: without_adapter(layer) for path, layer in layers.items()}


def routers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules beside fused experts that hold a matrix of their own."""
    blocks = {path.rsplit(".", 2)[0] for path in expert_layers(model) if path.count(".") > 1}
    return {
        path: module
        for path, module in model.named_modules()
        if path.rpartition(".")[0] in blocks and not isinstance(module, NF4Tensor)
        if any(name == "weight" and p.ndim == 2 for name, p in module.named_parameters(recurse=False))
    }


def nf4_experts(model: nn.Module) -> list[str]:
    return [path for path, layer in expert_layers(model).items() if isinstance(layer, NF4Experts)]


def other_experts(model: nn.Module) -> list[str]:
    """Fused weights of a kind that only the model's own code can run."""
    known = tuple(path.replace(".base_layer", "") for path in expert_layers(model))  # as PEFT wraps them
    return [
        name
        for name, p in model.named_parameters()
        if "expert" in name and p.ndim == 3 and not name.replace(".base_layer", "").startswith(known)
    ]


def layer_at(model: nn.Module, path: str) -> nn.Module:
    """`get_submodule`, which also finds a projection of fused experts."""
    parent = model.get_submodule(path.rpartition(".")[0])
    if is_fused_experts(parent) and leaf(path) in projection_names(parent):
        return projection(parent, leaf(path))
    return model.get_submodule(path)


def set_layer(model: nn.Module, path: str, layer: nn.Module) -> None:
    parent = model.get_submodule(path.rpartition(".")[0])
    if is_fused_experts(parent):
        set_projection(parent, leaf(path), layer)
    else:
        model.set_submodule(path, layer)


def quantize_experts(model: nn.Module) -> dict[str, Tensor]:
    """Returns the weights as they were, by their paths."""
    layers = {path: layer for path, layer in expert_layers(model).items() if isinstance(layer, FloatExperts)}
    for path, layer in layers.items():
        _store(model, path, NF4Experts.quantize(layer.weight, layer.is_transposed))
    return {path: layer.weight.data for path, layer in layers.items()}


def unquantize_experts(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """These weights take the place of those in NF4."""
    for path, layer in expert_layers(model).items():
        if isinstance(layer, NF4Experts) and path in weights:
            weight = frozen(weights[path].to(layer.packed.device, layer.dtype))
            experts = model.get_submodule(path.rpartition(".")[0])
            _store(model, path, FloatExperts(weight, layer.is_transposed))
            _use_own_code(experts)


@contextmanager
def quantizing_experts(device: torch.device) -> Iterator[dict[tuple[nn.Module, str], NF4Experts]]:
    """Inside, each expert weight that loads is quantized at once and moved to `device`. Its parameter keeps no memory.

    Give the results to `set_projection` once the model has loaded.
    """
    quantized = {}

    def quantize(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        if (
            not weight.is_meta
            and is_fused_experts(module)
            and name in projection_names(module)
            and any(weight.stride())
        ):
            quantized[module, name] = NF4Experts.quantize(weight, bool(module.is_transposed)).to(device)
            weight.data = weight.new_zeros(()).expand(weight.shape)

    with register_module_parameter_registration_hook(quantize):
        yield quantized


@contextmanager
def experts_in_float32(model: nn.Module) -> Iterator[None]:
    """Inside, experts that run on transformers' code are upcast while they run, under any of PEFT's wrappers."""
    held: dict[nn.Parameter, Tensor] = {}

    def upcast(experts: nn.Module, *_: object) -> None:
        for weight in experts.parameters(recurse=False):
            held[weight], weight.data = weight.data, weight.data.float()

    def restore(*_: object) -> None:
        while held:
            weight, values = held.popitem()
            weight.data = values

    with ExitStack() as hooks:
        for path, experts in model.named_modules():
            if is_fused_experts(experts) and dict(experts.named_children()).keys().isdisjoint(
                projection_names(experts)
            ):
                outermost = model.get_submodule(path.replace(".base_layer", ""))
                hooks.enter_context(outermost.register_forward_pre_hook(partial(upcast, experts)))
                hooks.enter_context(outermost.register_forward_hook(restore, always_call=True))
        yield


def _store(model: nn.Module, path: str, layer: nn.Module) -> None:
    """Under any adapter."""
    if hasattr(adapted := layer_at(model, path), "base_layer"):
        adapted.base_layer = layer
    else:
        set_layer(model, path, layer)


def _use_own_code(experts: nn.Module) -> None:
    """Where no projection needs to be a module, the experts become what transformers made, with the same keys."""
    layers = {name: getattr(experts, name) for name in projection_names(experts)}
    if all(isinstance(layer, FloatExperts) for layer in layers.values()):
        for name, layer in layers.items():
            delattr(experts, name)
            experts.register_parameter(name, layer.weight)
        del vars(experts)["forward"]


def accept_unquantized_experts(model: nn.Module) -> None:
    """A state dict that holds the experts as floats, from a run in which they were, then loads as it was saved."""
    for path in {path.rpartition(".")[0] for path in nf4_experts(model)}:
        model.get_submodule(path).register_load_state_dict_pre_hook(_take_floats)


def _take_floats(experts: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    weights = {f"experts.{name}": state[prefix + name] for name in projection_names(experts) if prefix + name in state}
    unquantize_experts(nn.ModuleDict({"experts": experts}), weights)
