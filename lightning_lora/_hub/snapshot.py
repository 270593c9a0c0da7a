"""One commit of a repository on the Hugging Face hub: which files it has, and their copies in the local cache.

A file is absent only if the hub's list of the commit's files lacks it, never because a download failed. The list
is saved beside the cache, so that the answer is the same offline.
"""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub as hub
import tenacity
from huggingface_hub import errors as hub_errors
from huggingface_hub import utils as hub_utils

from lightning_lora._system.activity import activity
from lightning_lora._system.files import write_text
from lightning_lora._system.warn import warn
from lightning_lora.errors import MissingFileError, UserError

_TIMEOUT = 20  # seconds
_RETRIES = 4  # after 1, 2, 4 and 8 seconds, unless the hub names a time
_MAX_HEADER_BYTES = 25_000_000  # of a safetensors file; the hub's own limit
_COMMIT = re.compile(r"[0-9a-f]{40}")
_USUAL_FILES = ("adapter_config.json", "config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors")


class UnavailableError(UserError):
    """A file may exist, but cannot be fetched now."""


@dataclass(frozen=True)
class Snapshot:
    name: str
    commit: str
    files: frozenset[str]
    # Set where the hub's list is unknown, as when another tool filled the cache. `files` are then this folder's.
    unlisted_folder: Path | None = None

    @classmethod
    def of(cls, name: str, revision: str | None) -> "Snapshot":
        """Where a branch or tag points now or, without the hub, where it pointed when it was last used."""
        if revision and _COMMIT.fullmatch(revision) and (known := cls._from_saved_list(name, revision)):
            return known
        cached = cls._from_cache(name, revision)
        try:
            return cls._from_hub(name, revision, is_cached=cached is not None)
        except (UnavailableError, MissingFileError):
            if cached is None:
                raise
            if not hub.constants.HF_HUB_OFFLINE:
                warn(f"Using the cached commit {cached.commit[:7]} of {name}, since the hub request failed.")
            return cached

    def has(self, file: str) -> bool:
        if file in self.files or self.unlisted_folder is None:
            return file in self.files
        if hub.try_to_load_from_cache(self.name, file, revision=self.commit) is not None:
            return False  # the client has cached a 404
        if self._is_known_present(file):
            raise UnavailableError(f"The hub cannot be reached, and the cached copy of {self.name} lacks {file}.")
        _warn_assumed_absent(self.unlisted_folder, self.name, file)
        return False

    def is_downloaded(self, file: str) -> bool:
        return isinstance(hub.try_to_load_from_cache(self.name, file, revision=self.commit), str)

    def download(self, file: str) -> Path:
        with _request_errors(self.name, self.commit, file):
            return _download(self.name, file, self.commit)

    def download_header(self, file: str) -> tuple[bytes, int | None]:
        """A safetensors file up to its first tensor, and the whole file's size if the hub gives it.

        The hub's `parse_safetensors_file_metadata` never retries, and downloads it all if a mirror ignores the range.
        """
        url = hub.hf_hub_url(self.name, file, revision=self.commit)
        end = 8 + _MAX_HEADER_BYTES
        headers = hub_utils.build_hf_headers() | {"Range": f"bytes=0-{end}", "Accept-Encoding": "identity"}
        request = hub_utils.http_stream_backoff("GET", url, headers=headers, timeout=_TIMEOUT, max_retries=_RETRIES)
        start = bytearray()
        with _request_errors(self.name, self.commit, file), request as response:
            hub_utils.hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                start += chunk
                end = 8 + min(int.from_bytes(start[:8], "little"), _MAX_HEADER_BYTES)
                if len(start) >= end:
                    break
        size = response.headers.get("Content-Range", response.headers.get("Content-Length", "")).rpartition("/")[2]
        is_known = size.isdecimal() and "Content-Encoding" not in response.headers
        return bytes(start[:end]), int(size) if is_known else None

    def save_metadata(self, key: str, rows: list[Any]) -> None:
        """For use offline. Nothing is saved in a read-only cache."""
        with suppress(OSError):
            write_text(self._metadata_file(key), json.dumps(rows))

    def load_metadata(self, key: str) -> list[Any] | None:
        try:
            return json.loads(self._metadata_file(key).read_bytes())
        except (OSError, ValueError):
            return None

    def _metadata_file(self, key: str) -> Path:
        assets = hub.constants.HF_ASSETS_CACHE
        return hub.cached_assets_path("lightning-lora", self.name, self.commit, assets_dir=assets) / f"{key}.json"

    def _is_known_present(self, file: str) -> bool:
        """`hf download` keeps a list of its own, also of the files that it left out."""
        try:
            hub.snapshot_download(self.name, revision=self.commit, allow_patterns=[file], local_files_only=True)
        except hub_errors.LocalEntryNotFoundError:
            return True
        return False

    @classmethod
    def _from_hub(cls, name: str, revision: str | None, *, is_cached: bool) -> "Snapshot":
        with _request_errors(name, revision):
            info = _model_info(name, revision, waits_for_connection=not is_cached)
            if not info.sha or info.siblings is None:
                raise ValueError("its answer names no commit or no files")
            snapshot = cls(name, info.sha, frozenset(file.rfilename for file in info.siblings))
            snapshot.save_metadata("files", sorted(snapshot.files))
            # Only a download by the branch's name makes the cache record where the branch points.
            if small := [file for file in _USUAL_FILES if file in snapshot.files and file.endswith(".json")]:
                _download(name, small[0], revision)
        return snapshot

    @classmethod
    def _from_saved_list(cls, name: str, commit: str) -> "Snapshot | None":
        files = cls(name, commit, frozenset()).load_metadata("files")
        return None if files is None else cls(name, commit, frozenset(files))

    @classmethod
    def _from_cache(cls, name: str, revision: str | None) -> "Snapshot | None":
        with _request_errors(name, revision):
            found = [hub.try_to_load_from_cache(name, file, revision=revision) for file in _USUAL_FILES]
        folder = next((Path(path).parent for path in found if isinstance(path, str)), None)
        if folder is None:
            return None
        if known := cls._from_saved_list(name, folder.name):
            return known
        files = frozenset(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        return cls(name, folder.name, files, folder)


@functools.cache
def _warn_assumed_absent(folder: Path, name: str, file: str) -> None:
    warn(f"Without the hub, the cache does not say whether {name} has {file}. Assuming that it does not.")


def _model_info(name: str, revision: str | None, *, waits_for_connection: bool) -> hub.ModelInfo:
    """The request of `HfApi.model_info`, which never retries."""
    hub_utils.validate_repo_id(name)
    url = f"{hub.constants.ENDPOINT}/api/models/{name}"
    if revision is not None:
        url += f"/revision/{quote(revision, safe='')}"
    options: dict[str, Any] = {"timeout": _TIMEOUT, "max_retries": _RETRIES}
    if not waits_for_connection:  # a laptop without a network should start from its cache at once
        options["retry_on_exceptions"] = ()
    response = hub_utils.http_backoff("GET", url, headers=hub_utils.build_hf_headers(), **options)
    hub_utils.hf_raise_for_status(response)
    return hub.ModelInfo(**response.json())


@tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: _status(error) in (500, 502, 503, 504)),
    wait=tenacity.wait_exponential(),
    stop=tenacity.stop_after_attempt(1 + _RETRIES),
    before_sleep=lambda _: warn("The hub failed to send a file. Trying again."),
    reraise=True,
)
def _download(name: str, file: str, revision: str | None) -> Path:
    """The hub's client waits out rate limits and lost connections, but not a server's error for a file's content."""
    with activity(f"Downloading {file}"):
        return Path(hub.hf_hub_download(name, file, revision=revision))


@contextmanager
def _request_errors(name: str, revision: str | None, file: str | None = None) -> Iterator[None]:
    """Turn the failure of a request for the repository, or for its `file`, into a short message."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except hub_errors.GatedRepoError as error:
        page = f"{hub.constants.ENDPOINT}/{name}"
        raise UnavailableError(f"{name} is gated. Ask for access at {page}, then run `hf auth login`.") from error
    except hub_errors.RevisionNotFoundError as error:
        raise UserError(f"{name} has no revision {revision!r}.") from error
    except Exception as error:  # the HTTP client's errors have no base class in common with the hub's
        unknown = isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError)
        # To someone without a token, the hub answers 401 for a repository that does not exist.
        if file is None and (unknown or (_status(error) == 401 and hub.get_token() is None)):
            advice = "If it is private, run `hf auth login`."
            raise MissingFileError(f"{name} is neither a folder nor a model on the hub. {advice}") from error
        subject = f"{file} of {name} is not in the cache" if file else f"{name} is not a folder and is not in the cache"
        raise UnavailableError(f"{subject}, and {_failure_reason(error)}") from error


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, hub_errors.HfHubHTTPError) else None


def _failure_reason(error: BaseException) -> str:
    if hub.constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set. Run this once online."
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    if _status(error) == 401 or isinstance(error, hub_errors.RepositoryNotFoundError):
        return "the hub refuses access. Run `hf auth login`, or correct HF_TOKEN."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"it cannot be written there: {error}"
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    return f"the hub request failed. Check the name and the connection, and try again. ({reason})"
