"""A quantized weight, as a checkpoint's headers show it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_lora._inspect.reader import StoredTensor

Headers = Mapping[str, StoredTensor]
Parts = Mapping[str, Tensor]  # a weight's stored tensors, by the format's own names for them
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class Packed:
    key: str  # the one that an unquantized checkpoint would have
    parts: Mapping[str, str]  # the keys of its stored tensors, by the format's own names for them
    dequantize: Callable[[Parts, torch.dtype], Tensor]  # a linear layer's weight comes as (d_out, d_in)


def parts_of(stem: str, names: Iterable[str], headers: Headers) -> dict[str, str]:
    """Those of the names that the checkpoint has after `stem`."""
    return {name: stem + name for name in names if stem + name in headers}
