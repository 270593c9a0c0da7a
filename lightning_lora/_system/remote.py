"""Files and folders at an fsspec URL, such as s3://bucket/run, written whole or not at all."""

import atexit
import json
import shutil
import stat
import tempfile
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from upath import UPath

from lightning_lora.errors import MissingFileError, UserError

# They have no folders, and an object appears only once all of it has arrived.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oci", "oss"}
_MANIFEST = ".manifest.json"


class RemoteError(OSError):
    """An upload or a download failed. What the store held before is intact."""


def exists(target: UPath) -> bool:
    """fsspec's own `exists` and `isfile` may report a file as absent during an outage."""
    with _as_os_error(target):
        try:
            target.fs.info(target.path)
        except FileNotFoundError:
            return False
    return True


def check_writable(folder: UPath) -> None:
    probe = folder / f".probe-{uuid.uuid4().hex}"
    try:
        with _as_os_error(folder):
            _make_parent(probe)
            probe.fs.pipe_file(probe.path, b"")
            probe.unlink()
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.__cause__ or error}") from error


def upload_file(file: Path, target: UPath) -> None:
    with _as_os_error(target):
        _make_parent(target)
        with _replacing(target) as path:
            target.fs.put_file(str(file), path)


def upload_folder(files: Sequence[Path], root: Path, target: UPath, stale: Collection[str]) -> None:
    """No store replaces several files at once. So all of them are uploaded beside `target` first, with a manifest
    last, and only then copied over it. If that is interrupted, the manifest lets any later use finish it."""
    with _as_os_error(target):
        finish_upload(target)
        names = [file.relative_to(root).as_posix() for file in files]
        try:
            for file, name in zip(files, names, strict=True):
                upload_file(file, _staging(target) / name)
        except BaseException:
            with suppress(Exception):  # if the store itself has failed, the next upload cleans up
                _remove(_staging(target))
            raise
        with _replacing(_staging(target) / _MANIFEST) as path:
            target.fs.pipe_file(path, json.dumps({"files": names, "stale": sorted(stale)}).encode())
        finish_upload(target)


def finish_upload(target: UPath) -> None:
    """Put a complete upload in its place, and remove an incomplete one."""
    staging, manifest = _staging(target), _manifest(target)
    if manifest is not None:
        for name in manifest["stale"]:
            (target / name).unlink(missing_ok=True)
        for name in manifest["files"]:
            _make_parent(target / name)
            with _replacing(target / name) as path:
                target.fs.cp_file((staging / name).path, path)
        (staging / _MANIFEST).unlink()
    _remove(staging)


def download(source: UPath) -> Path:
    """A copy of a file, or of a folder without its subfolders, that lasts as long as this process."""
    scratch = Path(tempfile.mkdtemp(prefix="lightning-lora-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    copy = scratch / (source.name or "root")
    with _as_os_error(source):
        is_present = exists(source)
        if is_present and stat.S_ISREG(source.stat().st_mode):
            source.fs.get_file(source.path, str(copy))
            return copy
        files = {f.name: f for f in source.iterdir() if stat.S_ISREG(f.stat().st_mode)} if is_present else {}
        if (manifest := _manifest(source)) is not None:
            files = {name: file for name, file in files.items() if name not in manifest["stale"]}
            files |= {name: _staging(source) / name for name in manifest["files"] if name == Path(name).name}
        if not files:
            raise MissingFileError(f"There is nothing at {source}.")
        copy.mkdir()
        for name, file in files.items():
            source.fs.get_file(file.path, str(copy / name))
    return copy


def _staging(target: UPath) -> UPath:
    return target.parent / f".{target.name}.next" if target.name else target / ".next"


def _manifest(target: UPath) -> dict[str, list[str]] | None:
    target.fs.invalidate_cache()
    file = _staging(target) / _MANIFEST
    return json.loads(file.read_bytes()) if exists(file) else None


def _remove(folder: UPath) -> None:
    if exists(folder):
        folder.fs.rm(folder.path, recursive=True)


def _make_parent(target: UPath) -> None:
    if target.protocol not in _OBJECT_STORES:  # there, this would create a mistyped bucket
        target.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def _replacing(target: UPath) -> Iterator[str]:
    """Yield the path to write to."""
    if target.protocol in _OBJECT_STORES:
        yield target.path
        return
    partial = target.with_name(f".{target.name}.partial")
    yield partial.path
    target.fs.mv(partial.path, target.path)


@contextmanager
def _as_os_error(target: UPath) -> Iterator[None]:
    """Each backend has errors of its own, as for a lost connection or missing credentials."""
    try:
        yield
    except (UserError, MemoryError, RemoteError):
        raise
    except Exception as error:
        raise RemoteError(f"{target}: {error}") from error
