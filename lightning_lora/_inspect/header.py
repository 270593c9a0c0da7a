"""The header of one safetensors file, and what a file is when it is something else."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_lora.errors import UserError

LARGEST_HEADER = 25_000_000  # the hub's own limit
_PICKLE = "is a pickle, which can run code and is never opened. If you trust it, load it and save it as safetensors"
_IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`, or use `hf download`",
    b"PK\x03\x04": _PICKLE,
    **{bytes([0x80, protocol]): _PICKLE for protocol in range(2, 6)},
    b"GGUF": "is a GGUF file. Give the safetensors model that it was made from",
    b"<": "is a web page, not the file itself. Download it again",
}


class StoredTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int  # bytes
    file: str


def read_header(read: Callable[[int], bytes], size: int | None, file: str, label: str) -> dict[str, StoredTensor]:
    """`read` gives the next bytes of a file of `size` bytes. It is never asked for any past the header."""
    start = read(9)
    length = int.from_bytes(start[:8], "little")
    if length > LARGEST_HEADER or start[8:] != b"{" or length < 2:
        raise UserError(f"{label} {_diagnose(start + read(64), length)}.")
    text = start[8:] + read(length - 1)
    if len(text) < length:
        raise UserError(f"{label} is truncated: it ends inside its header. Download or copy it again.")
    try:
        entries = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{label} has a damaged header, which is not valid JSON: {error}") from error
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        if not _is_sound(entry):
            raise UserError(f"{label} has a damaged header: the dtype, shape and offsets of {name[:200]!r} do not fit.")
    end = 0
    for begin, stop in sorted(entry["data_offsets"] for entry in entries.values()):
        if begin != end:
            raise UserError(f"{label} has a damaged header: its tensors overlap or leave a gap.")
        end = stop
    whole = 8 + length + end
    if size is not None and size != whole:
        fault = "is truncated" if size < whole else "is damaged"
        raise UserError(f"{label} {fault}: it has {size:,} bytes, not {whole:,}. Download or copy it again.")
    return {name: StoredTensor(e["dtype"], tuple(e["shape"]), _span(e), file) for name, e in entries.items()}


def impostor(start: bytes) -> str | None:
    """What is wrong with a file that begins so, if it is of a kind often found in place of a model's."""
    return next((words for magic, words in _IMPOSTORS.items() if start.startswith(magic)), None)


def _diagnose(start: bytes, length: int) -> str:
    if words := impostor(start):
        return words
    if len(start) < 9:
        return f"is {'truncated' if start else 'empty'}. Download or copy it again"
    if start[8:9] == b"{" and length > LARGEST_HEADER:
        return f"claims a header of {length:,} bytes, where at most {LARGEST_HEADER:,} are read"
    return "is not a safetensors file"


def _span(entry: dict[str, Any]) -> int:
    return entry["data_offsets"][1] - entry["data_offsets"][0]


def _is_sound(entry: Any) -> bool:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if len(shape) <= 64:
            if not all(type(number) is int and 0 <= number < 2**64 for number in (*shape, begin, end)):
                return False
            # A dtype's name holds its width: BF16, F8_E4M3, U8.
            digits = dtype.partition("_")[0].lstrip("BCFIU")
            bits = 8 if dtype == "BOOL" else int(digits) if digits.isdecimal() and len(digits) < 4 else 0
            return bits > 0 and math.prod(shape) * bits == 8 * (end - begin)
    return False
