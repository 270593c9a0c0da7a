"""A saved model's weights and settings, under llama.cpp's names and in its layout."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from lightning_lora._export.bundle import Bundle
from lightning_lora._export.gguf import families
from lightning_lora._export.gguf.families import UnsupportedError
from lightning_lora._export.gguf.file import Metadata, Shape
from lightning_lora._export.gguf.rope import rope_of
from lightning_lora._export.install import vocabulary_size
from lightning_lora._export.merge import MergedWeights, check_base
from lightning_lora._export.saved import SavedModel
from lightning_lora._export.stored_base import StoredBase
from lightning_lora._models.load import load_skeleton, stored_as_nf4
from lightning_lora._models.structure import embedding_weight, text_decoder, unwrapped
from lightning_lora._models.vocabulary import is_tied, vocabulary_layers
from lightning_lora._system.devices import DTYPES


class Converted(NamedTuple):
    name: str
    tensor: Tensor  # in fp32
    changes: dict[str, Tensor]  # see `MergedWeights.parameter`


class Weights:
    """The constructor checks all that needs no weights.

    Without `merged` they are the base's, and without `as_trained` that base is not rounded to NF4.
    """

    def __init__(self, saved: SavedModel, *, merged: bool = True, as_trained: bool = True) -> None:
        source = saved.whole_model
        whole = source.config()
        self.family, self.config = families.family_of(whole), whole.get_text_config()
        self.rope = rope_of(self.family, self.config)
        self.source, self._record = replace(source, revision=source.commit()), saved.record
        self.skeleton = load_skeleton(self.source, whole)
        self.is_nf4 = stored_as_nf4(whole) or (saved.is_adapter and bool(saved.record.quantize))
        self._as_trained = as_trained and saved.is_adapter and bool(saved.record.quantize)
        self.rounds_to_nf4 = self._as_trained and not stored_as_nf4(whole)
        self.bundle = Bundle(1, 1)  # of no layers
        if saved.is_adapter and merged:
            self.bundle = Bundle.load(saved.folder)
            check_base(self.bundle, saved.record, self.skeleton, source.name)
        self.rows = vocabulary_size(self.bundle, self.skeleton)
        self._trained_in = DTYPES.get(saved.record.dtype or "") if saved.is_adapter else None
        self._names = gguf.get_tensor_name_map(self.family.arch, self.config.num_hidden_layers)

    @property
    def settings(self) -> Metadata:
        settings = families.layer_settings(self.family, self.config) | self.rope.settings
        return {key.format(arch=self.family.name): value for key, value in settings.items()}

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """In the order of the tensors."""
        tensors = [*self.rope.tensors.items()]
        for name, shape in self._parameters().items():
            tensors += self.convert(name, torch.empty(shape, device="meta"))
        return {name: tuple(tensor.shape) for name, tensor in tensors}

    def tensors(self, *, with_changes: bool = False, layers: Collection[int] | None = None) -> Iterator[Converted]:
        yield from (Converted(name, tensor.float(), {}) for name, tensor in self.rope.tensors.items())
        for name in self._parameters():
            if layers is not None and not any(f".layers.{layer}." in name for layer in layers):
                continue
            tensor, changes = self._merged.parameter(name, self._trained_in, with_changes=with_changes)
            parts = {cause: dict(self.convert(name, change)) for cause, change in changes.items()}
            for own_name, own in self.convert(name, tensor.float()):
                yield Converted(own_name, own, {cause: part[own_name] for cause, part in parts.items()})

    def convert(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """From a parameter. A linear layer only has its outputs moved, so this converts a LoRA's B too."""
        name = unwrapped(name)
        if name.endswith(".experts.gate_up_proj"):
            stem, halves = name.removesuffix("gate_up_proj"), zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True)
            return [(self._name(f"{stem}{part}_proj.weight"), half) for part, half in halves]
        if name.endswith(".experts.down_proj"):
            name += ".weight"
        if self.family.interleaves_rope and (".q_proj." in name or ".k_proj." in name):
            by_half = tensor.unflatten(0, (-1, 2, families.head_size(self.config) // 2))  # (heads, 2, d_head / 2, ...)
            tensor = by_half.transpose(1, 2).flatten(0, 2)
        if self.family.is_gemma and name.endswith("norm.weight"):
            tensor = (tensor + 1) * (families.gemma_query_scale(self.config) if ".q_norm." in name else 1)
        return [(self._name(name), tensor)]

    def _name(self, name: str) -> str:
        published = name if name.startswith("lm_head.") else f"model.{name}"
        if (found := self._names.get_name(published, try_suffixes=(".weight", ".bias"))) is None:
            raise UnsupportedError(f"llama.cpp's {self.family.name} has no place for {name}")
        return found

    def _parameters(self) -> dict[str, Shape]:
        """Those of the text model. A vision tower is left out, and so is a head that is still tied."""
        decoder, vocabulary = set(text_decoder(self.skeleton).parameters()), vocabulary_layers(self.skeleton)
        shapes = {name: tuple(p.shape) for name, p in self.skeleton.named_parameters() if p in decoder}
        embeddings, head = (f"{path}.weight" for path in vocabulary)
        shapes[embeddings] = (self.rows, embedding_weight(self.skeleton).shape[1])
        if self._merged.unties or not is_tied(self.skeleton) or self._base.has_own_head:
            shapes[head] = shapes[embeddings]
        return shapes

    @cached_property
    def _base(self) -> StoredBase:
        return StoredBase(self.source, self.skeleton)

    @cached_property
    def _merged(self) -> MergedWeights:
        nf4 = self._record if self._as_trained else None
        return MergedWeights(self._base, self.bundle, nf4, torch.float32)
