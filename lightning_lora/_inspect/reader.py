"""Parsing a model's JSON files and safetensors headers, without any weights, and saying what is wrong with them."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub.errors import SafetensorsParsingError
from safetensors import SafetensorError, safe_open

from lightning_lora._hub.files import ModelFiles
from lightning_lora._system.types import Json
from lightning_lora.errors import MissingFileError, UserError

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


def read_header(model: ModelFiles, file: str) -> dict[str, StoredTensor]:
    if not model.is_folder and not model.snapshot.is_downloaded(file):
        return _read_hub_header(model, file)
    path = model.local_path(file)
    with _open(path) as stream, _diagnosing(model.label(file), stream.read(64)):
        safe_open(path, "numpy")  # checks that the header fits the file
        return _parse_header(path, file)


def read_json(model: ModelFiles, file: str) -> Json:
    label = model.label(file)
    with _open(model.local_path(file)) as stream:
        text = stream.read(_MAX_JSON_BYTES + 1)
    if len(text) > _MAX_JSON_BYTES:
        raise UserError(f"{label} has over {_MAX_JSON_BYTES:,} bytes, too many for a config or an index.")
    try:
        content = json.loads(text, object_pairs_hook=_refuse_conflicting_keys)
    except (ValueError, RecursionError) as error:
        cause = _other_format(text) or f"is not valid JSON: {error}"
        raise UserError(f"{label} {cause}.") from error
    if not isinstance(content, dict):
        raise UserError(f"{label} must hold a JSON object.")
    return content


def _read_hub_header(model: ModelFiles, file: str) -> dict[str, StoredTensor]:
    """A sound header is saved, for use offline."""
    if not model.has(file):
        raise MissingFileError(f"{model.label(file)} is missing.")
    key = quote(file, safe="")
    rows = model.snapshot.load_metadata(key)
    if rows is not None:
        return {name: StoredTensor(dtype, tuple(shape), size, file) for name, dtype, shape, size in rows}
    start, size = model.snapshot.download_header(file)
    with tempfile.TemporaryDirectory() as folder, _diagnosing(model.label(file), start):
        Path(folder, "header").write_bytes(start)
        header = _parse_header(Path(folder, "header"), file)
        expected = len(start) + sum(tensor.size for tensor in header.values())
        if size not in (None, expected):
            raise SafetensorError(f"it has {size:,} bytes, not {expected:,}")
    model.snapshot.save_metadata(key, [(name, t.dtype, t.shape, t.size) for name, t in header.items()])
    return header


@contextmanager
def _diagnosing(label: str, start: bytes) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, SafetensorsParsingError, AttributeError, TypeError, RecursionError) as error:
        damage = f"truncated, damaged or not a safetensors file ({error!s:.300})" if start else "empty"
        other = _other_format(start) if start[8:9] != b"{" else None  # a header's length may look like a signature
        cause = other or f"is {damage}. Download or copy it again"
        raise UserError(f"{label} {cause}.") from error


def _parse_header(path: Path, file: str) -> dict[str, StoredTensor]:
    found = hub.parse_local_safetensors_file_metadata(path).tensors.items()
    return {key: StoredTensor(t.dtype, tuple(t.shape), t.data_offsets[1] - t.data_offsets[0], file) for key, t in found}


def _other_format(start: bytes) -> str | None:
    return next((message for magic, message in _OTHER_FORMATS.items() if start.startswith(magic)), None)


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
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


def _refuse_conflicting_keys(pairs: list[tuple[str, object]]) -> Json:
    content: Json = {}
    for key, value in pairs:
        first = content.setdefault(key, value)
        if first is not value and first != value:  # NaN is not equal to itself
            raise ValueError(f"the key {key[:200]!r} has two values")
    return content
