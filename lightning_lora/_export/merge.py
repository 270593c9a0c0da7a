"""Merging an adapter into its base, one tensor at a time."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lightning_lora._export.bundle import Bundle
from lightning_lora._export.install import (
    layers_for,
    modules_for,
    saved_adapters,
    stored_for,
    tokens_for,
    vocabulary_size,
)
from lightning_lora._export.stored_base import NF4Weight, StoredBase
from lightning_lora._models.experts.storage import expert_layers
from lightning_lora._models.structure import embedding_rows, is_wrapped, paths_in, unwrapped, weight_of
from lightning_lora._models.vocabulary import is_tied, vocabulary_layers, with_rows
from lightning_lora._stored.adapter_record import AdapterRecord
from lightning_lora._system.devices import DTYPES, dtype_name
from lightning_lora._system.spelling import setting
from lightning_lora._system.transformers_internals import Conversion
from lightning_lora.errors import UserError

ADAPTER_UPDATE, NF4_ROUNDING = "the adapter's update", "NF4's rounding"


def check_base(bundle: Bundle, record: AdapterRecord, skeleton: PreTrainedModel, name: str) -> None:
    """Raises UserError if the adapter does not fit the base of this `name`."""
    saved_adapters(bundle, skeleton)
    if record.vocab_size not in (None, vocabulary_size(bundle, skeleton)):
        raise UserError(
            f"The adapter was trained on embeddings of {record.vocab_size:,} rows, and {name} has "
            f"{embedding_rows(skeleton):,}. Give the base of training with {setting('base')}."
        )


class MergedWeights:
    """Iterates over keys and tensors. With `nf4`, the layers that it lists are first rounded as in training."""

    def __init__(
        self,
        base: StoredBase,
        bundle: Bundle,
        nf4: AdapterRecord | None,
        dtype: torch.dtype,
    ) -> None:
        skeleton = base.skeleton
        self._base, self._layers, self._nf4, self._dtype = base, layers_for(bundle, skeleton), nf4, dtype
        self._nf4_paths = {*nf4.nf4_layers, *paths_in(skeleton, nf4.nf4_experts).values()} if nf4 else set()
        self._experts = expert_layers(skeleton)
        self._replaced = _by_name(modules_for(bundle, skeleton))
        self._vocabulary = _Vocabulary(bundle, skeleton)
        self._update_squares = self._error_squares = 0.0
        self._changes: dict[str, Tensor] | None = None  # of the tensor in work, if they are wanted
        self._read_from = {key: key for key in base.keys}  # by the key that is written
        self._name_of = {key: name for name, key in base.key_of.items()}
        self.unties = self._untie_head()
        self._conversions = self._select_conversions()

    @property
    def rounding(self) -> float:
        """The error of storing the merged weights, as a share of the adapter's update."""
        return math.sqrt(self._error_squares / self._update_squares) if self._update_squares else 0.0

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for key, source in self._read_from.items():
            was_nf4 = source in self._base.nf4_keys
            yield key, self._output(self._name_of.get(key, key), self._base.read(source), was_nf4=was_nf4)
        for conversion in self._conversions:
            parameters = conversion.parameters(self._base.read)
            merged = {name: self._output(name, tensor, was_nf4=False) for name, tensor in parameters.items()}
            yield from _under_stored_keys(conversion.stored(merged), conversion).items()

    def parameter(
        self, name: str, loaded_in: torch.dtype | None, *, with_changes: bool = False
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """One of the model's, however it is stored, after the base's values are rounded to the dtype `loaded_in`.

        `with_changes` also gives what the adapter and NF4 have each added to it.
        """
        tensor, was_nf4 = self._base.parameter(name)
        if loaded_in is not None and not was_nf4:
            tensor = tensor.to(loaded_in).to(tensor.dtype)
        self._changes = {} if with_changes else None
        return self._output(name, tensor, was_nf4=was_nf4), self._changes or {}

    def _output(self, name: str, tensor: Tensor, *, was_nf4: bool) -> Tensor:
        path, tensor = name.removesuffix(".weight"), self._vocabulary.changed(name, tensor)
        is_dequantized = self._base.is_dequantized(self._base.key_of.get(name, name))
        in_usual_dtype = tensor.dtype == self._base.dtype or is_dequantized  # any other is stored so on purpose
        if name in self._replaced:
            tensor = self._replaced[name].to(self._dtype if in_usual_dtype else tensor.dtype)
        elif was_nf4 or path in self._nf4_paths or path in self._layers:
            tensor = self._merge_layer(path, tensor, was_nf4=was_nf4)
        elif in_usual_dtype:
            tensor = tensor.to(self._dtype)
        tensor = self._vocabulary.with_trained_rows(name, tensor)
        may_overflow = tensor.dtype == torch.float16 and (self._base.dtype != torch.float16 or is_dequantized)
        if may_overflow and not tensor.isfinite().all():
            raise UserError(
                f"{name} has values too large for {dtype_name(self._dtype)}. Use another {setting('dtype')}."
            )
        return tensor

    def _merge_layer(self, path: str, stored: Tensor, *, was_nf4: bool) -> Tensor:
        if path in self._experts:
            return self._merge_experts(path, stored)
        layer = self._base.skeleton.get_submodule(path)
        conv1d = isinstance(layer, Conv1D)  # whose weight is (d_in, d_out)
        weight = stored.T if conv1d and not was_nf4 else stored  # (d_out, d_in)
        if path not in self._vocabulary.paths:
            _check_shape(path, weight.T if conv1d else weight, layer)
        weight = self._updated(path, weight if was_nf4 else self._as_trained(path, weight))
        return weight.T if conv1d else weight

    def _merge_experts(self, path: str, stored: Tensor) -> Tensor:
        _check_shape(path, stored, layer := self._experts[path])
        weight = self._as_trained(path, stored)
        if not layer.is_transposed:
            return self._updated(path, weight)
        weight = self._updated(path, weight.mT).mT
        if self._changes and ADAPTER_UPDATE in self._changes:
            self._changes[ADAPTER_UPDATE] = self._changes[ADAPTER_UPDATE].mT
        return weight

    def _as_trained(self, path: str, weight: Tensor) -> Tensor:
        if not (self._nf4 and path in self._nf4_paths):
            return weight
        as_loaded = weight.to(DTYPES.get(self._nf4.dtype or "", weight.dtype))
        nf4 = NF4Weight.quantize(as_loaded, double_quant=self._nf4.double_quant or path in self._experts).dequantize()
        if self._changes is not None:
            self._changes[NF4_ROUNDING] = nf4 - weight
        return nf4

    def _updated(self, path: str, weight: Tensor) -> Tensor:
        if path not in self._layers:
            return weight.to(self._dtype)
        adapter, tensors = self._layers[path]
        update = adapter.weight_update(weight, tensors)
        if self._changes is not None:
            self._changes[ADAPTER_UPDATE] = update.clone()
        self._update_squares += float(update.norm()) ** 2
        exact = update.add_(weight)  # in fp32, so that the sum is rounded once
        weight = exact.to(self._dtype)
        self._error_squares += float((exact - weight).norm()) ** 2
        return weight

    def _untie_head(self) -> bool:
        """Where the head shares the embeddings' matrix, a change to one of them must leave the other alone."""
        skeleton, key_of = self._base.skeleton, self._base.key_of
        shared = skeleton.get_input_embeddings().weight
        names = [name for name, p in skeleton.named_parameters(remove_duplicate=False) if p is shared]
        stored = [key_of[name] for name in names if name in key_of]
        is_changed = any(name.removesuffix(".weight") in self._layers or name in self._replaced for name in names)
        if not (stored and (is_changed or self._vocabulary.has_own_head_rows)):
            return False
        for name in names:
            if name not in key_of:
                self._read_from[name], self._name_of[name] = stored[0], name
        return len(names) > 1

    def _select_conversions(self) -> list[Conversion]:
        """Those that make a weight which changes, and is not stored as it is. They replace their stored keys."""
        changed = [path if path in self._experts else f"{path}.weight" for path in (*self._layers, *self._nf4_paths)]
        changed += self._replaced
        missing = set(changed) - set(self._name_of.values())
        selected = []
        if missing:
            shapes = {key: tensor.shape for key, tensor in self._base.tensors.items()}
            for conversion in self._base.conversions:
                is_quantized = not self._base.packed.keys().isdisjoint(conversion.patterns)  # the shapes are not known
                if made := missing.intersection(conversion.targets if is_quantized else conversion.names(shapes)):
                    selected.append(conversion)
                    missing -= made
                    for key in conversion.patterns:
                        del self._read_from[key]
        if missing:
            path = min(missing, key=changed.index).removesuffix(".weight")
            raise UserError(
                f"The base's files have no tensor of its own for {path}, so the adapter cannot be merged. "
                "Use the adapter as it is, or merge it with PEFT's merge_and_unload."
            )
        return selected


class _Vocabulary:
    """What an adapter changes in the embeddings and the head, besides LoRA and modules that are trained whole."""

    def __init__(self, bundle: Bundle, skeleton: PreTrainedModel) -> None:
        self.paths = list(vocabulary_layers(skeleton))
        self._rows, self._size = embedding_rows(skeleton), vocabulary_size(bundle, skeleton)
        self._stored, self._tokens = _by_name(stored_for(bundle, skeleton)), tokens_for(bundle, skeleton)
        self.has_own_head_rows = self.paths[-1] in self._tokens
        if is_tied(skeleton):
            names = [f"{path}.weight" for path in self.paths]
            self._stored |= {name: self._stored[other] for other in names if other in self._stored for name in names}
            if self.paths[0] in self._tokens:
                self._tokens.setdefault(self.paths[1], self._tokens[self.paths[0]])

    def changed(self, name: str, tensor: Tensor) -> Tensor:
        """As training had it, before any trained rows."""
        if name in self._stored:
            return self._stored[name].to(tensor.dtype, copy=True)
        is_resized = name.rpartition(".")[0] in self.paths and len(tensor) == self._rows
        return with_rows(tensor, self._size) if is_resized else tensor

    def with_trained_rows(self, name: str, tensor: Tensor) -> Tensor:
        if (rows := self._tokens.get(name.removesuffix(".weight"))) is None:
            return tensor
        return tensor.index_copy_(0, torch.tensor(rows.ids), rows.values.to(tensor.dtype))


def _under_stored_keys(tensors: Mapping[str, Tensor], conversion: Conversion) -> dict[str, Tensor]:
    """transformers names them as in the bare text model, and the base's files may have a wrapper around that."""
    key_of = {unwrapped(key): key for key in conversion.patterns}
    found = {key_of.get(unwrapped(key), key): tensor.clone() for key, tensor in tensors.items()}  # and no views
    is_as_stored = found.keys() == conversion.patterns.keys()
    if not is_as_stored and any(map(is_wrapped, conversion.patterns)) != any(map(is_wrapped, found)):
        raise UserError(f"{conversion.name} cannot be stored as the base stores it. Use PEFT's merge_and_unload.")
    return found


def _by_name(modules: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{path}.{name}": tensor for path, own in modules.items() for name, tensor in own.items()}


def _check_shape(path: str, stored: Tensor, layer: nn.Module) -> None:
    if stored.shape != weight_of(layer).shape:
        raise UserError(f"The base's weight of {path} has the shape {list(stored.shape)}, unlike its config.json.")
