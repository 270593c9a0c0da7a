"""The weights of fused experts, which transformers holds as one 3D parameter for each projection.

To be quantized or adapted, such a parameter becomes a child module of the same name, so it has a path like any layer.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lightning_lora._models.modes import is_upcasting
from lightning_lora._models.nf4.tensor import NF4Tensor, quantize_in_parts
from lightning_lora.errors import UserError

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

Experts = int | slice | Tensor  # one of them, all, or some by their indices
Reader = Callable[[Experts], Tensor]


class FloatExperts(nn.Module):
    """One projection of all experts: (experts, d_out, d_in), or with `is_transposed` (experts, d_in, d_out)."""

    def __init__(self, weight: nn.Parameter, is_transposed: bool) -> None:
        super().__init__()
        self.weight, self.is_transposed = weight, is_transposed

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape


class NF4Experts(NF4Tensor):
    """The same in NF4. The whole stack is one tensor to bitsandbytes, in the order in which it is stored."""

    def __init__(self, packed: Tensor, state: "QuantState", is_transposed: bool) -> None:
        super().__init__(packed, state)
        self.is_transposed = is_transposed

    @classmethod
    def quantize(cls, weight: Tensor, is_transposed: bool) -> "NF4Experts":
        return cls(*quantize_in_parts(weight), is_transposed)


def is_fused_experts(module: nn.Module) -> bool:
    """Whether it declares, as transformers' experts interface asks, that it computes the usual routed MLPs."""
    declares = all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed"))
    if not declares or getattr(module, "has_post_expert_norm", False):
        return False
    has_weights = all(hasattr(module, name) for name in projection_names(module))
    return has_weights and hasattr(type(module).forward, "__wrapped__")  # a subclass's own forward has no decorator


def projection_names(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def expert_sizes(layer: nn.Module) -> tuple[int, int, int]:
    """(experts, d_in, d_out) of a FloatExperts or an NF4Experts, with or without an adapter."""
    layer = without_adapter(layer)
    assert isinstance(layer, FloatExperts | NF4Experts)
    count, rows, columns = layer.shape
    return (count, rows, columns) if layer.is_transposed else (count, columns, rows)


def projection(experts: nn.Module, name: str) -> nn.Module:
    """As a module, without changing `experts`."""
    found = getattr(experts, name)
    return found if isinstance(found, nn.Module) else FloatExperts(found, bool(experts.is_transposed))


def without_adapter(layer: nn.Module) -> nn.Module:
    return getattr(layer, "base_layer", layer)


def reader(layer: nn.Module, dtype: torch.dtype) -> Reader:
    """It gives (d_out, d_in) for one expert, or (experts, d_out, d_in). Only what is asked for is dequantized."""
    count, d_in, d_out = expert_sizes(layer)
    scales = layer.scales() if isinstance(layer, NF4Experts) else None
    if isinstance(layer, FloatExperts) and layer.weight.requires_grad and torch.is_grad_enabled():
        raise UserError("The experts' own weights are unfrozen, but cannot be trained beside an adapter on them.")

    def read(experts: Experts) -> Tensor:
        if isinstance(layer, FloatExperts):
            weight = layer.weight[experts].to(dtype)
        else:
            assert isinstance(layer, NF4Experts) and scales is not None
            if isinstance(experts, Tensor):
                weight = layer.slices(experts, scales, dtype)
            elif isinstance(experts, int):
                weight = layer.values(experts * d_in * d_out, (experts + 1) * d_in * d_out, scales, dtype)
                weight = weight.view(layer.shape[1:])
            else:
                weight = layer.values(0, count * d_in * d_out, scales, dtype).view(layer.shape)
            weight = weight.to(layer.dtype).to(dtype) if is_upcasting.get() else weight  # as a stock model holds it
        return weight.mT if layer.is_transposed else weight

    return read
