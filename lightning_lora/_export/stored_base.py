"""A base's weights as its files hold them, read one tensor at a time."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from lightning_lora._hub.source import ModelSource
from lightning_lora._inspect.checkpoint import read_checkpoint
from lightning_lora._models.nf4.tensor import quantize_in_parts
from lightning_lora._models.vocabulary import vocabulary_layers
from lightning_lora._system.transformers_internals import stored_forms
from lightning_lora.errors import MissingFileError, UserError

if TYPE_CHECKING:  # slow to import
    from bitsandbytes.functional import QuantState

_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_NF4_MARK = ".quant_state.bitsandbytes__nf4"
_NF4_STATE = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", _NF4_MARK)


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
        from bitsandbytes.functional import QuantState, dequantize_4bit, dequantize_blockwise

        state, block = self.state, self.state.blocksize
        absmax = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        # One block a row, whatever the layer's shape: the CPU kernel is wrong where a block spans two rows.
        rows = QuantState(absmax.float(), (len(absmax), block), blocksize=block, quant_type="nf4", dtype=torch.float32)
        codes = self.codes.reshape(-1).view(torch.uint8)
        codes = F.pad(codes, (0, -len(codes) % (block // 2)))
        return dequantize_4bit(codes.view(-1, 1), rows).view(-1)[: math.prod(state.shape)].view(*state.shape)


class StoredBase:
    """A base's safetensors files. A key names a tensor there, and a name is that of a model's parameter."""

    def __init__(self, source: ModelSource, skeleton: PreTrainedModel) -> None:
        self.source, self.skeleton = source, skeleton
        self.tensors = read_checkpoint(source.name, source.commit()).tensors
        source.fetch_companions()
        self._fetch = functools.cache(source.fetch)
        self.nf4_keys = {key.removesuffix(_NF4_MARK) for key in self.tensors if key.endswith(_NF4_MARK)}
        state_keys = {key + suffix for key in self.nf4_keys for suffix in _NF4_STATE}
        self.keys = [key for key in self.tensors if key not in state_keys]
        self.key_of, self.conversions = stored_forms(self.keys, skeleton)
        sizes: Counter[torch.dtype] = Counter()
        for key in self.keys:
            if self.tensors[key].dtype in _FLOATS and key not in self.nf4_keys:
                sizes[_FLOATS[self.tensors[key].dtype]] += self.tensors[key].size
        self.dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)

    def read(self, key: str) -> Tensor:
        """An NF4 weight comes dequantized, as (d_out, d_in)."""
        if key not in self.nf4_keys:
            return self._read(key)
        state = {suffix[1:]: self._read(key + suffix) for suffix in _NF4_STATE if key + suffix in self.tensors}
        from bitsandbytes.functional import QuantState

        return NF4Weight(self._read(key), QuantState.from_dict(state, torch.device("cpu"))).dequantize()

    def parameter(self, name: str) -> tuple[Tensor, bool]:
        """The model's parameter of that name, and whether it is stored in NF4."""
        parameters = dict(self.skeleton.named_parameters(remove_duplicate=False))
        tied = [other for other, parameter in parameters.items() if parameter is parameters[name]]
        if (key := next((self.key_of[other] for other in (name, *tied) if other in self.key_of), None)) is not None:
            return self.read(key), key in self.nf4_keys
        if (conversion := next((found for found in self.conversions if found.name == name), None)) is None:
            raise UserError(f"The files of {self.source.name} have no tensor for {name}.")
        return conversion.parameters(self.read)[name], not self.nf4_keys.isdisjoint(conversion.patterns)

    @functools.cached_property
    def has_own_head(self) -> bool:
        """transformers unties a head whose stored weights are not the embeddings', whatever the config says."""
        keys = [self.key_of.get(f"{path}.weight") for path in vocabulary_layers(self.skeleton)]
        stored = [self.read(key) for key in keys if key] if all(keys) else []
        return len(stored) == 2 and not torch.equal(*stored)

    def _read(self, key: str) -> Tensor:
        if (file := self._fetch(self.tensors[key].file)) is None:
            raise MissingFileError(f"{self.source.name} has no {self.tensors[key].file}.")
        with safe_open(file, "pt") as opened:  # anew each time, so that the pages read so far do not stay mapped
            return opened.get_tensor(key).clone()
