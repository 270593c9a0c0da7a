"""A model's files on the hub, read from the local cache where it has them, and never downloaded whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from lightning_lora.errors import MissingFileError, UserError
from lightning_lora.sizing._folder import LARGEST_JSON, Folder, Opened, open_file

_TIMEOUT = 20  # seconds


class Repository(Folder):
    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name)
        self.revision = revision
        with self._explained():
            info = hub.model_info(name, revision=revision, timeout=_TIMEOUT)
        self.commit = info.sha or revision
        self._files = sorted(file.rfilename for file in info.siblings or [])

    def listing(self) -> list[str]:
        return self._files

    def label(self, file: str) -> str:
        return f"{self.name}/{file}"

    @contextmanager
    def open(self, file: str) -> Iterator[Opened]:
        if file not in self._files:
            raise MissingFileError(f"{self.label(file)} is missing.")
        cached = hub.try_to_load_from_cache(self.name, file, revision=self.commit)
        if isinstance(cached, str):
            with open_file(Path(cached)) as opened:
                yield opened
            return
        # Streamed, since `parse_safetensors_file_metadata` takes in the whole file where a mirror ignores the range.
        url = hub.hf_hub_url(self.name, file, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{LARGEST_JSON}", "Accept-Encoding": "identity"}
        with self._explained(), hub.get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT) as response:
            hf_raise_for_status(response)
            size = response.headers.get("Content-Range" if response.status_code == 206 else "Content-Length", "")
            size = "" if "Content-Encoding" in response.headers else size.rpartition("/")[2]
            yield _reader(response.iter_bytes()), int(size) if size.isdecimal() else None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (UserError, MemoryError):
            raise
        except hub_errors.GatedRepoError as error:
            raise UserError(f"{self.name} is gated. Ask for access on its page, then run `hf auth login`.") from error
        except hub_errors.RevisionNotFoundError as error:
            raise UserError(f"{self.name} has no revision {self.revision!r}.") from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
            raise MissingFileError(
                f"{self.name} is no file, folder or model on the hub. If it is private, run `hf auth login`."
            ) from error
        except Exception as error:  # the HTTP client's errors have no base class in common with the hub's
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise Unreachable(
                f"{self.name} is no file or folder, and the hub did not give a model of that name. "
                f"Check the name and the connection. ({reason})"
            ) from error


class Unreachable(UserError):
    """The hub gave no clear answer."""


def open_repository(name: str, revision: str | None) -> Folder:
    """Without the hub, the copy in the local cache."""
    try:
        return Repository(name, revision)
    except Unreachable:
        for file in ("config.json", "adapter_config.json", "model.safetensors"):
            if isinstance(cached := hub.try_to_load_from_cache(name, file, revision=revision), str):
                folder = Path(cached).parent
                if any(folder.glob("*.safetensors")):
                    return Folder(str(folder))
        raise


def _reader(chunks: Iterator[bytes]) -> Callable[[int], bytes]:
    held = bytearray()

    def read(count: int) -> bytes:
        while len(held) < count and (chunk := next(chunks, None)) is not None:
            held.extend(chunk)
        taken = bytes(held[:count])
        del held[:count]
        return taken

    return read
