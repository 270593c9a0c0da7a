"""Modules that are trained and saved whole, as PEFT's `modules_to_save`. They keep their class and their keys."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_lora._adapters.base import TrainedPart
from lightning_lora._models.modes import is_upcasting
from lightning_lora._models.structure import DTYPE_MARKER, FROZEN_WEIGHTS


def train_whole(module: nn.Module, dtype: torch.dtype) -> None:
    """Give the module fp32 copies of its weights to train. A weight that was tied to another module's no longer is."""
    frozen = _weights(module)
    copies = {id(tensor): _trained_copy(tensor) for tensor in frozen.values()}
    _set_weights(module, {name: copies[id(tensor)] for name, tensor in frozen.items()})
    vars(module)[FROZEN_WEIGHTS] = frozen
    module.register_buffer(DTYPE_MARKER, next(module.parameters()).new_zeros((), dtype=dtype), persistent=False)
    vars(module)["forward"] = _InBaseDtype(module)


def undo_train_whole(module: nn.Module) -> None:
    _set_weights(module, _frozen_on_device(module))
    del vars(module)[FROZEN_WEIGHTS]
    delattr(module, DTYPE_MARKER)
    if (own := vars(module).pop("forward").own_forward) is not None:
        vars(module)["forward"] = own


@dataclass(frozen=True)
class WholeModule(TrainedPart):
    module: nn.Module

    def tensors(self) -> Mapping[str, Tensor]:
        return self.module.state_dict()

    @contextmanager
    def disabled(self) -> Iterator[None]:
        trained = _weights(self.module)
        try:
            _set_weights(self.module, _frozen_on_device(self.module))
            yield
        finally:
            _set_weights(self.module, trained)

    def beyond_lora(self, path: str) -> str:
        return f"all of {path}"


class _InBaseDtype:
    """The module's `forward`. It rounds the fp32 weights as loading the export onto the same base will."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.own_forward: Callable[..., Any] | None = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this name."""
        return self.own_forward or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        dtype = getattr(self.module, DTYPE_MARKER).dtype
        casts = {id(p): p.to(dtype) for p in self.module.parameters() if p.is_floating_point() and p.dtype != dtype}
        if not casts:
            return self.__wrapped__(*args, **kwargs)
        if isinstance(self.module, nn.Linear) and args and not is_upcasting.get():
            args = (args[0].to(dtype), *args[1:])  # the model may have cast it to the dtype of the weight
        with _Substitute(casts):
            return self.__wrapped__(*args, **kwargs)


class _Substitute(TorchFunctionMode):
    def __init__(self, tensors_by_id: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors_by_id

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        return func(*map(self._swap, args), **{name: self._swap(value) for name, value in (kwargs or {}).items()})

    def _swap(self, value: object) -> object:
        if type(value) in (list, tuple):
            return type(value)(map(self._swap, value))  # type: ignore[call-arg, call-overload]
        return self._tensors.get(id(value), value)


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return module.state_dict(keep_vars=True)


def _set_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    for key, tensor in weights.items():
        path, _, name = key.rpartition(".")
        setattr(module.get_submodule(path), name, tensor)


def _frozen_on_device(module: nn.Module) -> dict[str, Tensor]:
    """They are no part of the model, and so have not moved with it."""
    frozen, device = vars(module)[FROZEN_WEIGHTS], getattr(module, DTYPE_MARKER).device
    with torch.inference_mode(False):
        for tensor in frozen.values():
            tensor.data = tensor.data.to(device)
    return frozen


def _trained_copy(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
        return nn.Parameter(tensor.detach().to(torch.float32, copy=True))
    return tensor if isinstance(tensor, nn.Parameter) else tensor.clone()
