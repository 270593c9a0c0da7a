"""A base's weights as its files hold them, read one tensor at a time."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lightning_lora._hub.source import ModelSource
from lightning_lora._models.nf4.tensor import quantize_in_parts
from lightning_lora._models.quantized.files import WeightFiles
from lightning_lora._models.quantized.floats import dequantize_4bit
from lightning_lora._models.quantized.packed import FLOATS
from lightning_lora._models.vocabulary import vocabulary_layers
from lightning_lora.errors import UserError

if TYPE_CHECKING:  # slow to import
    from bitsandbytes.functional import QuantState


@dataclass
class NF4Weight:
    """By bitsandbytes' functions alone, so that `merge` and `verify` do not rely on our layers."""

    codes: Tensor
    state: "QuantState"

    @classmethod
    def quantize(cls, weight: Tensor, *, double_quant: bool) -> "NF4Weight":
        """`weight` is (d_out, d_in) or a stack of experts, in the dtype that training loaded it in."""
        return cls(*quantize_in_parts(weight, double_quant=double_quant))

    def dequantize(self) -> Tensor:
        """In fp32."""
        return dequantize_4bit(self.codes, self.state)


class StoredBase(WeightFiles):
    """A weight that training dequantized comes rounded to `loaded_in`, and one that stayed in NF4 in fp32."""

    def __init__(self, source: ModelSource, skeleton: PreTrainedModel, loaded_in: torch.dtype = torch.float32) -> None:
        super().__init__(source, source.config(), skeleton)
        source.fetch_companions()
        self._loaded_in = loaded_in
        sizes: Counter[torch.dtype] = Counter()
        for key in self.keys:
            if key not in self.packed and self.tensors[key].dtype in FLOATS:
                sizes[FLOATS[self.tensors[key].dtype]] += self.tensors[key].size
        self.dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)

    def read(self, key: str) -> Tensor:
        """An NF4 weight comes dequantized, as (d_out, d_in)."""
        return self.values(key, torch.float32 if key in self.nf4_keys else self._loaded_in)

    def parameter(self, name: str) -> tuple[Tensor, bool]:
        """The model's parameter of that name, and whether it is stored in NF4."""
        parameters = dict(self.skeleton.named_parameters(remove_duplicate=False))
        tied = [other for other, parameter in parameters.items() if parameter is parameters[name]]
        if (key := next((self.key_of[other] for other in (name, *tied) if other in self.key_of), None)) is not None:
            return self.read(key), key in self.nf4_keys
        if (conversion := next((found for found in self.conversions if found.name == name), None)) is None:
            raise UserError(f"The files of {self.source.name} have no tensor for {name}.")
        return conversion.parameters(self.read)[name], False

    @functools.cached_property
    def has_own_head(self) -> bool:
        """transformers unties a head whose stored weights are not the embeddings', whatever the config says."""
        keys = [self.key_of.get(f"{path}.weight") for path in vocabulary_layers(self.skeleton)]
        stored = [self.read(key) for key in keys if key] if all(keys) else []
        return len(stored) == 2 and not torch.equal(*stored)
