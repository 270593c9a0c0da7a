"""Reading from the hub or its cache, without downloading any weights."""

import io
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from lightning_lora._hub.snapshot import TIMEOUT, Snapshot, UnavailableError, request_errors, with_retries
from lightning_lora._inspect.reader import MAX_HEADER_BYTES, FolderReader, StoredTensor, read_header
from lightning_lora.errors import MissingFileError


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
            header = with_retries(lambda: self._stream_header(file))
        self._snapshot.save_metadata(key, [(name, t.dtype, t.shape, t.size) for name, t in header.items()])
        return header

    def _stream_header(self, file: str) -> dict[str, StoredTensor]:
        """`parse_safetensors_file_metadata` would download the whole file where a mirror ignores the range."""
        url = hub.hf_hub_url(self.name, file, revision=self._snapshot.commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{8 + MAX_HEADER_BYTES}", "Accept-Encoding": "identity"}
        with hub.get_session().stream("GET", url, headers=headers, timeout=TIMEOUT) as response:
            hf_raise_for_status(response)
            size_header = "Content-Range" if response.status_code == 206 else "Content-Length"
            total = response.headers.get(size_header, "").rpartition("/")[2]
            size = int(total) if total.isdecimal() and "Content-Encoding" not in response.headers else None
            start = bytearray()
            for chunk in response.iter_bytes():
                start += chunk
                length = int.from_bytes(start[:8], "little")
                if len(start) >= (8 + length if length <= MAX_HEADER_BYTES else 100):  # 100 tell another format
                    break
        return read_header(io.BytesIO(start).read, size, file, self.label(file))
