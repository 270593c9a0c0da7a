"""A saved adapter or model that a user has named, and its base."""

import os
import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from lightning_lora._export.from_checkpoint import adapter_folder, add_probe, is_checkpoint
from lightning_lora._export.peft_config import (
    CONFIG_FILE,
    PICKLE_FILE,
    WEIGHTS_FILE,
    missing_weights_error,
    refuse_other_tasks,
)
from lightning_lora._export.probe import PROBE_FILE
from lightning_lora._export.record import RECORD_FILE, ExportRecord
from lightning_lora._hub.source import ModelSource
from lightning_lora._system.files import is_url, local_copy, read_json
from lightning_lora.errors import MissingFileError, UserError

GENERATION_FILE = "generation_config.json"
ADAPTER_FOLDER = "adapter"  # in a run's folder, and beside a GGUF file
Name = str | os.PathLike[str]


class SavedModel:
    """A folder, a run's folder, a checkpoint or a hub id. `base` overrides the base that it names.

    `with_probe` loads a checkpoint's base once, to give its adapter all that an export has.
    """

    def __init__(
        self,
        name: Name,
        base: Name | None,
        revision: str | None,
        trust: bool,
        pickle: bool = False,
        *,
        with_probe: bool = False,
    ) -> None:
        given = os.path.expanduser(name)
        name = adapter_folder(given)
        self.is_checkpoint = is_checkpoint(given)
        self.name = given if self.is_checkpoint else name
        name = str(local_copy(name)) if is_url(name) else name
        self.source = ModelSource(name, revision, trust, pickle)
        self.given_base = None if base is None else os.path.expanduser(base)
        self.folder = self._find_folder()
        self.is_adapter = (self.folder / CONFIG_FILE).is_file()
        if self.is_adapter:
            refuse_other_tasks(read_json(self.folder / CONFIG_FILE).get("task_type"), self.name)
        if with_probe and self.is_checkpoint:
            add_probe(self.folder, given, self.base, self.tokenizer)
            del self.tokenizer  # it is in the folder now
        self.record = ExportRecord.read(self.folder)

    @cached_property
    def base(self) -> ModelSource:
        if self.is_adapter:
            config = read_json(self.folder / CONFIG_FILE)
            name, revision = config.get("base_model_name_or_path"), config.get("revision")
        else:
            name, revision = self.record.merge.get("base"), self.record.merge.get("revision")
        if self.given_base not in (None, name):
            return replace(self.source, name=str(self.given_base), revision=None)
        if not name or not isinstance(name, str):
            raise UserError(f"{self.name} does not name its base. Give it with --base.")
        if (os.path.isabs(name) or name.startswith(".")) and not os.path.isdir(name):
            raise MissingFileError(f"The base of {self.name} was in {name}, which is gone. Give it with --base.")
        return replace(self.source, name=name, revision=revision)

    @property
    def whole_model(self) -> ModelSource:
        """Where the config and the full weights are: an adapter's base, or else the model itself."""
        return self.base if self.is_adapter else self.source

    @property
    def has_probe(self) -> bool:
        """Also if its record names one whose file is gone, which reading it then reports."""
        return bool(self.record.probe) or (self.folder / PROBE_FILE).exists()

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Its own, which has the template that was trained with, or else its base's."""
        own = self.source.tokenizer()
        return self.base.tokenizer() if own is None and self.is_adapter else own

    def copy_to(self, folder: Path) -> None:
        """Without the adapters of earlier steps."""
        shutil.copytree(self.folder, folder, ignore=shutil.ignore_patterns("step-*", ".*"), dirs_exist_ok=True)

    def _find_folder(self) -> Path:
        name = self.source.name
        config = self.source.fetch(CONFIG_FILE) or self.source.fetch("config.json")
        if config is None:
            self.source.refuse_gguf()
            raise UserError(f"{name} is neither an adapter nor a model: it has no {CONFIG_FILE} and no config.json.")
        for file in (RECORD_FILE, PROBE_FILE, GENERATION_FILE):
            self.source.fetch(file)
        if config.name == CONFIG_FILE and not self.source.is_folder:
            if self.source.fetch(WEIGHTS_FILE) is None:
                raise missing_weights_error(name, has_pickle=self.source.has(PICKLE_FILE))
            self.source.tokenizer_folder()  # fetches its files
        return config.parent
