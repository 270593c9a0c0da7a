"""Checkpoint files that are written whole or not at all, and checked when they are read."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_lora._system.files import PathOrUrl, atomic_file, local_copy
from lightning_lora._system.remote import RemoteError
from lightning_lora._system.types import Checkpoint
from lightning_lora.errors import MissingFileError, UserError

KEY = "lightning_lora"  # of our entry
FORMAT_VERSION = 2  # of checkpoints and of records


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own moves the file from the temp folder: across file systems, a copy that can be cut short."""

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: object = None) -> None:
        if storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        try:
            with atomic_file(path) as scratch, scratch.open("wb") as file:
                torch.save(checkpoint, file)
        except RemoteError:
            raise
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__  # torch hides a full disk
            if not isinstance(cause, OSError):
                raise
            raise OSError(cause.errno, f"{cause.strerror}. Any earlier checkpoint is intact", str(path)) from error

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> Checkpoint:
        return super().load_checkpoint(path if str(path).startswith("http") else checked_file(path), *args, **kwargs)


def checked_file(path: PathOrUrl) -> Path:
    """The checkpoint on this disk. It is a zip file with a checksum for each tensor, which `torch.load` ignores."""
    if not (file := local_copy(path)).is_file():
        raise MissingFileError(f"There is no checkpoint {path}.")
    try:
        with zipfile.ZipFile(file) as archive:
            has_checksums = any(entry.CRC for entry in archive.infolist())  # torch can be told to leave them out
            damaged = has_checksums and archive.testzip() is not None
    except Exception:  # a damaged directory fails in many ways
        damaged = True
    if damaged:
        raise UserError(
            f"{path} is damaged or is no checkpoint, so it is not opened. "
            "Restore it from a copy, or delete it to train from the beginning."
        )
    return file


def use_atomic_checkpoints(trainer: Trainer) -> None:
    """Unless the caller chose a plugin of their own."""
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()
