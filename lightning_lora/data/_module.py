"""The LightningDataModule."""

import copy
import json
import logging
import os
from collections.abc import Callable, Iterator
from datetime import date
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, TypeVar, get_args

import torch
from lightning import LightningDataModule, LightningModule
from transformers import PreTrainedTokenizerBase

from lightning_lora._chat.render import ChatRenderer, TrainOn
from lightning_lora._chat.tokenizer import byte_tokenizer
from lightning_lora._hub.source import ModelSource
from lightning_lora._system.lightning_internals import is_restoring_fit
from lightning_lora._system.types import Checkpoint, Json, PreferenceKind
from lightning_lora.data._corpus import Corpus, TokenizedData
from lightning_lora.data._loader import PackedLoader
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
from lightning_lora.data._split import held_out, held_out_of_each
from lightning_lora.data._tokens.build import NothingFitsError, TokenSettings
from lightning_lora.data._tokens.cache import Store
from lightning_lora.errors import UserError, check_choice

_Batch = TypeVar("_Batch")
_Result = TypeVar("_Result")
_log = logging.getLogger("lightning_lora")
_NO_TRAIN = "There is nothing to train on. Pass --data.train, or train= from Python."
_NO_TEST = "There is no test data. Pass --data.test, or test= from Python."
ROW_SETTINGS = ("val_fraction", "max_val_rows", "seed", "columns", "system", "max_rows", "on_bad_row", "encoding")
_FIRST_RULES = (
    "This run began under earlier reading rules, and goes on with the same examples. A new run would read this data "
    "differently, such as by leaving out test files or answers that are marked not to be learned."
)


class InstructionDataModule(LightningDataModule):
    """Training, validation and test data for a LoRAModule, from files or rows in any common format."""

    def __init__(
        self,
        train: str | list[str] | Any = None,
        *,
        val: str | list[str] | Any = None,
        test: str | list[str] | Any = None,
        val_fraction: float = 0.05,
        max_val_rows: int = 1000,
        batch_size: int = 8,
        max_length: int = 2048,
        shuffle: bool = True,
        group_by_prompt: bool = False,
        columns: dict[str, Any] | None = None,
        system: str | None = None,
        max_rows: int | None = None,
        train_on: TrainOn = "assistant",
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenizer: str | Any = None,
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
            val_fraction: The share of `train` to hold out; 0 for none.
            max_val_rows: The most rows to hold out.
            batch_size: Examples per device in a step. A preference pair is one example.
            max_length: The most tokens in an example. A longer chat is truncated, and longer plain text is split.
            shuffle: Whether to shuffle the examples for each epoch.
            group_by_prompt: Keep examples with the same prompt together, so that a batch computes it only once.
            columns: Which columns to read, as in {"prompt": "question", "response": "answer"}. A value may be a
                template such as "Subject: {subject}", and the response a mapping, which is learned as JSON.
            system: A system prompt for every row that has none.
            max_rows: Read only this many rows of each entry of `train`. A hub dataset is then streamed.
            train_on: Where the loss is: on every assistant turn, on the last one, or on all tokens.
            chat_template: A Jinja file, "plain", "chatml" or a template's name. Default: the model's own.
            chat_template_kwargs: Variables for the chat template, as in {"enable_thinking": false}.
            tokenizer: A tokenizer, or its folder or hub id. Default: the model's.
            on_bad_row: Whether a bad row stops the run, or is listed and skipped.
            encoding: The encoding of files that are not UTF-8, UTF-16 or Windows-1252.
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
        self._streams: dict[int, Stream] = {}
        self._first_rules = False
        self._check_arguments()
        try:
            self._sources()  # so that a missing or empty file fails here
        except UserError as error:
            self._under_first_rules(self._sources, error)
            self._first_rules = False
        self._date = date.today()
        self._corpus: Corpus | None = None
        self._resumed: Checkpoint | None = None
        self._warned: set[str] = set()

    def setup(self, stage: str | None = None) -> None:
        """Tokenize the data, or find it in the cache."""
        if stage == "fit" and self.train is None:
            raise UserError(_NO_TRAIN)
        has_own_test = type(self).test_dataloader is not InstructionDataModule.test_dataloader
        if stage == "test" and not has_own_test and "test" not in self._sources():
            raise UserError(_NO_TEST)
        if self.trainer and self.trainer.world_size > 1:
            self._date = self.trainer.strategy.broadcast(self._date)  # ranks may start on either side of midnight
        try:
            corpus = self.prepare_for(self._module())
        except UserError as error:
            if self._first_rules or not is_restoring_fit():
                raise
            corpus = self._under_first_rules(partial(self.prepare_for, self._module()), error)
        if self._streams and self.trainer and self.trainer.world_size > 1:
            digests = [part.content_digest for part in corpus.parts.values()]
            if not self.trainer.strategy.reduce_boolean_decision(self.trainer.strategy.broadcast(digests) == digests):
                raise UserError("The ranks read different rows from the stream. Seed it, and do not shard it by rank.")

    def prepare_for(self, model: object) -> Corpus:
        """`setup` for any object with a module's `tokenizer`, `train_on_bytes`, `max_positions` and `vocab_size`."""
        self._corpus = corpus = self._build_corpus(model)
        self._check_resume()
        for warning in self._warnings(corpus):
            self._warn(warning)
        return corpus

    def _build_corpus(self, model: object) -> Corpus:
        tokenizer = self._find_tokenizer(model)
        on_bytes = tokenizer is None
        tokenizer = byte_tokenizer() if tokenizer is None else tokenizer
        renderer = ChatRenderer(tokenizer, self._date, self.chat_template_kwargs, self.chat_template)
        max_length = min(self.max_length, getattr(model, "max_positions", None) or self.max_length)
        preference = getattr(model, "preference_kind", None)
        if preference and self.train_on == "all":
            raise UserError("A preference objective compares answers, so train_on cannot be all. Leave it out.")
        settings = TokenSettings(max_length, self.train_on, self.on_bad_row, self._first_rules, preference)
        try:
            parts = {name: TokenizedData(sources, renderer, settings) for name, sources in self._sources().items()}
        except NothingFitsError as error:
            if max_length < self.max_length:
                raise UserError(f"{error} That needs another model: this one has {max_length} positions.") from None
            raise
        largest = max(part.store.report.largest_id for part in parts.values())
        vocab_size, can_grow_for = getattr(model, "vocab_size", None), getattr(model, "can_grow_for", lambda _: False)
        if vocab_size and largest >= vocab_size and not (largest < len(tokenizer) and can_grow_for(tokenizer)):
            raise UserError(
                f"The data holds token id {largest}, but the model's vocabulary has {vocab_size} tokens. "
                "Is this the model's own tokenizer? Tokens that you have added to that need train_tokens=auto."
            )
        train, val = (parts[name].store if name in parts else None for name in ("train", "val"))
        if train and not val:
            prompts, rows = train.column("prompt"), train.column("row")
            hold_out = held_out
            if any(entry.has_settings for entry in parts["train"].entries):
                hold_out = partial(held_out_of_each, parts["train"].entry_indices(train))
            train, val = train.split(hold_out(prompts, rows, self.val_fraction, self.max_val_rows, self.seed))
        # Test data may change without a run becoming another one, so it is a part only where there is no other.
        test = parts.pop("test", None) if len(parts) > 1 else parts.get("test")
        return Corpus(renderer, on_bytes, settings, parts, train, val, test, self.system, self._arguments())

    def train_dataloader(self) -> PackedLoader:
        if (examples := self._ready().train) is None:
            raise UserError(_NO_TRAIN)
        options = self.shuffle, self.seed, self.num_workers, self._ready().mix
        prompts = examples.column("prompt") if self.group_by_prompt else None
        kind = self._ready().settings.preference
        return PackedLoader(examples, self.batch_size, self.trainer, True, *options, prompts=prompts, preference=kind)

    def val_dataloader(self) -> PackedLoader | list[PackedLoader]:
        corpus = self._ready()
        return self._in_order(corpus.val, corpus.parts.get("val") or corpus.parts["train"]) if corpus.val else []

    def test_dataloader(self) -> PackedLoader:
        if (test := self._ready().test) is None:
            raise UserError(_NO_TEST)
        return self._in_order(test.store, test)

    def predict_dataloader(self) -> PackedLoader:
        """The test data, or else the validation data. Each example's last answer is predicted."""
        corpus = self._ready()
        if not (examples := corpus.val if corpus.test is None else corpus.test.store):
            raise UserError(_NO_TEST)
        return self._in_order(examples)

    def transfer_batch_to_device(self, batch: _Batch, device: torch.device, dataloader_idx: int) -> _Batch:
        """A module that sets `takes_host_batches` splits a batch on the CPU, and moves the parts itself."""
        module = self._module()
        if getattr(module, "takes_host_batches", False):
            return batch
        if module is None:
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        return module.transfer_batch_to_device(batch, device, dataloader_idx)  # Lightning skips it for this hook

    def describe(self) -> Json:
        """Counts and settings, ready for JSON. It holds no text of any row."""
        corpus = self._ready()
        return corpus.describe() | {"arguments": corpus.arguments, "split_digest": corpus.split_digest}

    def export_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """A copy of the tokenizer with the chat template that was trained with; None when training on bytes."""
        corpus = self._ready()
        if corpus.on_bytes:
            return None
        tokenizer = copy.deepcopy(corpus.renderer.encoder.tokenizer)
        tokenizer.chat_template = corpus.renderer.template.source
        return tokenizer

    def state_dict(self) -> Checkpoint:
        corpus = self._ready()
        settings: Json = {"chat_template_kwargs": json.dumps(self.chat_template_kwargs or {}, sort_keys=True)}
        if "val" not in corpus.parts:
            settings |= {"val_fraction": self.val_fraction, "max_val_rows": self.max_val_rows}
        settings |= {"columns": json.dumps(self.columns, sort_keys=True), "seed": self.seed}
        settings |= {"system": self.system, "max_rows": self.max_rows}
        return {"date": self._date.isoformat(), "rules": 1 if self._first_rules else 2, **corpus.fingerprint(settings)}

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        """Restore the run's date. If a fit is being resumed, read the data as that run did, and refuse other data."""
        self._date = date.fromisoformat(state_dict["date"])
        is_resuming = self.trainer is None or self.trainer.state.fn == "fit"
        is_stale = self._corpus is not None and self._corpus.renderer.template.date not in (None, state_dict["date"])
        first_rules = state_dict.get("rules", 1) == 1
        if is_resuming and first_rules != self._first_rules and not (first_rules and self._reads_as(state_dict)):
            self._first_rules, is_stale = first_rules, self._corpus is not None
        self._resumed = state_dict if is_resuming else None
        if is_stale:
            self.prepare_for(self._module())
        elif self._corpus is not None:
            self._check_resume()
        if is_resuming and self._first_rules and self._corpus is not None:
            self._warn(_FIRST_RULES)

    def _under_first_rules(self, read: Callable[[], _Result], error: UserError) -> _Result:
        """A run that is about to be resumed may have them. If they fail too, today's `error` stands."""
        self._first_rules = True
        try:
            return read()
        except UserError:
            self._first_rules = False
            raise error from None

    def _reads_as(self, saved: Checkpoint) -> bool:
        """Whether today's reading rules give the very examples of that run."""
        if self._corpus is None:
            return False
        if self._corpus.renderer.template.date not in (None, saved["date"]):
            self.prepare_for(self._module())
        now = self.state_dict()
        return saved["tokens"] == now["tokens"] and saved["settings"].items() <= now["settings"].items()

    def _check_arguments(self) -> None:
        if self.train is None and self.val is None and self.test is None:
            raise UserError("There is no data. Pass --data.train, or --data.val to validate, or --data.test to test.")
        for name, least in {"batch_size": 1, "max_length": 2, "max_val_rows": 0, "seed": 0, "num_workers": 0}.items():
            if type(value := getattr(self, name)) is not int or value < least:
                raise UserError(f"{name} must be a whole number, {least} or more, not {value!r}.")
        if not isinstance(self.val_fraction, int | float) or not 0 <= self.val_fraction < 1:
            raise UserError(f"val_fraction must be at least 0 and less than 1, not {self.val_fraction!r}.")
        check_choice("train_on", self.train_on, get_args(TrainOn))
        check_choice("on_bad_row", self.on_bad_row, ("error", "skip"))
        check_choice("shuffle", self.shuffle, (True, False))
        check_choice("group_by_prompt", self.group_by_prompt, (True, False))
        check_settings(self.columns, self.system, self.max_rows)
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
        if part is not None:
            loader.sources, loader.preference = part.source_names(examples), self._ready().settings.preference
        return loader

    def _check_resume(self) -> None:
        saved, self._resumed = self._resumed, None
        if saved is not None:
            self._ready().check_resume(saved, self.state_dict())

    def _warn(self, warning: str) -> None:
        if warning not in self._warned and (self.trainer is None or self.trainer.is_global_zero):
            self._warned.add(warning)
            _log.warning(warning)

    def _ready(self) -> Corpus:
        return self._corpus or self.prepare_for(self._module())

    def _module(self) -> LightningModule | None:
        return self.trainer.lightning_module if self.trainer else None

    def _sources(self) -> dict[str, Sources]:
        entries = {}
        for split, given in {"train": self.train, "val": self.val, "test": self.test}.items():
            defaults = Entry(None, "", self.columns, self.system, self.max_rows if split == "train" else None)
            if given is not None:
                entries[split] = read_entries(with_streams(given, self._streams), split, defaults)
        return find_sources(entries, self.encoding, first_rules=self._first_rules)

    def _arguments(self) -> Json:
        """Those that decide which rows are trained on. Rows in memory cannot be found again, and are left out."""
        splits = {name: given for name in ("train", "val", "test") if has_only_paths(given := getattr(self, name))}
        splits = {name: with_absolute_paths(given) for name, given in splits.items()}
        in_memory = [
            name for name in ("train", "val", "test") if getattr(self, name) is not None and name not in splits
        ]
        settings = {name: getattr(self, name) for name in ROW_SETTINGS}
        return json.loads(json.dumps(splits | settings | {"in_memory": in_memory}, default=dict))

    def _find_tokenizer(self, model: object) -> PreTrainedTokenizerBase | None:
        """None if the model trains on bytes."""
        if isinstance(self.tokenizer, str | os.PathLike):
            if (tokenizer := ModelSource(os.fspath(self.tokenizer)).tokenizer()) is None:
                raise UserError(f"There is no tokenizer in {self.tokenizer}.")
            return tokenizer
        if (tokenizer := getattr(model, "tokenizer", None) if self.tokenizer is None else self.tokenizer) is not None:
            return tokenizer
        if model is None:
            raise UserError("With no Trainer to take it from, InstructionDataModule needs tokenizer=.")
        if not getattr(model, "train_on_bytes", False):
            raise UserError(
                "The model has no tokenizer. Pass --data.tokenizer, or give the module train_on_bytes=True to train on "
                "UTF-8 bytes, which would ruin a pretrained model."
            )
        return None

    def _warnings(self, corpus: Corpus) -> Iterator[str]:
        limit = corpus.settings.max_length
        too_long = any(part.count("cut") or part.count("dropped") for part in corpus.parts.values())
        if limit < self.max_length and (too_long or corpus.describe()["longest"] == limit):
            yield f"The model has {limit} positions, so max_length is {limit} and not {self.max_length}."
        yield from corpus.warnings()
        if corpus.train and not corpus.val and self.val_fraction and self.max_val_rows:
            yield "There are too few different prompts to hold any out, so there is no validation."


def corpus_of(data: InstructionDataModule) -> Corpus:
    return data._ready()


def corpus_as_of(
    data: InstructionDataModule, day: date, preference: PreferenceKind | None, *, first_rules: bool
) -> Corpus:
    """What a finished run made of this data, without its warnings."""
    data._date, data._first_rules = day, first_rules
    return data._build_corpus(SimpleNamespace(train_on_bytes=True, preference_kind=preference))
