"""Reading JSON files and safetensors headers from a folder or the hub, without any weights."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub.errors import SafetensorsParsingError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from safetensors import SafetensorError, safe_open

from lightning_lora._hub.snapshot import TIMEOUT, Snapshot, UnavailableError, request_errors, with_retries
from lightning_lora._system.types import Json
from lightning_lora.errors import MissingFileError, UserError

_MAX_HEADER_BYTES = 25_000_000  # the hub's own limit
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
        with _open(path := self.local_path(file)) as stream, self._diagnosing(file, stream.read(64)):
            safe_open(path, "numpy")  # checks that the header fits the file
            return _parse_header(path, file)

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

    @contextmanager
    def _diagnosing(self, file: str, start: bytes) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, SafetensorsParsingError, AttributeError, TypeError, RecursionError) as error:
            damage = f"truncated, damaged or not a safetensors file ({error!s:.300})" if start else "empty"
            other = _other_format(start) if start[8:9] != b"{" else None  # a header's length may look like a signature
            cause = other or f"is {damage}. Download or copy it again"
            raise UserError(f"{self.label(file)} {cause}.") from error


class HubReader(FolderReader):
    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name)
        self._snapshot = Snapshot.of(name, revision)

    def listing(self) -> list[str]:
        files = self._snapshot.files
        if self._snapshot.unlisted_folder and not any(file.endswith((".safetensors", ".bin")) for file in files):
            raise UnavailableError(f"The hub cannot be reached, and the weights of {self.name} are not in the cache.")
        return sorted(files)

    def local_path(self, file: str) -> Path:
        return self._snapshot.download(file)

    def header(self, file: str) -> dict[str, StoredTensor]:
        if not self._snapshot.has(file):
            raise MissingFileError(f"{self.label(file)} is missing.")
        if isinstance(hub.try_to_load_from_cache(self.name, file, revision=self._snapshot.commit), str):
            return super().header(file)
        key = quote(file, safe="")
        if (rows := self._snapshot.load_metadata(key)) is not None:
            return {name: StoredTensor(dtype, tuple(shape), size, file) for name, dtype, shape, size in rows}
        with request_errors(self.name, self._snapshot.commit, file):
            start, size = with_retries(lambda: self._download_header(file))
        with tempfile.TemporaryDirectory() as folder, self._diagnosing(file, start):
            Path(folder, "header").write_bytes(start)
            header = _parse_header(Path(folder, "header"), file)
            if size not in (None, expected := len(start) + sum(tensor.size for tensor in header.values())):
                raise SafetensorError(f"it has {size:,} bytes, not {expected:,}")
        self._snapshot.save_metadata(key, [(name, t.dtype, t.shape, t.size) for name, t in header.items()])
        return header

    def _download_header(self, file: str) -> tuple[bytes, int | None]:
        """And the file's size. `parse_safetensors_file_metadata` downloads it all if a mirror ignores the range."""
        url = hub.hf_hub_url(self.name, file, revision=self._snapshot.commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{8 + _MAX_HEADER_BYTES}", "Accept-Encoding": "identity"}
        start, end = bytearray(), 0
        with hub.get_session().stream("GET", url, headers=headers, timeout=TIMEOUT) as response:
            hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                start += chunk
                if len(start) >= (end := 8 + min(int.from_bytes(start[:8], "little"), _MAX_HEADER_BYTES)):
                    break
        size = response.headers.get("Content-Range", response.headers.get("Content-Length", "")).rpartition("/")[2]
        is_known = size.isdecimal() and "Content-Encoding" not in response.headers
        return bytes(start[:end]), int(size) if is_known else None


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
