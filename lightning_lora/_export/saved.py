"""A saved adapter or model that a user has named, its base, and its `lightning_lora.json`."""

import os
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from lightning_lora._export.peft_config import CONFIG_FILE, PICKLE_FILE, WEIGHTS_FILE, missing_weights_error
from lightning_lora._export.probe import PROBE_FILE
from lightning_lora._hub.source import ModelSource
from lightning_lora._system.devices import DTYPES
from lightning_lora._system.files import exists, is_url, local_copy, read_json, to_path, write_json
from lightning_lora._system.types import Json
from lightning_lora.errors import MissingFileError, UserError

RECORD_FILE = "lightning_lora.json"
GENERATION_FILE = "generation_config.json"
_VERSION = 1
Name = str | os.PathLike[str]


@dataclass
class ExportRecord:
    """How an export was trained and merged. The defaults stand for a folder that another tool wrote."""

    format_version: int = _VERSION
    step: int | None = None
    quantize: str | None = None
    dtype: str | None = None  # the base's, in training
    data: Json = field(default_factory=dict)  # a data module's description
    probe: bool = False
    double_quant: bool = True
    nf4_layers: list[str] = field(default_factory=list)
    vocab_size: int | None = None  # the rows of the base's embeddings, in training
    merge: Json = field(default_factory=dict)  # base, revision, weights, dtype and the shards' digests

    @classmethod
    def read(cls, folder: Path) -> "ExportRecord":
        file = folder / RECORD_FILE
        content = read_json(file) if file.exists() else {}
        if isinstance(version := content.get("format_version"), int) and version > _VERSION:
            raise UserError(f"{file} has format version {version}, which is too new. Upgrade lightning-lora.")
        try:
            record = cls(**{name: value for name, value in content.items() if name in cls.__dataclass_fields__})
            record._check()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{file} is not as lightning-lora wrote it ({error!r}).") from error
        return record

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD_FILE, asdict(self))

    def _check(self) -> None:
        date.fromisoformat(self.data.get("template_date") or "2000-01-01")
        valid = {
            "quantize": self.quantize in (None, "nf4"),
            "dtype": self.dtype in (None, *DTYPES),
            "vocab_size": isinstance(self.vocab_size, int | None),
            "nf4_layers": all(isinstance(path, str) for path in self.nf4_layers),
            "stop_token_ids": all(isinstance(token, int) for token in self.data.get("stop_token_ids", [])),
            "chat_template_kwargs": isinstance(self.data.get("chat_template_kwargs", {}), dict),
            "merge": not self.merge or (self.merge["dtype"] in DTYPES and isinstance(self.merge["weights"], str)),
        }
        if invalid := [name for name in valid if not valid[name]]:
            raise ValueError(invalid[0])


class SavedModel:
    """A folder, a run's folder or a hub id. `base` overrides the base that it names. The rest is as for ModelSource."""

    def __init__(self, name: Name, base: Name | None, revision: str | None, trust: bool, pickle: bool = False) -> None:
        name = os.path.expanduser(name)
        if exists(to_path(name) / "config.yaml") and exists(to_path(name) / "adapter" / CONFIG_FILE):  # a run
            name = f"{name.rstrip('/')}/adapter" if is_url(name) else os.path.join(name, "adapter")
        self.name = name
        name = str(local_copy(name)) if is_url(name) else name
        self.source = ModelSource(name, revision, trust, pickle)
        self.given_base = None if base is None else os.path.expanduser(base)
        self.folder = self._find_folder()
        self.is_adapter = (self.folder / CONFIG_FILE).is_file()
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
            raise UserError(f"{self.source.name} does not name its base. Give it with --base.")
        if (os.path.isabs(name) or name.startswith(".")) and not os.path.isdir(name):
            raise MissingFileError(f"The base of {self.source.name} was in {name}, which is gone. Give it with --base.")
        return replace(self.source, name=name, revision=revision)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Its own, which has the template that was trained with, or else its base's."""
        own = self.source.tokenizer()
        return self.base.tokenizer() if own is None and self.is_adapter else own

    def _find_folder(self) -> Path:
        name = self.source.name
        config = self.source.fetch(CONFIG_FILE) or self.source.fetch("config.json")
        if config is None:
            raise UserError(f"{name} is neither an adapter nor a model: it has no {CONFIG_FILE} and no config.json.")
        for file in (RECORD_FILE, PROBE_FILE, GENERATION_FILE):
            self.source.fetch(file)
        if config.name == CONFIG_FILE and not self.source.is_folder:
            if self.source.fetch(WEIGHTS_FILE) is None:
                raise missing_weights_error(name, has_pickle=self.source.has(PICKLE_FILE))
            self.source.tokenizer_folder()  # fetches its files
        return config.parent
