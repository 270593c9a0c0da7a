"""The LightningDataModule."""

import copy
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from datetime import date
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import numpy as np
import torch
from lightning import LightningDataModule, LightningModule
from transformers import PreTrainedTokenizerBase

from lightning_lora._chat.image_processing import ImageProcessing
from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._chat.render import ChatRenderer, TrainOn
from lightning_lora._chat.template import NoPlaceForImagesError
from lightning_lora._chat.tokenizer import byte_tokenizer
from lightning_lora._context import ExampleNeeds, ModelFacts, context_of
from lightning_lora._hub.source import ModelSource
from lightning_lora._hub.tokenizer_rules import as_rebuilt, has_rebuilt_form
from lightning_lora._stored.adapter_record import DataSummary
from lightning_lora._stored.migrate import migrate
from lightning_lora._stored.parsing import parse
from lightning_lora._stored.run_record import DataRecords, EarlierStage, PromptSet, RowSettings
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Checkpoint, Json
from lightning_lora._system.warn import warn
from lightning_lora.data._arguments import ColumnsArgument, Data
from lightning_lora.data._corpus import Corpus
from lightning_lora.data._formats.row import quote_names
from lightning_lora.data._inherit import inherit
from lightning_lora.data._labels import labels_of
from lightning_lora.data._loader import PackedLoader
from lightning_lora.data._prompt_format import prompt_format
from lightning_lora.data._readers.entries import (
    Entry,
    check_settings,
    has_only_paths,
    read_entries,
    with_absolute_paths,
    with_streams,
)
from lightning_lora.data._readers.sources import Sources, find_sources
from lightning_lora.data._readers.streams import Stream
from lightning_lora.data._resume import DataState, check_resume, compared_columns, fixed_settings, tokens_digest
from lightning_lora.data._split import Examples, HoldOut, some_rows
from lightning_lora.data._tokenized import TokenizedData
from lightning_lora.data._tokens.build import NothingFitsError, TokenSettings
from lightning_lora.data._tokens.cache import Store, reader_digest
from lightning_lora.errors import UserError, check_choice, check_number

_Batch = TypeVar("_Batch")
_LONGEST_ROW = 2**17  # tokens, for a model that states no limit of its own
_PROMPTS_TO_VALIDATE = 8  # times the batch size. Each then gets one answer, and not a group of them
_REREAD = (
    "This version reads the data differently from the one that began the run, such as by leaving out test files or "
    "answers that are marked not to be learned. The run keeps its weights and optimizer, and goes on with the rows "
    "as they are read now."
)


class InstructionDataModule(LightningDataModule):
    """Training, validation and test data for a LoRAModule, from files or rows in any common format."""

    def __init__(
        self,
        train: Data = None,
        *,
        val: Data = None,
        test: Data = None,
        val_fraction: float | None = None,
        max_val_rows: int = 1000,
        batch_size: int = 8,
        max_length: int | None = None,
        image_size: int | None = None,
        shuffle: bool = True,
        group_by_prompt: bool = False,
        columns: ColumnsArgument | None = None,
        system: str | None = None,
        max_rows: int | None = None,
        max_train_rows: int | None = None,
        train_on: TrainOn = "assistant",
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenizer: str | Path | PreTrainedTokenizerBase | None = None,
        on_bad_row: Literal["error", "skip"] = "error",
        encoding: str | None = None,
        seed: int = 0,
        num_workers: int = 0,
    ) -> None:
        """Reads chats, instructions, plain text or preferences, and puts the loss on what the model should say.

        Args:
            train: A file, folder, glob or hub dataset, or a list of them; from Python, also rows, a Dataset or a
                generator. An entry may be a mapping, as in {"path": "a.csv", "columns": ..., "weight": 2}.
            val: Validation data, given in the same way. Without it, rows of `train` are held out.
            test: Data for `Trainer.test` and `Trainer.predict`, given in the same way.
            val_fraction: The share of `train` to hold out; 0 for none. Default: 5%, and more of a small file.
            max_val_rows: The most rows to hold out.
            batch_size: Examples per device in a step. A preference pair is one example, and so is a GRPO prompt.
            max_length: Truncate chats to this many tokens. Without it a chat is whole, and one that the model has
                too few positions for is a bad row. Plain text is split at this length, or at 2048.
            image_size: The most pixels along an image's side. Default: one tile of SmolVLM, and 1024 for most others.
            shuffle: Whether to shuffle the examples for each epoch.
            group_by_prompt: Keep examples with the same prompt together, so that a batch computes it only once.
            columns: Which columns to read, as in {"prompt": "question", "response": "answer"}. A value may be a
                template such as "Subject: {subject}", and the response a mapping, which is learned as JSON.
            system: A system prompt for every row that has none. Default: the starting adapter's; "" for none.
            max_rows: Draw only this many rows from each entry of `train`. A hub dataset is then streamed.
            max_train_rows: Train on only this many of the rows that are left once the validation rows are held out.
            train_on: Where the loss is: on every assistant turn, on the last one, or on all tokens.
            chat_template: A Jinja file, "plain", "chatml" or a template's name. Default: the model's own.
            chat_template_kwargs: Variables for the chat template, as in {"enable_thinking": false}.
            tokenizer: A tokenizer, or its folder or hub id. Default: the model's.
            on_bad_row: Whether a bad row stops the run, or is listed and skipped.
            encoding: The encoding of files that are not UTF-8 or UTF-16, such as cp1252.
            seed: Decides the validation split and the order of the examples.
            num_workers: Processes that load batches. They are tokenized already, so 0 is usually best.
        """
        super().__init__()
        self.train, self.val, self.val_fraction, self.max_val_rows = train, val, val_fraction, max_val_rows
        self.test, self.encoding, self.columns, self.on_bad_row = test, encoding, columns, on_bad_row
        self.tokenizer, self.train_on, self.max_length = tokenizer, train_on, max_length
        self.chat_template = os.fspath(chat_template) if isinstance(chat_template, os.PathLike) else chat_template
        self.chat_template_kwargs = chat_template_kwargs
        self.batch_size, self.shuffle, self.seed, self.num_workers = batch_size, shuffle, seed, num_workers
        self.system, self.max_rows, self.group_by_prompt = system, max_rows, group_by_prompt
        self.max_train_rows = max_train_rows
        self.image_size = image_size
        self._streams: dict[int, Stream] = {}
        self._loaded: DataState | None = None  # a checkpoint's, which decides how the rows are prompted
        self._check_arguments()
        self._sources()  # so that a missing or empty file fails here
        self._date = date.today()
        self._corpus: Corpus | None = None
        self._resumed: DataState | None = None  # as `_loaded`, until the data has been compared with it
        self._is_reread = False
        self._warned: set[str] = set()

    def setup(self, stage: str | None = None) -> None:
        """Tokenize the data, or find it in the cache."""
        if stage == "fit" and self.train is None:
            raise _lacking("train")
        has_own_test = type(self).test_dataloader is not InstructionDataModule.test_dataloader
        if stage == "test" and not has_own_test and "test" not in self._sources():
            raise _lacking("test")
        if self.trainer and self.trainer.world_size > 1:
            self._date = self.trainer.strategy.broadcast(self._date)  # ranks may start on either side of midnight
        corpus = self._prepare(self._model_facts())
        if self._streams and self.trainer and self.trainer.world_size > 1:
            digests = [part.content_digest for part in corpus.parts.values()]
            if not self.trainer.strategy.reduce_boolean_decision(self.trainer.strategy.broadcast(digests) == digests):
                raise UserError("The ranks read different rows from the stream. Seed it, and do not shard it by rank.")

    def _prepare(self, model: ModelFacts) -> Corpus:
        self._corpus = corpus = self._build_corpus(model)
        self._check_resume()
        for warning in self._warnings(corpus):
            self._warn(warning)
        return corpus

    def _build_corpus(self, model: ModelFacts) -> Corpus:
        try:
            return self._corpus_with(model, self.chat_template)
        except NoPlaceForImagesError:
            if self.chat_template is not None or (template := model.processor_template()) is None:
                raise
        return self._corpus_with(model, template)

    def _corpus_with(self, model: ModelFacts, template: str | None) -> Corpus:
        earlier = model.earlier if self._loaded is None else self._loaded.earlier
        tokenizer = self._find_tokenizer(model)
        if self._loaded is not None and self._loaded.rebuilt_tokenizer:
            tokenizer = as_rebuilt(tokenizer)
        on_bytes = tokenizer is None
        tokenizer = byte_tokenizer() if tokenizer is None else tokenizer
        renderer = self._renderer(tokenizer, template, earlier, self._image_processing(model, tokenizer, earlier))
        cut_at = self._cut_at
        positions = model.max_positions or cut_at or _LONGEST_ROW
        max_length = min(cut_at or positions, positions)
        if model.needs.preference and self.train_on == "all":
            raise UserError("A preference objective compares answers, so train_on cannot be all. Leave it out.")
        if model.needs.prompts and self.train_on == "all":
            raise UserError("The model learns from its own answers here, so train_on cannot be all. Leave it out.")
        settings = TokenSettings(max_length, self.train_on, self.on_bad_row, model.needs, cut_at is not None)
        try:
            parts = self._tokenize(renderer, settings, None if earlier is None else earlier.prompt)
        except NothingFitsError as error:
            if max_length == model.max_positions:
                raise UserError(f"{error} That needs another model: this one has {max_length} positions.") from None
            raise
        if any(part.image_format for part in parts.values()):
            model.load_vision()
        largest = max(part.store.report.largest_id for part in parts.values())
        vocab_size = model.vocab_size
        if vocab_size and largest >= vocab_size and not (largest < len(tokenizer) and model.can_grow_for(tokenizer)):
            raise UserError(
                f"The data holds token id {largest}, but the model's vocabulary has {vocab_size} tokens. "
                "Is this the model's own tokenizer? Tokens that you have added to that need "
                f"{setting('model.train_tokens', 'auto')}."
            )
        train, val = (parts[name].store if name in parts else None for name in ("train", "val"))
        if train and not val:
            train, val = train.split(self._held_out(parts["train"], earlier, bool(settings.preference)))
        if train and self.max_train_rows:
            train = some_rows(train, self.max_train_rows, self.seed)
        # Test data may change without a run becoming another one, so it is a part only where there is no other.
        test = parts.pop("test", None) if len(parts) > 1 else parts.get("test")
        return Corpus(renderer, on_bytes, settings, parts, train, val, test, self._row_settings(), earlier)

    @property
    def _cut_at(self) -> int | None:
        """A run that truncated its rows goes on doing so."""
        return self.max_length or (None if self._loaded is None else self._loaded.settings.get("max_length"))

    @property
    def _val_fraction(self) -> float | None:
        """A run keeps its split."""
        if self.val_fraction is None and self._loaded is not None:
            return self._loaded.settings.get("val_fraction")
        return self.val_fraction

    @property
    def _takes_first_rows(self) -> bool:
        return self._loaded is not None and self._loaded.takes_first_rows

    def _renderer(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: str | None,
        earlier: EarlierStage | None,
        images: ImageProcessing | None,
    ) -> ChatRenderer:
        """An earlier stage's template is the tokenizer's, and keeps its arguments and its date."""
        if earlier is None or template is not None:
            return ChatRenderer(tokenizer, self._date, self.chat_template_kwargs, template, images)
        day = earlier.prompt.day if earlier.prompt.template_date else self._date
        arguments = earlier.prompt.chat_template_kwargs | (self.chat_template_kwargs or {})
        return ChatRenderer(tokenizer, day, arguments, images=images)

    def _image_processing(
        self, model: ModelFacts, tokenizer: PreTrainedTokenizerBase, earlier: EarlierStage | None
    ) -> ImageProcessing | None:
        """An earlier stage's size holds unless another is given."""
        if earlier is not None and earlier.prompt.images and self.image_size is None:
            return ImageProcessing(earlier.prompt.images, tokenizer)
        if (format := model.image_format()) is None:
            return None
        if self.image_size not in (None, format.size):
            format = replace(format, size=self.image_size, is_bounded=False)
        return ImageProcessing(format, tokenizer)

    def _tokenize(
        self, renderer: ChatRenderer, settings: TokenSettings, earlier: PromptFormat | None
    ) -> dict[str, TokenizedData]:
        """`train` is prompted as the earlier stage was, and `val` and `test` as `train` is."""
        entries, trained, parts = self._entries(), earlier, {}
        found: dict[str, Sources] = {}
        for split in ("train", "val", "test"):
            if split in entries:
                reading = split, trained, self.encoding, settings.preference
                entries[split] = [inherit(entry, *reading, prompts=settings.needs.prompts) for entry in entries[split]]
                found = find_sources(entries, self.encoding)
            if sources := found.get(split):
                parts[split] = TokenizedData(sources, renderer, settings)
            if split == "train" and parts:
                trained = prompt_format(parts[split], renderer.template, self.system)
                _refuse_lost_task(parts[split], trained, earlier)
        return parts

    def _held_out(self, part: TokenizedData, earlier: EarlierStage | None, is_preference: bool) -> np.ndarray:
        first_choice = PromptSet() if earlier is None else earlier.held_out
        hold_out = HoldOut(self._val_fraction, self.max_val_rows, self.seed, first_choice.hashes)
        labels = None if is_preference else labels_of(part.store)
        examples = Examples(part.store.column("prompt"), part.store.column("row"), labels)
        if any(entry.has_settings for entry in part.entries):
            return hold_out.of_each(part.entry_indices(part.store), examples)
        return hold_out.of_all(examples)

    def train_dataloader(self) -> PackedLoader:
        if (examples := self._ready().train) is None:
            raise _lacking("train")
        options = self.shuffle, self.seed, self.num_workers, self._ready().mix
        prompts = examples.column("prompt") if self.group_by_prompt else None
        loader = PackedLoader(examples, self.batch_size, self.trainer, True, *options, prompts=prompts)
        loader.needs = self._ready().settings.needs
        loader.images = self._ready().renderer.images
        return loader

    def val_dataloader(self) -> PackedLoader | list[PackedLoader]:
        corpus = self._ready()
        return self._in_order(corpus.val, corpus.parts.get("val") or corpus.parts["train"]) if corpus.val else []

    def test_dataloader(self) -> PackedLoader:
        corpus = self._ready()
        if corpus.test_examples is None:
            raise _lacking("test")
        return self._in_order(corpus.test_examples, corpus.test)

    def predict_dataloader(self) -> PackedLoader:
        """The test data, or else the validation data. Each example's last answer is predicted."""
        corpus = self._ready()
        if not (examples := corpus.val if corpus.test is None else corpus.test.store):
            raise _lacking("test")
        return self._in_order(examples)

    def transfer_batch_to_device(self, batch: _Batch, device: torch.device, dataloader_idx: int) -> _Batch:
        """A module that sets `takes_host_batches` splits a batch on the CPU, and moves the parts itself."""
        module = self._module()
        if module is None:
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        if context_of(module).takes_host_batches:
            return batch
        return module.transfer_batch_to_device(batch, device, dataloader_idx)  # Lightning skips it for this hook

    def describe(self) -> Json:
        """Counts and settings, ready for JSON. It holds no text of any row."""
        return self._ready().describe()

    def export_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """A copy of the tokenizer with the chat template that was trained with; None when training on bytes."""
        return copy.deepcopy(self._ready().tokenizer_view())

    def state_dict(self) -> Checkpoint:
        return asdict(self._state())

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        """Prompt the rows as that run did. If a fit is being resumed, refuse other data."""
        place = "The checkpoint's state of the data"
        saved = parse(DataState, migrate("data state", state_dict, place), place)
        is_resuming = self.trainer is None or self.trainer.state.fn == "fit"
        before = self._cut_at, self._val_fraction
        self._date = date.fromisoformat(saved.date)
        self._loaded = saved
        has_max_rows = any(entry.max_rows for entries in self._entries().values() for entry in entries)
        reads_alike = before == (self._cut_at, self._val_fraction) and not (saved.takes_first_rows and has_max_rows)
        is_stale = self._corpus is not None and not (reads_alike and _is_prompted_as(self._corpus, saved))
        self._resumed = saved if is_resuming else None
        if is_stale:
            self._prepare(self._model_facts())
        elif self._corpus is not None:
            self._check_resume()

    def _state(self) -> DataState:
        corpus = self._ready()
        settings = fixed_settings(corpus)
        settings["chat_template_kwargs"] = json.dumps(self.chat_template_kwargs or {}, sort_keys=True)
        if "val" not in corpus.parts:
            settings |= {"val_fraction": self._val_fraction, "max_val_rows": self.max_val_rows}
        settings |= {"columns": json.dumps(compared_columns(self.columns), sort_keys=True), "seed": self.seed}
        settings |= {"system": self.system, "max_rows": self.max_rows, "max_train_rows": self.max_train_rows}
        return DataState(
            date=self._date.isoformat(),
            settings=json.loads(json.dumps(settings)),  # plain types only
            tokens=tokens_digest(corpus),
            reader=reader_digest(),
            earlier=corpus.earlier,
            rebuilt_tokenizer=self._loaded is not None and self._loaded.rebuilt_tokenizer,
            takes_first_rows=self._takes_first_rows,
        )

    def _check_arguments(self) -> None:
        if self.train is None and self.val is None and self.test is None:
            raise UserError(
                f"There is no data. Pass {setting('data.train')}, or {setting('data.val')} to validate, "
                f"or {setting('data.test')} to test."
            )
        for name, least in {"batch_size": 1, "max_val_rows": 0, "seed": 0, "num_workers": 0}.items():
            if type(value := getattr(self, name)) is not int or value < least:
                raise UserError(f"{name} must be a whole number, {least} or more, not {value!r}.")
        if self.max_length is not None and (type(self.max_length) is not int or self.max_length < 2):
            raise UserError(f"max_length must be a whole number, 2 or more, not {self.max_length!r}.")
        if not isinstance(self.val_fraction, int | float | None) or not 0 <= (self.val_fraction or 0) < 1:
            raise UserError(f"val_fraction must be at least 0 and less than 1, not {self.val_fraction!r}.")
        check_choice("train_on", self.train_on, get_args(TrainOn))
        check_choice("on_bad_row", self.on_bad_row, ("error", "skip"))
        check_choice("shuffle", self.shuffle, (True, False))
        check_choice("group_by_prompt", self.group_by_prompt, (True, False))
        check_settings(self.columns, self.system, self.max_rows)
        if self.image_size is not None:
            check_number("image_size", self.image_size, at_least=16, below=10_000, whole=True)
        if self.max_train_rows is not None:
            check_number("max_train_rows", self.max_train_rows, at_least=1, whole=True)
        if not isinstance(self.chat_template, str | None):
            raise UserError(f"chat_template must be a name or a file, not {type(self.chat_template).__name__}.")
        try:
            json.dumps({**(self.chat_template_kwargs or {})}, sort_keys=True)
        except (TypeError, ValueError):
            raise UserError("chat_template_kwargs must map names to values that JSON can hold.") from None
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise UserError(f"encoding {self.encoding!r} is not a text encoding that Python knows.") from None

    def _in_order(self, examples: Store, part: TokenizedData | None = None) -> PackedLoader:
        """Without a `part`, for answering its prompts."""
        loader = PackedLoader(examples, self.batch_size, self.trainer, False, num_workers=self.num_workers)
        loader.images = self._ready().renderer.images
        if part is not None:
            loader.sources = part.source_names(examples)
            loader.needs = self._ready().settings.needs
            loader.batch_size *= _PROMPTS_TO_VALIDATE if loader.needs.prompts else 1
        return loader

    def _check_resume(self) -> None:
        saved, self._resumed = self._resumed, None
        if saved is not None:
            self._is_reread = check_resume(self._ready(), saved, self._state())
            if self._is_reread:
                self._warn(_REREAD)

    def _warn(self, warning: str) -> None:
        if warning not in self._warned and (self.trainer is None or self.trainer.is_global_zero):
            self._warned.add(warning)
            warn(warning)

    def _ready(self) -> Corpus:
        return self._corpus or self._prepare(self._model_facts())

    def _module(self) -> LightningModule | None:
        return self.trainer.lightning_module if self.trainer else None

    def _model_facts(self) -> ModelFacts:
        if (module := self._module()) is not None:
            return context_of(module).model_facts()
        if self.tokenizer is None:
            raise UserError("With no Trainer to take it from, InstructionDataModule needs tokenizer=.")
        return ModelFacts()

    def _sources(self) -> dict[str, Sources]:
        return find_sources(self._entries(), self.encoding)

    def _entries(self) -> dict[str, list[Entry]]:
        entries = {}
        for split, given in {"train": self.train, "val": self.val, "test": self.test}.items():
            max_rows = self.max_rows if split == "train" else None
            defaults = Entry(None, "", self.columns, self.system, max_rows, takes_first_rows=self._takes_first_rows)
            if given is not None:
                entries[split] = read_entries(with_streams(given, self._streams), split, defaults)
        return entries

    def _row_settings(self) -> RowSettings:
        settings: Json = {one.name: getattr(self, one.name, None) for one in fields(RowSettings)}
        settings |= {"in_memory": [], "takes_first_rows": self._takes_first_rows, "val_fraction": self._val_fraction}
        for split in ("train", "val", "test"):
            given = settings.pop(split)
            if has_only_paths(given):
                settings[split] = with_absolute_paths(given)
            elif given is not None:
                settings["in_memory"].append(split)
        return RowSettings(**json.loads(json.dumps(settings, default=dict)))

    def _find_tokenizer(self, model: ModelFacts) -> PreTrainedTokenizerBase | None:
        """None if the model trains on bytes."""
        if isinstance(self.tokenizer, str | os.PathLike):
            if (tokenizer := ModelSource(os.fspath(self.tokenizer)).tokenizer()) is None:
                raise UserError(f"There is no tokenizer in {self.tokenizer}.")
            return tokenizer
        tokenizer = model.load_tokenizer() if self.tokenizer is None else self.tokenizer
        if tokenizer is None and not model.train_on_bytes:
            raise UserError(
                f"The model has no tokenizer. Pass {setting('data.tokenizer')}, "
                f"or {setting('model.train_on_bytes', True)} to train on "
                "UTF-8 bytes, which would ruin a pretrained model."
            )
        return tokenizer

    def _warnings(self, corpus: Corpus) -> Iterator[str]:
        limit = corpus.settings.max_length
        too_long = any(part.count("cut") or part.count("dropped") for part in corpus.parts.values())
        if limit < (self.max_length or 0) and (too_long or corpus.describe()["longest"] == limit):
            yield f"The model has {limit} positions, so max_length is {limit} and not {self.max_length}."
        yield from corpus.warnings()
        if corpus.train and not corpus.val and self.val_fraction != 0 and self.max_val_rows:
            yield "There are too few different prompts to hold any out, so there is no validation."


def _lacking(split: str) -> UserError:
    problem = "There is nothing to train on" if split == "train" else "There is no test data"
    return UserError(f"{problem}. Pass {setting(f'data.{split}')}.", setting=split)


def _is_prompted_as(corpus: Corpus, saved: DataState) -> bool:
    if saved.rebuilt_tokenizer and has_rebuilt_form(corpus.renderer.encoder.tokenizer):
        return False
    has_own_date = corpus.earlier is not None and corpus.earlier.prompt.template_date == corpus.renderer.template.date
    return corpus.earlier == saved.earlier and (has_own_date or corpus.renderer.template.date in (None, saved.date))


def _refuse_lost_task(part: TokenizedData, now: PromptFormat, earlier: PromptFormat | None) -> None:
    """Rows that lack the columns of training may still be read, as plain text without their answers."""
    was_shaped = earlier is not None and not earlier.is_text and any(source.columns for source in earlier.sources)
    unread = list(part.store.report.unused_columns)
    if was_shaped and now.is_text and unread and not any(entry.columns for entry in part.entries):
        raise UserError(
            f"{part.sources.name} lacks the columns that the adapter was trained on, and would be learned as plain "
            f"text, without {quote_names(unread)}. Say which columns to read with {setting('data.columns')}."
        )


def corpus_of(data: InstructionDataModule) -> Corpus:
    return data._ready()


def prepare_for(data: InstructionDataModule, module: LightningModule) -> Corpus:
    """What `setup` does, without a Trainer."""
    return data._prepare(context_of(module).model_facts())


def is_reread(data: InstructionDataModule) -> bool:
    """Whether the run that is being resumed had other examples."""
    return data._is_reread


def corpus_as_of(data: InstructionDataModule, then: DataRecords) -> Corpus:
    """What a finished run made of this data, without its warnings."""
    earlier = None if then.run is None else then.run.earlier
    data._date = (then.prompt or PromptFormat()).day
    takes_first_rows = bool(then.run and then.run.rows and then.run.rows.takes_first_rows)
    summary = then.summary or DataSummary()
    settings = {"max_length": summary.max_length if summary.truncates else None}
    data._loaded = DataState(data._date.isoformat(), settings, "", None, earlier, False, takes_first_rows)
    needs = ExampleNeeds(summary.preference, prompts=summary.prompts)
    model = ModelFacts(train_on_bytes=True, max_positions=summary.max_length, needs=needs)
    return data._build_corpus(replace(model, image_format=lambda: (then.prompt or PromptFormat()).images))
