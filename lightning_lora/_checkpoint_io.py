"""Checkpoint files that are whole or absent."""

from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_lora._files import whole_file


class WholeCheckpointIO(TorchCheckpointIO):
    """Lightning's own moves the file from the temp folder: across file systems, a copy that can be cut short."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        try:
            with whole_file(path) as scratch, scratch.open("wb") as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__  # torch hides a full disk
            if not isinstance(cause, OSError):
                raise
            raise OSError(cause.errno, f"{cause.strerror}. Any earlier checkpoint is still whole", str(path)) from error


def use_whole_files(trainer: Trainer) -> None:
    """Unless the caller chose a plugin of their own."""
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = WholeCheckpointIO()
