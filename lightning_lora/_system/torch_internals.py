"""The private names of torch that we need. tests/test_torch_internals.py fails if one changes."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

Hooks = Mapping[int, Callable[..., object]]


def hooks_of(module: nn.Module) -> list[Hooks]:
    """torch's own tables, so they show later hooks too."""
    return [getattr(module, name) for name in _HOOKS]


def global_hooks() -> list[Hooks]:
    return [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]


def members_of(module: nn.Module) -> list[Mapping[str, object]]:
    """torch's own tables of its parameters, buffers and children."""
    return [module._parameters, module._buffers, module._modules]


def mark_static(tensor: Tensor, dims: Iterable[int]) -> None:
    """torch.compile then takes these sizes as constants."""
    for dim in dims:
        torch._dynamo.mark_static(tensor, dim)
