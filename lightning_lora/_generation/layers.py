"""Making a model's linear layers cheap for decoding: NF4 is dequantized once, and adapters are merged where exact.

Only float32 keeps a small update that is added to a weight. In 16 bits, an adapter stays two thin matmuls.
"""

import math
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lightning_lora._adapters.dora import DoRALinear
from lightning_lora._adapters.lora import LoRALinear
from lightning_lora._adapters.parts import fixed_weights
from lightning_lora._forward.kernels.passes import PassPatch
from lightning_lora._generation.linear import DecodingLinear, LowRank
from lightning_lora._models.experts.storage import expert_layers, unquantize_experts
from lightning_lora._models.experts.weights import NF4Experts
from lightning_lora._models.modes import evaluating
from lightning_lora._models.nf4.linear import NF4Linear
from lightning_lora._models.patching import Patch
from lightning_lora._models.sharding import is_sharded
from lightning_lora._models.structure import adapter_layers, base_weight, device_of, features, leaf, output_head
from lightning_lora._models.weight_reads import weight_reads
from lightning_lora._system.devices import free_memory

_SHARE_OF_FREE_MEMORY = 0.25  # that float copies of weights may take

_locks = WeakKeyDictionary[nn.Module, threading.RLock]()


@contextmanager
def decoding_layers(model: nn.Module, *, copy_weights: bool) -> Iterator[None]:
    """Eval mode, in which linear layers have a faster `forward`. No weight changes, and threads take turns.

    With `copy_weights`, NF4 and DoRA layers get a float copy of their weight meanwhile, if all of those fit.
    """
    with _locks.setdefault(model, threading.RLock()), evaluating(model), fixed_weights(model), ExitStack() as undo:
        if not is_sharded(model):
            for layer, linear in _faster_layers(model, copy_weights):
                undo.enter_context(_DecodingPatch(layer, linear))
        # It saves a tenth of a small model's step. But DDP could not update a buffer that was replaced meanwhile.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if device_of(model).type == "cpu" and not is_distributed:
            undo.enter_context(torch.inference_mode())
        yield


def dequantize_if_it_fits(model: nn.Module, dtype: torch.dtype) -> None:
    """For good. Dequantizing every weight again for each token would take most of the time."""
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, NF4Linear)}
    experts = {path: layer for path, layer in expert_layers(model).items() if isinstance(layer, NF4Experts)}
    if not _fits(model, sum(layer.shape.numel() for layer in (*layers.values(), *experts.values())) * dtype.itemsize):
        return
    unquantize_experts(model, {path: layer.dequantize(dtype) for path, layer in experts.items()})
    for path, layer in layers.items():
        plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
        plain.weight, plain.bias = nn.Parameter(layer.dequantize(dtype), requires_grad=False), layer.bias  # type: ignore[assignment]
        model.set_submodule(path, plain)


@torch.no_grad()
def merge_where_exact(model: nn.Module) -> None:
    """For good, and in place: the model can then no longer answer as its base."""
    owners = Counter(parameter.data_ptr() for _, parameter in model.named_parameters(remove_duplicate=False))
    read, head = weight_reads(model).read, output_head(model)
    for path, layer in adapter_layers(model).items():
        if not _is_adapted(layer) or isinstance(layer.base_layer, NF4Linear) or leaf(path) in read or layer is head:
            continue
        assert isinstance(layer, LoRALinear)
        if layer.weight.dtype == torch.float32 and owners[layer.weight.data_ptr()] == 1:
            weight = base_weight(layer.base_layer, torch.float32)  # a view
            weight += layer.adapter.weight_update(weight, layer.tensors())
            model.set_submodule(path, layer.base_layer)


def _faster_layers(model: nn.Module, copy_weights: bool) -> Iterator[tuple[nn.Module, DecodingLinear]]:
    wrapped = {layer.base_layer for layer in adapter_layers(model).values()}
    outer = {path: layer for path, layer in model.named_modules() if layer not in wrapped}
    layers = {path: layer for path, layer in outer.items() if _is_adapted(layer) or _is_plain(layer)}
    copied = [_base(layer) for layer in layers.values() if _gains_by_a_copy(layer)]
    needed = sum(math.prod(features(base)) * _dtype(base).itemsize for base in copied)
    may_copy = copy_weights and _fits(model, needed)
    read = weight_reads(model).read if may_copy and copied else frozenset()  # such a weight may change meanwhile
    for path, layer in layers.items():
        if not _gains_by_a_copy(layer):
            yield from _without_copy(layer)
        elif may_copy and leaf(path) not in read:
            yield _with_copy(layer)


def _gains_by_a_copy(layer: nn.Module) -> bool:
    is_dora = isinstance(layer, DoRALinear) and bool(layer.scale)
    return isinstance(_base(layer), NF4Linear) or (is_dora and _dtype(_base(layer)) == torch.float32)


def _without_copy(layer: nn.Module) -> Iterator[tuple[nn.Module, DecodingLinear]]:
    """Nothing where the layer's own code is as good, or has to run."""
    base = _base(layer)
    if base.weight.dtype != _dtype(base) or (isinstance(layer, DoRALinear) and layer.scale):
        return
    linear = _unmerged(layer, base_weight(base, _dtype(base)))
    if layer is not base or linear.blocks is not None:
        yield layer, linear


def _with_copy(layer: nn.Module) -> tuple[nn.Module, DecodingLinear]:
    base, dtype = _base(layer), _dtype(_base(layer))
    weight = base_weight(base, dtype)
    if isinstance(layer, LoRALinear) and layer.scale and dtype == torch.float32:
        merged = layer.adapter.weight_update(weight, layer.tensors()).add_(weight)
        return layer, DecodingLinear(merged, _bias(base, dtype))
    if isinstance(layer, DoRALinear) and layer.scale:  # it runs its own code around the base
        return base, _unmerged(base, weight)
    return layer, _unmerged(layer, weight)


def _unmerged(layer: nn.Module, weight: Tensor) -> DecodingLinear:
    update = None
    if isinstance(layer, LoRALinear) and layer.scale:
        dtype = torch.promote_types(weight.dtype, torch.float32) if weight.is_cpu else weight.dtype  # faster there
        update = LowRank(layer.lora_A.weight.to(dtype), layer.lora_B.weight.to(dtype), layer.scale)
    return DecodingLinear(weight, _bias(_base(layer), weight.dtype), update)


class _DecodingPatch(Patch):
    """Runs `linear`, unless the input's dtype or the adapter's scale is not the one that it was made for."""

    def __init__(self, layer: nn.Module, linear: DecodingLinear) -> None:
        super().__init__(layer)
        self.linear = linear
        self.dtype = linear.weight.dtype
        self.scale = vars(layer).get("scale")  # a callback may disable the adapter meanwhile

    def __call__(self, input: Tensor) -> Tensor:
        x = input
        if x.dtype != self.dtype and torch.is_autocast_enabled(x.device.type):
            x = x.to(self.dtype)
        if x.dtype == self.dtype and vars(self.module).get("scale") == self.scale:
            return self.linear(x)
        return self.stock(input)


def _is_adapted(layer: nn.Module) -> bool:
    """Whether it is LoRA or DoRA on a plain layer."""
    return type(layer) in (LoRALinear, DoRALinear) and _runs_own_code(layer) and _is_plain(_base(layer))


def _is_plain(layer: nn.Module) -> bool:
    """Whether it is only a matmul, with a whole weight that it holds itself."""
    is_float = type(layer) in (nn.Linear, Conv1D) and type(layer.weight) is nn.Parameter and layer.weight.ndim == 2
    return (is_float or isinstance(layer, NF4Linear)) and _runs_own_code(layer)


def _runs_own_code(layer: nn.Module) -> bool:
    """Our patches for training do nothing outside a pass."""
    forward = vars(layer).get("forward")
    while isinstance(forward, PassPatch):
        forward = forward.own_forward
    return forward is None


def _base(layer: nn.Module) -> nn.Module:
    return layer.base_layer if isinstance(layer, LoRALinear) else layer


def _dtype(base: nn.Module) -> torch.dtype:
    """That of its matmul."""
    weight = next(base.parameters())
    if torch.is_autocast_enabled(weight.device.type):
        return torch.get_autocast_dtype(weight.device.type)
    return base.dtype if isinstance(base, NF4Linear) else weight.dtype


def _bias(base: nn.Module, dtype: torch.dtype) -> Tensor | None:
    return base.bias.to(dtype) if isinstance(base.bias, Tensor) else None


def _fits(model: nn.Module, size: int) -> bool:
    return size > 0 and size <= free_memory(device_of(model)) * _SHARE_OF_FREE_MEMORY
