"""An adapter or a model as a user names it, and the base that goes with it."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import EntryNotFoundError

from lightning_lora._hub import Source
from lightning_lora.artifacts._peft_config import CONFIG_FILE, WEIGHTS_FILE, read_json
from lightning_lora.artifacts._probe import PROBE_FILE
from lightning_lora.artifacts._record import RECORD_FILE, Record
from lightning_lora.errors import MissingFileError, UserError

GENERATION_FILE = "generation_config.json"


class Saved:
    """A folder, a run's folder or a hub id. `base` stands in for the base that it names."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        base: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        name = os.path.expanduser(name)
        if Path(name, "config.yaml").is_file() and Path(name, "adapter", CONFIG_FILE).is_file():
            name = os.path.join(name, "adapter")
        self.source = Source(name, revision, trust_remote_code)
        self.given_base = None if base is None else os.path.expanduser(base)
        self.folder = self._find_folder()
        self.is_adapter = (self.folder / CONFIG_FILE).is_file()
        self.record = Record.read(self.folder)

    @cached_property
    def base(self) -> Source:
        trust = self.source.trust_remote_code
        if self.is_adapter:
            config = read_json(self.folder / CONFIG_FILE)
            name, revision = config.get("base_model_name_or_path"), config.get("revision")
        else:
            name, revision = self.record.merge.get("base"), self.record.merge.get("revision")
        if self.given_base not in (None, name):
            return Source(str(self.given_base), None, trust)
        if not name or not isinstance(name, str):
            raise UserError(f"{self.source.name} does not name its base. Give it with --base.")
        if (os.path.isabs(name) or name.startswith(".")) and not os.path.isdir(name):
            raise MissingFileError(f"The base of {self.source.name} was in {name}, which is gone. Give it with --base.")
        return Source(name, revision, trust)

    @cached_property
    def tokenizer(self) -> Any | None:
        """Its own, which has the template that was trained with, or else its base's."""
        own = self.source.tokenizer()
        return self.base.tokenizer() if own is None and self.is_adapter else own

    def _find_folder(self) -> Path:
        name = self.source.name
        if os.path.isfile(name):
            raise UserError(f"{name} is a file. Give the folder of an adapter or a model.")
        if not self.source.is_folder and (name.startswith((".", "/")) or name.count("/") > 1 or not name):
            raise MissingFileError(f"There is no folder {name!r}.")
        config = fetch(self.source, CONFIG_FILE) or fetch(self.source, "config.json")
        if config is None:
            if not self.source.is_folder:
                self.source.config()  # its error tells why the hub gave nothing
            raise UserError(f"{name} is neither an adapter nor a model: it has no {CONFIG_FILE} and no config.json.")
        for file in (RECORD_FILE, PROBE_FILE, GENERATION_FILE, *[WEIGHTS_FILE] * (config.name == CONFIG_FILE)):
            fetch(self.source, file)
        return config.parent


def fetch(source: Source, file: str) -> Path | None:
    """Where the file is on this disk, downloaded if need be. None if the model has no such file."""
    if source.is_folder:
        return Path(source.name, file) if Path(source.name, file).is_file() else None
    with source.explained("config" if file.endswith("config.json") else file):
        try:
            return Path(str(transformers.utils.cached_file(source.name, file, revision=source.revision)))
        except OSError as error:
            if isinstance(error.__cause__, EntryNotFoundError):
                return None
            raise
