"""Counting kernel launches, memory traffic, host synchronisations and live memory, without running anything."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode  # the documented place of this class

from lightning_lora._forward.kernels.compiling import Compiler

_Kernel = TypeVar("_Kernel", bound=Callable[..., object])

_THIN = 256  # a product with a side no longer than this is bound by memory
_PRODUCTS = {"mm", "addmm", "addmm_"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}
_WRITES_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_full", "fill_", "zero_"}
_GATHERS = {"embedding", "index_select", "gather", "index"}  # they read as much as they write
_SYNCS = {"_local_scalar_dense", "nonzero", "equal", "is_nonzero"}
_TWO_KERNELS = {"_rotated", "_rotated_back", "_fused_cross_entropy"}  # once compiled; every other is taken to be one


@dataclass
class Counts:
    launches: int = 0
    traffic: int = 0  # bytes, of the kernels that are bound by memory
    flops: int = 0  # of the large products
    syncs: int = 0
    peak: int = 0  # bytes of the tensors that were made while counting and are alive together


class Counter(TorchDispatchMode):
    """Attention counts as one launch each way, with no time."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = Counts()
        self._live = 0
        self._storages: set[int] = set()
        self._is_fusing = False

    def __torch_dispatch__(
        self,
        func: torch._ops.OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        inputs = list(_on_device([args, [value for key, value in kwargs.items() if key != "out"]]))
        if inputs and name in _SYNCS:
            self.counts.syncs += 1
            return True
        if inputs and name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            self.counts.syncs += 1
            return torch.zeros((), dtype=inputs[0].dtype).expand(inputs[0].shape)
        result = func(*args, **kwargs)
        outputs = list(_on_device(result))
        if self._is_fusing or not outputs or func.is_view:
            return result
        self._watch(outputs, [*inputs, *_on_device(kwargs.get("out"))])
        if name in _NO_KERNEL:
            return result
        self.counts.launches += 1
        if name in _PRODUCTS:
            left, right = inputs[-2:]
            if min(*left.shape, *right.shape) > _THIN:
                self.counts.flops += 2 * left.numel() * right.shape[1]
                return result
            inputs = [left, right] if kwargs.get("beta") == 0 else inputs
        if "attn" not in name:
            read = [] if name in _WRITES_ONLY else outputs if name in _GATHERS else inputs
            self.counts.traffic += _bytes([*read, *outputs])
        return result

    def fused(self, kernel: Callable[..., object], *args: object) -> object:
        """A compiled kernel reads each input once and writes each output once."""
        self._is_fusing = True
        try:
            result = kernel(*args)
        finally:
            self._is_fusing = False
        inputs, outputs = list(_on_device(args)), list(_on_device(result))
        self._watch(outputs, inputs)
        self.counts.launches += 2 if kernel.__name__ in _TWO_KERNELS else 1
        self.counts.traffic += _bytes([*inputs, *outputs])
        return result

    def _watch(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if id(storage) not in given and id(storage) not in self._storages:
                self._storages.add(id(storage))
                self._live += storage.nbytes()
                weakref.finalize(storage, self._freed, id(storage), storage.nbytes())
        self.counts.peak = max(self.counts.peak, self._live)

    def _freed(self, storage: int, size: int) -> None:
        self._storages.remove(storage)
        self._live -= size


class AsIfCompiled(Compiler):
    def __init__(self, counter: Counter) -> None:
        super().__init__(lambda kernel: kernel)
        self._counter = counter

    def __call__(self, kernel: _Kernel, widths: tuple[int, ...] = (-1,)) -> _Kernel:
        return cast(_Kernel, partial(self._counter.fused, kernel))


def _on_device(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.is_meta:
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _on_device(part)


def _bytes(tensors: list[Tensor]) -> int:
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
