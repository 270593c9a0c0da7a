"""A saved model's weights and settings, under llama.cpp's names and in its layout."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import gguf
import torch
from gguf import Keys
from torch import Tensor

from lightning_lora._export.bundle import Bundle
from lightning_lora._export.gguf import families
from lightning_lora._export.gguf.family import Change, UnsupportedError
from lightning_lora._export.gguf.file import Metadata, Shape
from lightning_lora._export.gguf.layer_settings import one_or_each
from lightning_lora._export.gguf.rope import rope_of
from lightning_lora._export.install import vocabulary_size
from lightning_lora._export.merge import MergedWeights, check_base
from lightning_lora._export.saved import SavedModel
from lightning_lora._export.stored_base import StoredBase
from lightning_lora._models.experts.storage import expert_layers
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
        self.rounds_to_nf4 = self._as_trained and (not stored_as_nf4(whole) or bool(saved.record.nf4_experts))
        self.bundle = Bundle(1, 1)  # of no layers
        if saved.is_adapter and merged:
            self.bundle = Bundle.load(saved.folder)
            check_base(self.bundle, saved.record, self.skeleton, source.name)
        self.rows = vocabulary_size(self.bundle, self.skeleton)
        self._trained_in = DTYPES.get(saved.record.dtype or "") if saved.is_adapter else None
        self._names = gguf.get_tensor_name_map(self.family.arch, self.config.num_hidden_layers)

    @property
    def arch(self) -> str:
        return self.family.name

    @property
    def settings(self) -> Metadata:
        settings = families.layer_settings(self.family, self.config) | self.rope.settings
        # Some models work out the width of their MLPs, or have several.
        if widths := [shape[-1] for name, shape in self.shapes.items() if name.endswith(".ffn_down.weight")]:
            settings[Keys.LLM.FEED_FORWARD_LENGTH] = one_or_each(widths)
        return {key.format(arch=self.arch): value for key, value in settings.items()}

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
            changes: dict[str, Tensor] = {}
            if name in self._buffers:
                tensor = self._base.read(self._base.key_of[name])
            else:
                tensor, changes = self._merged.parameter(name, self._trained_in, with_changes=with_changes)
            parts = {cause: dict(self.convert(name, change)) for cause, change in changes.items()}
            for own_name, own in self.convert(name, tensor.float()):
                yield Converted(own_name, own, {cause: part[own_name] for cause, part in parts.items()})

    def convert(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """From a parameter."""
        if name in self._transposed:
            tensor = tensor.mT
        return self.convert_outputs(name, self.convert_inputs(name, tensor))

    def convert_inputs(self, name: str, tensor: Tensor) -> Tensor:
        """Also for a LoRA's A."""
        return self._changed(name, tensor, self.family.input_changes)

    def convert_outputs(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """Also for a LoRA's B."""
        names = self._names_for(unwrapped(name))
        tensor = self._changed(name, tensor, self.family.changes)
        outputs = 1 if ".experts." in name else 0
        return list(zip(names, tensor.chunk(len(names), dim=outputs), strict=True))

    def _changed(self, name: str, tensor: Tensor, changes: Mapping[str, Change]) -> Tensor:
        for pattern, change in changes.items():
            if re.search(pattern, name):
                tensor = change(tensor, self.config)
        return tensor

    def _names_for(self, name: str) -> list[str]:
        for pattern, names in self.family.names.items():
            if re.search(pattern, name):
                layer = name.split(".")[1]
                return [f"blk.{layer}.{own}" for own in names]
        published = name if name.startswith("lm_head.") else f"model.{name}"
        if (found := self._names.get_name(published, try_suffixes=(".weight", ".bias"))) is None:
            raise UnsupportedError(f"llama.cpp's {self.arch} has no place for {name}")
        return [found]

    @cached_property
    def _transposed(self) -> set[str]:
        """The experts that are (experts, d_in, d_out)."""
        return {path for path, layer in expert_layers(self.skeleton).items() if layer.is_transposed}

    @cached_property
    def _buffers(self) -> dict[str, Shape]:
        """Those of the text model that are stored with its weights."""
        decoder = set(text_decoder(self.skeleton).buffers())
        stored = ((name, buffer) for name, buffer in self.skeleton.named_buffers() if name in self._base.key_of)
        return {name: tuple(buffer.shape) for name, buffer in stored if buffer in decoder}

    def _parameters(self) -> dict[str, Shape]:
        """Those of the text model. A vision tower is left out, and so is a head that is still tied."""
        decoder, vocabulary = set(text_decoder(self.skeleton).parameters()), vocabulary_layers(self.skeleton)
        shapes = {name: tuple(p.shape) for name, p in self.skeleton.named_parameters() if p in decoder}
        embeddings, head = (f"{path}.weight" for path in vocabulary)
        shapes[embeddings] = (self.rows, embedding_weight(self.skeleton).shape[1])
        if self._merged.unties or not is_tied(self.skeleton) or self._base.has_own_head:
            shapes[head] = shapes[embeddings]
        return shapes | self._buffers

    @cached_property
    def _base(self) -> StoredBase:
        return StoredBase(self.source, self.skeleton)

    @cached_property
    def _merged(self) -> MergedWeights:
        nf4 = self._record if self._as_trained else None
        return MergedWeights(self._base, self.bundle, nf4, torch.float32)
