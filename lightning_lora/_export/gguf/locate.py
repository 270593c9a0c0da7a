"""Finding the GGUF file that a user has named, and the run that it was made from."""

import os
from pathlib import Path
from typing import NamedTuple

from lightning_lora._export.peft_config import CONFIG_FILE
from lightning_lora._export.saved import ADAPTER_FOLDER, Name
from lightning_lora._system.files import exists, local_copy, to_path
from lightning_lora._system.spelling import setting
from lightning_lora.errors import MissingFileError, UserError

_OTHER_EXPORTS = (CONFIG_FILE, "config.json", "config.yaml")


class Located(NamedTuple):
    name: str  # of the file, where the user has it
    path: Path  # on this disk
    run: str
    base_file: Path | None  # for an adapter's file


def is_gguf(name: Name | None) -> bool:
    """A file, or a folder that holds one and is no other kind of export."""
    if name is None:
        return False
    path = Path(os.path.expanduser(name))
    if path.is_file() and not path.suffix:  # as Ollama stores them
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    if not path.is_dir():
        return path.suffix.lower() == ".gguf"
    return bool(_files_in(path)) and not any((path / other).exists() for other in _OTHER_EXPORTS)


def locate(name: Name, run: Name | None, base: Name | None) -> Located:
    """`base` counts only if it is a GGUF file too."""
    name, path = _one_file(name)
    beside = to_path(name).parent / ADAPTER_FOLDER
    if run is None and not exists(beside / CONFIG_FILE):
        raise UserError(
            f"{name} has no `{ADAPTER_FOLDER}` folder beside it. Give the run that it is from with {setting('run')}."
        )
    base_file = _one_file(base)[1] if base is not None and is_gguf(base) else None
    return Located(name, path, str(beside) if run is None else os.fspath(run), base_file)


def _one_file(given: Name) -> tuple[str, Path]:
    name = os.path.expanduser(given)
    if not exists(to_path(name)):
        raise MissingFileError(f"There is no file {name!r}.")
    if not os.path.isdir(name):
        return name, local_copy(name)
    first, *others = _files_in(Path(name))
    if others:
        raise UserError(f"{name} holds several GGUF files. Name one, such as {first}.")
    return str(first), first


def _files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.suffix.lower() == ".gguf" and file.name[0] != ".")
