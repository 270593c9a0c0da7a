"""Reading our entry of a checkpoint, in today's format."""

from pathlib import Path

import torch

from lightning_lora._stored.migrate import migrate
from lightning_lora._system.checkpoint_io import KEY, checked_file
from lightning_lora._system.files import PathOrUrl
from lightning_lora._system.types import Checkpoint, Json
from lightning_lora.errors import UserError

PROMPTING_KEY = "prompting"  # in our entry: the data's records, and the tokenizer's files unless it is the base's


def open_checkpoint(path: PathOrUrl, device: str = "meta") -> tuple[Path, Checkpoint]:
    """The file on this disk, and its content. Fails before the base loads."""
    file = checked_file(path)
    try:
        checkpoint = torch.load(file, map_location=device, weights_only=True, mmap=device == "cpu")
    except Exception as error:
        raise UserError(f"{path} is damaged or holds more than tensors and plain values. It is not opened.") from error
    entry = read_entry(checkpoint if isinstance(checkpoint, dict) else {})
    return file, checkpoint | {KEY: entry}


def read_entry(checkpoint: Checkpoint) -> Json:
    if not isinstance(entry := checkpoint.get(KEY), dict):
        raise UserError("This checkpoint was not written by a LoRAModule.")
    return migrate("checkpoint", entry, "This checkpoint")
