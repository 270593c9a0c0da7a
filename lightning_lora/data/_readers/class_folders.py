"""Images in a folder for each class, read as rows."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from lightning_lora._chat.photos import SUFFIXES
from lightning_lora.data._readers.rows import RawRow
from lightning_lora.data._readers.splits import SPLIT_OF_WORD
from lightning_lora.errors import UserError


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def class_roots(folder: Path, images: Sequence[Path]) -> list[Path]:
    """The folders that hold the classes: `folder` itself, or one in it for each split."""
    tops = {image.relative_to(folder).parts[0] for image in images}
    has_splits = {top.lower() for top in tops} <= SPLIT_OF_WORD.keys()
    roots = [folder / top for top in sorted(tops)] if has_splits else [folder]
    if stray := next((image for image in images if image.parent.parent not in roots), None):
        raise UserError(
            f"Nothing says what {stray} shows. Put each image directly into a folder that is named for its class, "
            "or add a metadata.csv with the columns file_name and label."
        )
    return roots


class ClassFolders:
    """Read like a DataFile."""

    kind = "image folders"
    encoding = ""

    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self.folder = folder
        self.progress = 0.0
        files = (path.relative_to(folder) for path in sorted(folder.glob("*/*")) if is_image(path))
        self._files = [file for file in files if not any(part.startswith((".", "__")) for part in file.parts)]

    def place(self, number: int) -> str:
        return str(self.folder / self._files[number])

    def digest(self) -> str:
        return hashlib.sha256(ascii([file.as_posix() for file in self._files]).encode()).hexdigest()

    def rows(self) -> Iterator[RawRow]:
        for number, file in enumerate(self._files):
            self.progress = number / len(self._files)
            yield RawRow(number, {"image": file.as_posix(), "label": file.parent.name})
