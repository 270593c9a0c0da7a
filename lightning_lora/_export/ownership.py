"""Whose adapter a folder holds. A fit replaces only its own, and nothing that it replaces is lost."""

import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from lightning_lora._export.peft_config import CONFIG_FILE, PICKLE_FILE, WEIGHTS_FILE
from lightning_lora._stored.adapter_record import RECORD_FILE, AdapterRecord, DataSummary
from lightning_lora._stored.lookup import read_record
from lightning_lora._system.files import AnyPath, atomic_folder, exists, local_copy, read_json
from lightning_lora._system.logging import notice
from lightning_lora.errors import UserError

_WAY_OUT = "Choose another folder, or delete that one."
_MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_FILES_OF_AN_ADAPTER = ("*.json", "*.jinja", "*.model", "*.txt", "README.md", WEIGHTS_FILE, PICKLE_FILE)

_writers_of_this_process: set[str | None] = set()


@dataclass(frozen=True)
class Writer:
    id: str | None  # None for a resumed fit that had none
    base: str | None
    data: DataSummary | None

    def check(self, folder: AnyPath) -> None:
        """Raises UserError unless the folder is free, or holds this fit's adapter or one of the same job.

        It also takes any adapter that this process has written: a notebook's cell may be changed and run again.
        """
        if self.id is not None:
            _writers_of_this_process.add(self.id)
        if exists(folder / "config.json") and any(exists(folder / name) for name in _MODEL_FILES):
            raise UserError(
                f"{folder} holds a whole model, which an adapter in it would change. Choose another folder."
            )
        if _is_run(folder):
            raise UserError(f"{folder} is the folder of another run. Choose another folder.")
        if not has_adapter(folder) or self._owns(folder):
            return
        if _is_run(folder.absolute().parent):
            raise UserError(f"{folder} holds the adapter of the run in {folder.absolute().parent}. {_WAY_OUT}")
        record = _record_in(folder)
        if record is not None and record.writer in _writers_of_this_process:
            return
        if difference := self._difference(folder):
            raise UserError(f"{folder} already holds an adapter, which {difference}. {_WAY_OUT}")

    def make_room(self, folder: AnyPath) -> None:
        """Copies an adapter that is not this fit's to a folder beside it."""
        if not has_adapter(folder) or self._owns(folder):
            return
        folder = folder.resolve()
        names = (folder.with_name(f"{folder.name}.previous-{number}") for number in count(1))
        aside = next(name for name in names if not exists(name))
        with atomic_folder(aside) as scratch:
            _copy_adapters(local_copy(folder), scratch)
        notice(f"{folder} held the adapter of an earlier fit. That one is now in {aside}.")

    def _owns(self, folder: AnyPath) -> bool:
        record = _record_in(folder)
        if record is None or record.writer != self.id:
            return False
        return self.id is not None or self._difference(folder) is None

    def _difference(self, folder: AnyPath) -> str | None:
        if (record := _record_in(folder)) is None:
            return "lightning-lora did not write"
        if (read_json(folder / CONFIG_FILE).get("base_model_name_or_path") or None) != self.base:
            return "was trained on another base"
        if record.data is not None and record.data.digest not in (None, self.data and self.data.digest):
            return "was trained on other data"
        return None


def has_adapter(folder: AnyPath) -> bool:
    return any(exists(folder / name) for name in (WEIGHTS_FILE, PICKLE_FILE))


def _is_run(folder: AnyPath) -> bool:
    return exists(folder / "config.yaml") and exists(folder / "metrics.csv") and exists(folder / "summary.json")


def _record_in(folder: AnyPath) -> AdapterRecord | None:
    try:
        return read_record(folder) if exists(folder / RECORD_FILE) and exists(folder / CONFIG_FILE) else None
    except UserError:
        return None


def _copy_adapters(folder: Path, target: Path) -> None:
    """With those of earlier steps. The folder may be shared with checkpoints or data, which stay behind."""
    for file in {file for pattern in _FILES_OF_AN_ADAPTER for file in folder.glob(pattern) if file.is_file()}:
        shutil.copyfile(file, target / file.name)
    for inner in (*folder.glob("step-*/"), *folder.glob("additional_chat_templates/")):
        shutil.copytree(inner, target / inner.name)
