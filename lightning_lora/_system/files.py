"""Files and folders on this disk or at an fsspec URL. They are written whole or not at all."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import fsspec
import psutil
from filelock import FileLock
from upath import UPath

from lightning_lora._system import remote
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

_SCRATCH = "lightning-lora-scratch"

AnyPath = Path | UPath
PathOrUrl = str | os.PathLike[str] | UPath


def to_path(path: PathOrUrl) -> AnyPath:
    """A Path, unless it is a URL."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else str(path)
    if is_url(text):
        try:
            found = UPath(text)
            found.fs  # noqa: B018  # imports the backend
        except (ImportError, ValueError) as error:
            raise UserError(f"There is no usable fsspec backend for {text}: {error}") from error
        return Path(found.path) if found.protocol in ("file", "local") else found
    if (scheme := re.match(r"(\w\w+):/", text)) and scheme[1] in fsspec.available_protocols():
        raise UserError(f"{text} looks like a URL that has lost a slash, as it does in a Path. Give it as a str.")
    return Path(os.path.expanduser(text))


def is_url(path: PathOrUrl) -> bool:
    return bool(re.match(r"[\w+.:-]{2,}://", str(path)))


def exists(path: AnyPath) -> bool:
    """Raises OSError where a store does not answer."""
    return path.exists() if isinstance(path, Path) else remote.exists(path)


def local_copy(path: PathOrUrl) -> Path:
    """The file or folder itself or, for a URL, a temporary copy."""
    found = to_path(path)
    return found if isinstance(found, Path) else remote.download(found)


@contextmanager
def atomic_file(path: PathOrUrl) -> Iterator[Path]:
    """Yield a scratch path, which replaces `path` if the block succeeds."""
    if not isinstance(target := to_path(path), Path):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "file")
            remote.upload_file(Path(folder, "file"), target)
        return
    target = target.resolve()
    scratch = _scratch_beside(target)
    try:
        yield scratch
        _flush(scratch)
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


def read_json(file: AnyPath) -> Json:
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold a JSON object.")
    return content


def sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def write_json(path: PathOrUrl, content: Json) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def write_text(path: PathOrUrl, text: str) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


@contextmanager
def atomic_folder(path: PathOrUrl, *, owned: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a scratch folder whose files replace those of `path` all together.

    Other files in `path` are kept, except those named in `owned`, which belong with the files that are replaced. Where
    `path` cannot be moved, the owned files are removed first and written last, in their order.
    """
    if not isinstance(target := to_path(path), Path):
        with tempfile.TemporaryDirectory() as folder:
            yield (scratch := Path(folder))
            files = _in_order([file for file in scratch.rglob("*") if file.is_file()], owned)
            remote.upload_folder(files, scratch, target, [name for name in owned if not (scratch / name).exists()])
        return
    target = target.resolve()
    recover_folder(target)
    scratch = _scratch_beside(target)
    scratch.mkdir()
    try:
        yield scratch
        written = _in_order(list(scratch.iterdir()), owned)
        for file in written:
            _flush(file)
        if not target.exists():
            os.rename(scratch, target)
        elif not _swap_in(scratch, target, owned):
            for name in reversed(owned):
                (target / name).unlink(missing_ok=True)
            for file in written:
                _move_into(file, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def new_folder(target: AnyPath, *, last: str) -> Iterator[Path]:
    """As `atomic_folder`, for a `target` that must be empty. Of two that write there at once, one fails."""
    with ExitStack() as held, atomic_folder(target, owned=[last]) as scratch:
        yield scratch
        if isinstance(target, Path):
            lock = target.resolve().with_name(f".{target.resolve().name}.lock")
            held.callback(lock.unlink, missing_ok=True)
            held.enter_context(FileLock(lock))
        refuse_unless_empty(target)


def refuse_unless_empty(folder: AnyPath) -> None:
    if exists(folder) and any(folder.iterdir()):
        raise UserError(
            f"{folder} is not empty. Give {setting('out')} a new folder, so that no other file mixes with the export."
        )


@contextmanager
def large_scratch_folder() -> Iterator[Path]:
    """A temporary folder. Those that killed processes have left are removed first."""
    for left in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}-*-*"):
        owner = left.name.split("-")[-2]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(left, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{_SCRATCH}-{os.getpid()}-") as folder:
        yield Path(folder)


def recover_folder(folder: AnyPath) -> None:
    """Complete or undo a replacement that was interrupted, so that `folder` holds one whole version."""
    if not isinstance(folder, Path):
        remote.finish_upload(folder)
        return
    folder = folder.resolve()
    previous = _previous(folder)
    if not previous.exists():
        return
    if not folder.exists():
        os.rename(previous, folder)
        return
    with suppress(OSError):
        discarded = _scratch_beside(folder)
        os.rename(previous, discarded)  # so that a half-deleted version is never brought back
        shutil.rmtree(discarded)


def check_writable(folder: AnyPath) -> None:
    """Fail now, not after hours of training."""
    if not isinstance(folder, Path):
        return remote.check_writable(folder)
    nearest = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write to {folder}: {nearest} is {'read-only' if nearest.is_dir() else 'a file'}.")


def _in_order(files: list[Path], last: Sequence[str]) -> list[Path]:
    return sorted(files, key=lambda file: (last.index(file.name) if file.name in last else -1, file))


def _previous(target: Path) -> Path:
    return target.with_name(f".{target.name}.previous")


def _scratch_beside(target: Path) -> Path:
    """A hidden name beside `target`, after clearing what killed writers left under such names."""
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name}.partial-"
    for stale in target.parent.iterdir():
        owner = stale.name.removeprefix(prefix)
        if owner != stale.name and owner.isdigit() and (int(owner) == os.getpid() or not psutil.pid_exists(int(owner))):
            if stale.is_dir():
                shutil.rmtree(stale, ignore_errors=True)
            else:
                stale.unlink(missing_ok=True)
    return target.with_name(f"{prefix}{os.getpid()}")


def _flush(path: Path) -> None:
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _move_into(file: Path, folder: Path) -> None:
    if file.is_dir():
        shutil.copytree(file, folder / file.name, dirs_exist_ok=True)
    else:
        with atomic_file(folder / file.name) as scratch:
            shutil.move(file, scratch)  # a copy, where `folder` is a mount point


def _swap_in(scratch: Path, target: Path, owned: Sequence[str]) -> bool:
    """Put `scratch`, with links to the other files of `target`, in its place.

    That takes two renames. After a kill between them, `recover_folder` brings `target` back.
    False where `target` cannot be moved, or is shared: it has a subfolder with none of the `owned` files.
    """
    others = [entry for entry in target.iterdir() if entry.name not in owned and not (scratch / entry.name).exists()]
    foreign = [entry for entry in others if entry.is_dir() and not any((entry / name).exists() for name in owned)]
    if foreign or Path.cwd().is_relative_to(target):
        return False
    try:
        shutil.copymode(target, scratch)
        for entry in others:
            if entry.is_dir() and not entry.is_symlink():
                shutil.copytree(entry, scratch / entry.name, symlinks=True, copy_function=os.link)
            else:
                os.link(entry, scratch / entry.name, follow_symlinks=False)
        os.rename(target, _previous(target))
    except (OSError, NotImplementedError):
        return False
    try:
        os.rename(scratch, target)
    finally:
        recover_folder(target)
    return True
