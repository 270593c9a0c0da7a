"""A model's files, in a folder or at one commit on the hub. It imports neither torch nor transformers."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lightning_lora._hub.snapshot import Snapshot
from lightning_lora.errors import UserError


@dataclass(frozen=True)
class ModelFiles:
    """For a hub id, the first use pins the commit of all later ones."""

    name: str
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.name)

    @cached_property
    def snapshot(self) -> Snapshot:
        """Only for a hub id."""
        return Snapshot.of(self.name, self.revision)

    def commit(self) -> str | None:
        """The hub commit that `revision` stands for; for a folder, `revision` as given."""
        return self.revision if self.is_folder else self.snapshot.commit

    def listing(self) -> list[str]:
        if not self.is_folder:
            return sorted(self.snapshot.files)
        try:
            return sorted(os.listdir(self.name))
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror}.") from error

    def has(self, file: str) -> bool:
        return Path(self.name, file).is_file() if self.is_folder else self.snapshot.has(file)

    def label(self, file: str) -> str:
        """How a message names the file."""
        return str(Path(self.name, file))

    def local_path(self, file: str) -> Path:
        """Where the file is on this disk, downloaded if need be."""
        return Path(self.name, file) if self.is_folder else self.snapshot.download(file)

    def fetch(self, file: str) -> Path | None:
        """As `local_path`. None only if the model has no such file."""
        return self.local_path(file) if self.has(file) else None
