"""A base's tensors on disk, one at a time, and which of its layers each belongs to."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lightning_lora._export.nf4_rounding import Packed
from lightning_lora._hub.source import ModelSource
from lightning_lora._inspect.checkpoint import read_checkpoint
from lightning_lora._system.transformers_internals import stored_forms
from lightning_lora.errors import MissingFileError

_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_NF4_MARK = ".quant_state.bitsandbytes__nf4"
_BOOKKEEPING = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", _NF4_MARK)


class StoredBase:
    def __init__(self, source: ModelSource, skeleton: Any) -> None:
        self._source, self._files = source, dict[str, Path]()
        self._tensors = read_checkpoint(source.name, source.commit()).tensors
        source.fetch_companions()
        self.packed = {key.removesuffix(_NF4_MARK) for key in self._tensors if key.endswith(_NF4_MARK)}
        bookkeeping = {key + end for key in self.packed for end in _BOOKKEEPING}
        self.keys = [key for key in self._tensors if key not in bookkeeping]
        self.key_of, self.conversions = stored_forms(self.keys, skeleton)
        self.shapes = {key: tensor.shape for key, tensor in self._tensors.items()}
        sizes: Counter[torch.dtype] = Counter()
        for key in self.keys:
            if (dtype := _FLOATS.get(self._tensors[key].dtype)) and key not in self.packed:
                sizes[dtype] += self._tensors[key].size
        self.dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)

    def read(self, key: str) -> Tensor:
        """One that is `packed` comes dequantized, as (d_out, d_in)."""
        if key not in self.packed:
            return self._read(key)
        parts = {end[1:]: self._read(key + end) for end in _BOOKKEEPING if key + end in self._tensors}
        return Packed.stored(self._read(key), parts).values()

    def _read(self, key: str) -> Tensor:
        name = self._tensors[key].file
        if name not in self._files:
            if (file := self._source.fetch(name)) is None:
                raise MissingFileError(f"{self._source.name} has no {name}.")
            self._files[name] = file
        # Opened anew each time and copied, so that the pages read so far do not stay mapped.
        with safe_open(self._files[name], "pt") as opened:
            return opened.get_tensor(key).clone()
