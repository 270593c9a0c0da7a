"""Writing files and folders whole or not at all."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from lightning_lora.errors import UserError

_AT_FDCWD = -100
_SWAP = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


@contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which replaces it if the block ends well."""
    target = Path(path).resolve()
    scratch = _scratch_beside(target)
    try:
        yield scratch
        _flush(scratch)
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with whole_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


@contextmanager
def whole_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch folder whose files replace those of `path` in one step. Other files in `path` are kept."""
    target = Path(path).resolve()
    scratch = _scratch_beside(target)
    scratch.mkdir()
    try:
        yield scratch
        written = sorted(scratch.iterdir())
        for file in written:
            _flush(file)
        if not target.exists():
            os.rename(scratch, target)
        elif not _swap_in(scratch, target):
            for file in written:
                _move_into(file, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def check_writable(folder: Path) -> None:
    """Fail now, not after hours of training."""
    nearest = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write to {folder}: {nearest} is {'read-only' if nearest.is_dir() else 'a file'}.")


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
        with whole_file(folder / file.name) as scratch:
            shutil.move(file, scratch)  # a copy, where `folder` is a mount point


def _swap_in(scratch: Path, target: Path) -> bool:
    """Exchange the two folders atomically. False where the system cannot, or where `target` is in other use."""
    others = [entry for entry in target.iterdir() if not (scratch / entry.name).exists()]
    if Path.cwd().is_relative_to(target) or any(entry.is_dir() for entry in others):
        return False
    try:
        shutil.copymode(target, scratch)
        for entry in others:
            os.link(entry, scratch / entry.name, follow_symlinks=False)
        if sys.platform == "linux":
            return not ctypes.CDLL(None).renameat2(_AT_FDCWD, bytes(scratch), _AT_FDCWD, bytes(target), _SWAP)
        if sys.platform == "darwin":
            return not ctypes.CDLL(None).renamex_np(bytes(scratch), bytes(target), _SWAP)
    except (OSError, AttributeError, NotImplementedError):
        pass
    return False
