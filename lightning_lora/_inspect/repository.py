"""A model's files on the hub. Weights are read from the local cache where it has them, and never downloaded whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from lightning_lora._hub.snapshot import TIMEOUT, Snapshot, Unavailable, explained, patiently
from lightning_lora._inspect.folder import Folder, Opened, open_file
from lightning_lora._inspect.header import LARGEST_HEADER, StoredTensor, read_header
from lightning_lora.errors import MissingFileError


class Repository(Folder):
    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name)
        self._snapshot = Snapshot.of(name, revision)

    def listing(self) -> list[str]:
        files = self._snapshot.files
        if self._snapshot.unlisted_folder and not any(file.endswith((".safetensors", ".bin")) for file in files):
            raise Unavailable(f"The hub cannot be reached, and the weights of {self.name} are not in the cache.")
        return sorted(files)

    def label(self, file: str) -> str:
        return f"{self.name}/{file}"

    @contextmanager
    def open(self, file: str) -> Iterator[Opened]:
        self._require(file)
        with open_file(self._snapshot.download(file)) as opened:
            yield opened

    def header(self, file: str) -> dict[str, StoredTensor]:
        self._require(file)
        if isinstance(hub.try_to_load_from_cache(self.name, file, revision=self._snapshot.commit), str):
            return super().header(file)
        key = quote(file, safe="")
        if (rows := self._snapshot.recall(key)) is not None:
            return {name: StoredTensor(dtype, tuple(shape), size, file) for name, dtype, shape, size in rows}
        with explained(self.name, self._snapshot.commit, file):
            header = patiently(lambda: self._stream_header(file))
        self._snapshot.remember(key, [(name, t.dtype, t.shape, t.size) for name, t in header.items()])
        return header

    def _require(self, file: str) -> None:
        if not self._snapshot.has(file):
            raise MissingFileError(f"{self.label(file)} is missing.")

    def _stream_header(self, file: str) -> dict[str, StoredTensor]:
        """`parse_safetensors_file_metadata` would take in the whole file where a mirror ignores the range."""
        url = hub.hf_hub_url(self.name, file, revision=self._snapshot.commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{8 + LARGEST_HEADER}", "Accept-Encoding": "identity"}
        with hub.get_session().stream("GET", url, headers=headers, timeout=TIMEOUT) as response:
            hf_raise_for_status(response)
            size = response.headers.get("Content-Range" if response.status_code == 206 else "Content-Length", "")
            size = "" if "Content-Encoding" in response.headers else size.rpartition("/")[2]
            read = _reader(response.iter_bytes())
            return read_header(read, int(size) if size.isdecimal() else None, file, self.label(file))


def _reader(chunks: Iterator[bytes]) -> Callable[[int], bytes]:
    held = bytearray()

    def read(count: int) -> bytes:
        while len(held) < count and (chunk := next(chunks, None)) is not None:
            held.extend(chunk)
        taken = bytes(held[:count])
        del held[:count]
        return taken

    return read
