"""Reading JSON files and safetensors headers, and diagnosing damaged ones.

huggingface_hub's header parser accepts truncated and inconsistent files, and `safe_open` cannot read from a stream.
"""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lightning_lora._system.types import Json
from lightning_lora.errors import MissingFileError, UserError

MAX_HEADER_BYTES = 25_000_000  # the hub's own limit
_MAX_JSON_BYTES = 64_000_000  # an index names every tensor, and some models have 200,000
IS_PICKLE = "is a pickle, which can run code and is never opened. If you trust it, load it and save it as safetensors"
_OTHER_FORMATS = {  # by their first bytes
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`, or use `hf download`",
    b"PK\x03\x04": IS_PICKLE,
    **{bytes([0x80, protocol]): IS_PICKLE for protocol in range(2, 6)},
    b"GGUF": "is a GGUF file. Give the safetensors model that it was made from",
    b"<": "is a web page, not the file itself. Download it again",
}


class StoredTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int  # bytes
    file: str


class FolderReader:
    def __init__(self, name: str) -> None:
        self.name = name

    def listing(self) -> list[str]:
        try:
            return sorted(os.listdir(self.name))
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror}.") from error

    def label(self, file: str) -> str:
        return str(Path(self.name, file))

    def local_path(self, file: str) -> Path:
        return Path(self.name, file)

    def header(self, file: str) -> dict[str, StoredTensor]:
        with _open(self.local_path(file)) as stream:
            return read_header(stream.read, os.fstat(stream.fileno()).st_size, file, self.label(file))

    def json(self, file: str) -> Json:
        label = self.label(file)
        with _open(self.local_path(file)) as stream:
            text = stream.read(_MAX_JSON_BYTES + 1)
        if len(text) > _MAX_JSON_BYTES:
            raise UserError(f"{label} has over {_MAX_JSON_BYTES:,} bytes, too many for a config or an index.")
        try:
            content = json.loads(text, object_pairs_hook=_refuse_conflicting_keys)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{label} {_other_format(text) or f'is not valid JSON: {error}'}.") from error
        if not isinstance(content, dict):
            raise UserError(f"{label} must hold a JSON object.")
        return content


def read_header(read: Callable[[int], bytes], size: int | None, file: str, label: str) -> dict[str, StoredTensor]:
    """`read` gives the next bytes of a file of `size` bytes. It is never asked for any past the header."""
    start = read(9)
    length = int.from_bytes(start[:8], "little")
    if not 2 <= length <= MAX_HEADER_BYTES or start[8:] != b"{":
        start += read(64)
        raise UserError(f"{label} {_other_format(start) or _diagnose(start, length)}.")
    text = start[8:] + read(length - 1)
    if len(text) < length:
        raise UserError(f"{label} is truncated: it ends inside its header. Download or copy it again.")
    try:
        entries = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{label} has a damaged header, which is not valid JSON: {error}") from error
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        if not _is_consistent(entry):
            raise UserError(f"{label} has a damaged header: the dtype, shape and offsets of {name[:200]!r} do not fit.")
        begin, end = entry["data_offsets"]
        tensors[name] = StoredTensor(entry["dtype"], tuple(entry["shape"]), end - begin, file)
    position = 0
    for begin, end in sorted(entry["data_offsets"] for entry in entries.values()):
        if begin != position:
            raise UserError(f"{label} has a damaged header: its tensors overlap or leave a gap.")
        position = end
    expected = 8 + length + position
    if size is not None and size != expected:
        fault = "truncated" if size < expected else "damaged"
        raise UserError(f"{label} is {fault}: it has {size:,} bytes, not {expected:,}. Download or copy it again.")
    return tensors


def _is_consistent(entry: object) -> bool:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if len(shape) <= 64:
            if not all(type(number) is int and 0 <= number < 2**64 for number in (*shape, begin, end)):
                return False
            digits = "8" if dtype == "BOOL" else dtype.partition("_")[0].lstrip("BCFIU")  # as in BF16, F8_E4M3, U8
            bits = int(digits) if digits.isdecimal() and len(digits) < 4 else 0
            return bits > 0 and math.prod(shape) * bits == 8 * (end - begin)
    return False


def _other_format(start: bytes) -> str | None:
    return next((message for magic, message in _OTHER_FORMATS.items() if start.startswith(magic)), None)


def _diagnose(start: bytes, length: int) -> str:
    if len(start) < 9:
        return f"is {'truncated' if start else 'empty'}. Download or copy it again"
    if start[8:9] == b"{" and length > MAX_HEADER_BYTES:
        return f"claims a header of {length:,} bytes, where at most {MAX_HEADER_BYTES:,} are read"
    return "is not a safetensors file"


@contextmanager
def _open(path: Path) -> Iterator[BinaryIO]:
    try:
        if not path.exists():
            raise MissingFileError(f"{path} is {'a link to a file that is ' if path.is_symlink() else ''}missing.")
        if not path.is_file():  # reading a pipe would hang
            raise UserError(f"{path} is not a regular file.")
        with path.open("rb") as stream:
            yield stream
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _refuse_conflicting_keys(pairs: list[tuple[str, object]]) -> Json:
    content: Json = {}
    for key, value in pairs:
        first = content.setdefault(key, value)
        if first is not value and first != value:  # NaN is not equal to itself
            raise ValueError(f"the key {key[:200]!r} has two values")
    return content
