"""Reading a GGUF file, and writing one a tensor at a time."""

import math
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType, Keys
from torch import Tensor

from lightning_lora._system.devices import choose_device, free_memory
from lightning_lora._system.spelling import setting
from lightning_lora.errors import UserError

Value = str | int | float | bool | list[str] | list[bool] | list[int] | list[float]
Metadata = dict[str, Value]
Shape = tuple[int, ...]

F32, F16, BF16 = GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.BF16
EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"
# Biases, norms, routers, convolutions and the constants of state spaces.
_ALWAYS_F32 = re.compile(r"\.bias$|norm\.weight$|ffn_gate_inp|conv(1d)?\.weight$|ssm_[ad]$")
_NOT_COPIED = ("GGUF.", Keys.General.ARCHITECTURE, Keys.General.ALIGNMENT)  # the writer has its own


class Contents(NamedTuple):
    """What a file is written from."""

    arch: str
    metadata: Mapping[str, Value | GGUFValue]
    shapes: Mapping[str, Shape]
    tensors: Iterable[tuple[str, Tensor]]  # in the order of `shapes`
    types: Mapping[str, GGMLQuantizationType] | None = None  # where another converter has chosen them


def write_gguf(path: Path, contents: Contents, wanted: GGMLQuantizationType) -> None:
    """The header lists every tensor first, so none has to wait in memory or in a second file."""
    types = contents.types or {name: _stored_type(name, shape, wanted) for name, shape in contents.shapes.items()}
    with closing(gguf.GGUFWriter(path, contents.arch)) as writer:
        for key, value in contents.metadata.items():
            typed = _typed(value)
            writer.add_key_value(key, typed.value, typed.type, typed.sub_type)
        for name, shape in contents.shapes.items():
            in_bytes = gguf.quant_shape_to_byte_shape(shape, types[name])
            writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for listed, (name, tensor) in zip(contents.shapes, contents.tensors, strict=True):
            if (name, tensor.shape) != (listed, contents.shapes[listed]):
                raise UserError(f"The weight for {name} has the shape {list(tensor.shape)}, unlike its config.json.")
            _check_range(name, tensor, types[name])
            writer.write_tensor_data(gguf.quantize(tensor.float().contiguous().numpy(), types[name]))


def _stored_type(name: str, shape: Shape, wanted: GGMLQuantizationType) -> GGMLQuantizationType:
    if len(shape) == 1 or _ALWAYS_F32.search(name):
        return F32
    if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return F16
    is_sensitive = name in (EMBEDDINGS, HEAD) and bits_per_weight(wanted) < 8
    return GGMLQuantizationType.Q8_0 if is_sensitive else wanted


def _check_range(name: str, tensor: Tensor, kind: GGMLQuantizationType) -> None:
    largest = float(torch.linalg.vector_norm(tensor, math.inf))
    if not math.isfinite(largest):
        raise UserError(f"The weight for {name} is infinite or NaN.")
    if kind == F16 and largest > torch.finfo(torch.float16).max:
        raise UserError(f"{name} has values too large for f16. Use {setting('quantize', 'bf16')} or f32.")


def _typed(value: Value | GGUFValue) -> GGUFValue:
    if isinstance(value, GGUFValue):
        return value
    is_count = type(value) is int and value >= 0
    return GGUFValue(value, GGUFValueType.UINT32 if is_count else GGUFValueType.get_type(value))


def widest_that_fits(count: int, scratch: Path) -> GGMLQuantizationType:
    """For a temporary file of so many weights, which llama.cpp then holds in memory."""
    disk = shutil.disk_usage(scratch).free
    if 2.2 * count > disk:
        raise UserError(f"A copy in f16 needs {2 * count / 1e9:.1f} GB in {scratch.parent}. Set TMPDIR.")
    return F32 if 8 * count < min(disk, free_memory(choose_device("cpu"))) else F16


def bits_per_weight(kind: GGMLQuantizationType) -> float:
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    return 8 * size / weights


def rounded(tensor: Tensor, kind: GGMLQuantizationType) -> Tensor:
    """As a file would hold it. Unchanged for the types that only llama-quantize writes."""
    try:
        return torch.tensor(gguf.dequantize(gguf.quantize(tensor.contiguous().numpy(), kind), kind))
    except NotImplementedError:
        return tensor


class GGUFFile:
    """Any converter's. The tensors stay on disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            reader = gguf.GGUFReader(path)
        except (ValueError, IndexError, KeyError, OverflowError) as error:
            raise UserError(f"{path} is not a GGUF file, or only part of one. Export or download it again.") from error
        self._fields, self._tensors = reader.fields, {tensor.name: tensor for tensor in reader.tensors}
        self.types = {name: tensor.tensor_type for name, tensor in self._tensors.items()}
        self.shapes = {name: tuple(map(int, tensor.shape[::-1])) for name, tensor in self._tensors.items()}
        self.arch = str(self.get(Keys.General.ARCHITECTURE))
        self.is_adapter = self.get(Keys.General.TYPE) == gguf.GGUFType.ADAPTER

    def get(self, key: str) -> Value | None:
        field = self._fields.get(key)
        return None if field is None else field.contents()

    def metadata(self) -> dict[str, GGUFValue]:
        """To write into another file."""
        copied = {key: field for key, field in self._fields.items() if not key.startswith(_NOT_COPIED)}
        return {
            key: GGUFValue(value, *field.types[:2])
            for key, field in copied.items()
            if (value := field.contents()) != []
        }

    def tensor(self, name: str) -> Tensor:
        """In fp32."""
        return torch.tensor(gguf.dequantize(self._tensors[name].data, self.types[name])).view(self.shapes[name])

    @property
    def storage(self) -> str:
        """Such as q4_k_m, or the type of its narrowest tensor where the file does not say."""
        names = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
        said = self.get(Keys.General.FILE_TYPE)
        return ((isinstance(said, int) and names.get(said)) or narrowest([self]).name).lower()


def narrowest(files: Sequence[GGUFFile]) -> GGMLQuantizationType:
    kinds = {kind for file in files for kind in file.types.values()}
    return min(sorted(kinds, reverse=True), key=bits_per_weight, default=F32)  # bf16 before f16
