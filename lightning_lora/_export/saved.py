"""A saved adapter or model that a user has named, and its base."""

import os
import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from lightning_lora._chat.image_format import ImageFormat
from lightning_lora._chat.preamble import remove_preamble
from lightning_lora._export.from_checkpoint import adapter_folder, add_probe, is_checkpoint
from lightning_lora._export.model_card import CARD_FILE, without_path
from lightning_lora._export.peft_config import (
    CONFIG_FILE,
    PICKLE_FILE,
    WEIGHTS_FILE,
    missing_weights_error,
    refuse_other_tasks,
)
from lightning_lora._export.probe import PROBE_FILE
from lightning_lora._export.tokenizer_files import write_templates
from lightning_lora._hub.source import ModelSource
from lightning_lora._hub.tokenizer_rules import as_rebuilt
from lightning_lora._models.base import has_weights
from lightning_lora._models.vision import takes_images
from lightning_lora._stored.adapter_record import RECORD_FILE, WeightsDigest
from lightning_lora._stored.lookup import find_run, read_record, remember_run, weights_in_checkpoint
from lightning_lora._stored.run_record import DataRecords, RunRecord
from lightning_lora._system.files import AnyPath, exists, is_url, local_copy, read_json, to_path, write_json
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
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
        self._place = name
        self._has_said_so = False
        name = str(local_copy(name)) if is_url(name) else name
        self.source = ModelSource(name, revision, trust, pickle)
        self.given_base = None if base is None else os.path.expanduser(base)
        self.folder = self._find_folder()
        self.is_adapter = (self.folder / CONFIG_FILE).is_file()
        if self.is_adapter:
            refuse_other_tasks(read_json(self.folder / CONFIG_FILE).get("task_type"), self.name)
        self.record = read_record(self.folder)
        if self.needs_vision:
            self.source = self.source.seeing()
        if with_probe and self.is_checkpoint:
            if not self.has_own_base:  # the probe would pass another model off as the trained one
                raise UserError(
                    f"{given} was trained on other weights than those of {self.base.name}. "
                    f"Give its base with {setting('base')}."
                )
            add_probe(self.folder, self.base, self.tokenizer)
            del self.tokenizer  # it is in the folder now
            self.record = read_record(self.folder)

    @property
    def needs_vision(self) -> bool:
        return self.record.has_vision or bool(self.record.prompt and self.record.prompt.images)

    def image_format(self) -> ImageFormat:
        """For a model whose record has none."""
        config = self.whole_model.config()
        if not takes_images(config):
            raise UserError(f"The prompt has an image, and {self.name} takes only text.")
        own = ImageFormat.of(self.source, config.model_type)
        if own.files and (self.is_adapter or (self.record.merge is not None and self.record.prompt is None)):
            return replace(own, is_bounded=True)
        if self.is_adapter and self.record.prompt is None:
            raise UserError(
                f"{self.name} does not say how its images were processed. "
                "Save the processor of training into that folder, with save_pretrained."
            )
        return ImageFormat.of(self.whole_model, config.model_type)

    @cached_property
    def run(self) -> RunRecord | None:
        """None where it is not on this machine."""
        return find_run(self.folder, self._run_folder)

    @property
    def data_records(self) -> DataRecords:
        return DataRecords(self.record.prompt, self.record.data, self.run)

    @cached_property
    def named_base(self) -> tuple[str | None, str | None]:
        """The name and the revision of the base that it was trained on, or merged into."""
        if self.is_adapter:
            config = read_json(self.folder / CONFIG_FILE)
            name, revision = config.get("base_model_name_or_path"), config.get("revision")
        else:
            merge = self.record.merge
            name, revision = (None, None) if merge is None else (merge.base, merge.revision)
        if not name and self.run is not None:
            name = self.run.base
        return name if name and isinstance(name, str) else None, revision

    @cached_property
    def base(self) -> ModelSource:
        name, revision = self.named_base
        if self.given_base not in (None, name):
            return replace(self.source, name=str(self.given_base), revision=None)
        if name is None:
            raise UserError(f"{self.name} does not name its base. Give it with {setting('base')}.")
        if (os.path.isabs(name) or name.startswith(".")) and not os.path.isdir(name):
            raise MissingFileError(
                f"The base of {self.name} was in {name}, which is gone. Give it with {setting('base')}."
            )
        return replace(self.source, name=name, revision=revision)

    def check_base(self) -> None:
        """Refuses a base whose weights have changed. One that the user has given is taken, with a notice."""
        if self.has_own_base or self._has_said_so:
            return
        if self.given_base is None:
            raise UserError(
                f"{self.base.name} no longer holds the weights that {self.name} was trained on, so the result would be "
                f"another model. Give the base of training with {setting('base')}, "
                "or name these weights there to use them anyway."
            )
        self._has_said_so = True
        notice(f"{self.base.name} has other weights than the base that {self.name} was trained on.")

    @cached_property
    def has_own_base(self) -> bool:
        """Whether `base` has the weights of training, as far as can be told."""
        return self.was_trained_on(self.base)

    def was_trained_on(self, base: ModelSource) -> bool:
        name, revision = self.named_base
        if not base.is_folder and base.name == name and revision is not None and base.commit() == revision:
            return True
        expected = self.record.base_weights or self._weights_in_checkpoint(name)
        return expected is None or has_weights(base, expected)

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
        own = self.own_tokenizer()
        if own is not None or not self.is_adapter:
            return own
        of_base = self.base.tokenizer()
        return as_rebuilt(of_base) if self.record.rebuilt_tokenizer else of_base

    def own_tokenizer(self) -> PreTrainedTokenizerBase | None:
        tokenizer = self.source.tokenizer()
        if self.record.prompt is not None:
            remove_preamble(tokenizer)
        return tokenizer

    def copy_to(self, folder: Path, *, hide_base_folder: bool = False) -> None:
        """In today's format, and without the adapters of earlier steps."""
        shutil.copytree(self.folder, folder, ignore=shutil.ignore_patterns("step-*", ".*"), dirs_exist_ok=True)
        run, record = self.run, self.record
        name, _ = self.named_base
        if name and os.path.isabs(name):
            without_path(folder / CARD_FILE, name)
        if hide_base_folder and self.base.is_folder:
            write_json(folder / CONFIG_FILE, read_json(folder / CONFIG_FILE) | {"base_model_name_or_path": None})
            run = replace(run or RunRecord(), base=os.path.abspath(self.base.name))
        elif not (folder / RECORD_FILE).exists():
            return
        weights = record.base_weights or self._weights_in_checkpoint(name)
        if hide_base_folder and not self.has_own_base:
            weights = None
        replace(record, base_weights=weights, run=remember_run(run), template_has_defaults=True).write(folder)
        write_templates(folder, self.own_tokenizer(), record.prompt)

    @property
    def _run_folder(self) -> AnyPath | None:
        if not self.source.is_folder:
            return None
        return to_path(self._place).parent if is_url(self._place) else Path(os.path.abspath(self._place)).parent

    def _weights_in_checkpoint(self, base: str | None) -> WeightsDigest | None:
        if self._run_folder is None or self.record.step is None or self.is_checkpoint:
            return None
        return weights_in_checkpoint(self._run_folder, base)

    def _find_folder(self) -> Path:
        name = self.source.name
        config = self.source.fetch(CONFIG_FILE) or self.source.fetch("config.json")
        if config is None:
            self.source.refuse_gguf()
            refuse_failed_run(Path(name))
            raise UserError(f"{name} is neither an adapter nor a model: it has no {CONFIG_FILE} and no config.json.")
        for file in (RECORD_FILE, PROBE_FILE, GENERATION_FILE):
            self.source.fetch(file)
        if config.name == CONFIG_FILE and not self.source.is_folder:
            if self.source.fetch(WEIGHTS_FILE) is None:
                raise missing_weights_error(name, has_pickle=self.source.has(PICKLE_FILE))
            self.source.tokenizer_folder()  # fetches its files
        return config.parent


def refuse_failed_run(folder: AnyPath) -> None:
    """For a folder that has no adapter."""
    if exists(summary := folder / "summary.json") and (failure := read_json(summary).get("failure")):
        raise UserError(f"{folder} has no adapter, as its run failed. {failure}")
