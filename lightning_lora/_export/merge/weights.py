"""The tensors of a base with an adapter folded in."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from lightning_lora._adapters.lora import LoRA
from lightning_lora._export.bundle import PeftAdapterBundle
from lightning_lora._export.merge.stored_base import StoredBase
from lightning_lora._export.nf4_rounding import Packed
from lightning_lora._export.record import Record
from lightning_lora._system.devices import DTYPES, dtype_name
from lightning_lora._system.transformers_internals import Conversion
from lightning_lora.errors import UserError


class Folding:
    """Iterates over keys and tensors. With `nf4`, the layers that it lists are rounded as training saw them."""

    def __init__(
        self, base: StoredBase, skeleton: Any, bundle: PeftAdapterBundle, nf4: Record | None, dtype: torch.dtype
    ) -> None:
        self._base, self._skeleton, self._bundle, self._nf4, self._dtype = base, skeleton, bundle, nf4, dtype
        self._update = self._error = 0.0  # sums of squares
        self._sources = {key: key for key in base.keys}  # what is written, from what is read
        self._names = {key: name for name, key in base.key_of.items()}
        self.unties = self._untie()
        self._rounded = set(nf4.nf4_layers if nf4 else ())
        changed = [f"{path}.weight" for path in (*bundle, *self._rounded)]
        missing = set(changed) - set(self._names.values())
        self._conversions: list[Conversion] = []
        for conversion in base.conversions if missing and not base.packed else ():
            if found := missing.intersection(conversion.names(base.shapes)):
                self._conversions.append(conversion)
                self._sources = {key: read for key, read in self._sources.items() if key not in conversion.patterns}
                missing -= found
        if unused := [name.removesuffix(".weight") for name in changed if name in missing]:
            raise UserError(
                f"The base's files have no tensor of its own for {unused[0]}, so the adapter cannot be merged whole. "
                "Use the adapter as it is, or merge it with PEFT's merge_and_unload."
            )

    @property
    def rounding(self) -> float:
        """The error of storing the merged weights, as a share of the adapter's update."""
        return math.sqrt(self._error / self._update) if self._update else 0.0

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for key, source in self._sources.items():
            packed = source in self._base.packed
            yield key, self._written(self._names.get(key, key), self._base.read(source), packed=packed)
        for conversion in self._conversions:
            parameters = conversion.parameters(self._base.read)
            merged = {name: self._written(name, tensor, packed=False) for name, tensor in parameters.items()}
            yield from (
                (key, tensor.clone()) for key, tensor in conversion.stored(merged).items()
            )  # none may be a view

    def _written(self, name: str, tensor: Tensor, *, packed: bool) -> Tensor:
        path = name.removesuffix(".weight")
        if packed or path in self._rounded or path in self._bundle:
            tensor = self._merged(path, tensor, packed=packed)
        elif tensor.dtype == self._base.dtype:  # one of another dtype is kept so on purpose
            tensor = tensor.to(self._dtype)
        if tensor.dtype == torch.float16 != self._base.dtype and not tensor.isfinite().all():
            raise UserError(f"{name} has values too large for {dtype_name(self._dtype)}. Use another --dtype.")
        return tensor

    def _merged(self, path: str, stored: Tensor, *, packed: bool) -> Tensor:
        conv1d = isinstance(self._skeleton.get_submodule(path), Conv1D)
        if stored.shape[:: -1 if conv1d and packed else 1] != self._skeleton.get_submodule(path).weight.shape:
            raise UserError(f"The base's weight of {path} has the shape {list(stored.shape)}, unlike its config.json.")
        weight = stored.T if conv1d and not packed else stored  # (d_out, d_in)
        if self._nf4 and path in self._rounded and not packed:
            loaded = weight.to(DTYPES.get(self._nf4.dtype or "", weight.dtype))
            weight = Packed.quantize(loaded, double_quant=self._nf4.double_quant).values()
        if path in self._bundle:
            a, b, alpha = self._bundle[path]
            update = (b * LoRA(len(a), alpha, rslora=self._bundle.rslora).scale) @ a
            self._update += float(update.norm()) ** 2
            exact = update.add_(weight)  # in fp32, so that the sum is rounded once
            weight = exact.to(self._dtype)
            self._error += float((exact - weight).norm()) ** 2
        return (weight.T if conv1d else weight).to(self._dtype)

    def _untie(self) -> bool:
        """An adapter on a head that shares the embeddings' matrix must change the head alone."""
        shared = self._skeleton.get_input_embeddings().weight
        names = [name for name, p in self._skeleton.named_parameters(remove_duplicate=False) if p is shared]
        stored = [self._base.key_of[name] for name in names if name in self._base.key_of]
        if not (stored and any(name.removesuffix(".weight") in self._bundle for name in names)):
            return False
        for name in names:
            if name not in self._base.key_of:
                self._sources[name], self._names[name] = stored[0], name
        return len(names) > 1
