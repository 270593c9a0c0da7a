"""The LightningDataModule."""

import copy
import json
import logging
import os
from collections.abc import Iterator
from datetime import date
from functools import partial
from typing import Any, Literal

import torch
from lightning import LightningDataModule

from lightning_lora._chat.render import TrainOn
from lightning_lora._chat.template import Template
from lightning_lora._chat.tokenizer import Encoder, byte_tokenizer
from lightning_lora._hub.source import ModelSource
from lightning_lora.data._arguments import check_arguments
from lightning_lora.data._corpus import Corpus
from lightning_lora.data._formats.columns import is_known
from lightning_lora.data._loader import PackedLoader
from lightning_lora.data._readers.sources import Sources, find_sources
from lightning_lora.data._resume import check_resume, fingerprint
from lightning_lora.data._split import held_out
from lightning_lora.data._tokens.build import NothingFitsError, Settings
from lightning_lora.data._tokens.tokenized import prepare
from lightning_lora.errors import UserError

_log = logging.getLogger("lightning_lora")
_NO_TRAIN = "There is nothing to train on. Pass --data.train, or train= from Python."


class InstructionDataModule(LightningDataModule):
    """Training and validation data for a LoRAModule, from files or rows in any common format."""

    def __init__(
        self,
        train: str | list[str] | Any = None,
        *,
        val: str | list[str] | Any = None,
        val_fraction: float = 0.05,
        max_val_rows: int = 1000,
        batch_size: int = 8,
        max_length: int = 2048,
        shuffle: bool = True,
        columns: dict[str, str | list[str]] | None = None,
        train_on: TrainOn = "assistant",
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenizer: str | Any = None,
        on_bad_row: Literal["error", "skip"] = "error",
        encoding: str | None = None,
        seed: int = 0,
        num_workers: int = 0,
    ) -> None:
        """Reads chats, instructions or plain text, and puts the loss on what the model should say.

        Args:
            train: A file, folder, glob or hub data set, or a list of them; from Python, also rows or a Dataset.
            val: Validation data, given in the same way. Without it, rows of `train` are held out.
            val_fraction: The share of `train` to hold out; 0 for none.
            max_val_rows: The most rows to hold out.
            batch_size: Examples for each device in a step.
            max_length: Tokens in an example. A longer chat is cut, and longer plain text is split.
            shuffle: Whether each epoch takes the examples in a new order.
            columns: Which columns to read, as in {"prompt": "question", "response": "answer"}.
            train_on: Where the loss is: on every assistant turn, on the last one, or on all tokens.
            chat_template: A Jinja file, "plain", "chatml" or a name of the tokenizer's. Default: the model's own.
            chat_template_kwargs: Variables for the chat template, as in {"enable_thinking": false}.
            tokenizer: A tokenizer, or its folder or hub id. Default: the model's.
            on_bad_row: Whether a bad row stops the run, or is listed and skipped.
            encoding: The encoding of files that are not UTF-8, UTF-16 or Windows-1252.
            seed: Decides the validation split and the order of the examples.
            num_workers: Processes that load batches. They are tokenized already, so 0 is usually best.
        """
        super().__init__()
        self.train = train
        self.val = val
        self.val_fraction = val_fraction
        self.max_val_rows = max_val_rows
        self.batch_size = batch_size
        self.max_length = max_length
        self.shuffle = shuffle
        self.columns = columns
        self.train_on = train_on
        self.chat_template = os.fspath(chat_template) if isinstance(chat_template, os.PathLike) else chat_template
        self.chat_template_kwargs = chat_template_kwargs
        self.tokenizer = tokenizer
        self.on_bad_row = on_bad_row
        self.encoding = encoding
        self.seed = seed
        self.num_workers = num_workers
        check_arguments(self)
        self._sources()  # so that a missing or empty file fails here
        self._date = date.today()
        self._corpus: Corpus | None = None
        self._resumed: dict[str, Any] | None = None
        self._warned: set[str] = set()

    def setup(self, stage: str | None = None) -> None:
        """Tokenize the data, or find it in the cache."""
        if stage == "fit" and self.train is None:
            raise UserError(_NO_TRAIN)
        model = self.trainer.lightning_module if self.trainer else None
        if self.trainer and self.trainer.world_size > 1:
            self._date = self.trainer.strategy.broadcast(self._date)  # ranks may start on either side of midnight
        self.prepare_for(model)

    def prepare_for(self, model: Any) -> Corpus:
        """`setup` for anything with a module's `tokenizer`, `train_on_bytes`, `max_positions` and `vocab_size`."""
        tokenizer = self._find_tokenizer(model)
        encoder = Encoder(byte_tokenizer() if tokenizer is None else tokenizer)
        template = Template(encoder, self.chat_template, self.chat_template_kwargs or {}, self._date)
        max_length = min(self.max_length, getattr(model, "max_positions", None) or self.max_length)
        settings = Settings(max_length, self.train_on, self.columns, self.on_bad_row)
        vocabulary = encoder.vocabulary_digest()
        key = [vocabulary, encoder.rules_digest()]
        try:
            parts = {name: prepare(found, encoder, template, settings, key) for name, found in self._sources().items()}
        except NothingFitsError as error:
            if max_length < self.max_length:
                raise UserError(f"{error} That needs another model: this one has {max_length} positions.") from None
            raise
        largest = max(part.store.report["largest_id"] for part in parts.values())
        if largest >= (getattr(model, "vocab_size", None) or largest + 1):
            raise UserError(
                f"The data holds token id {largest}, but the model's vocabulary has {model.vocab_size} tokens. "
                "Is this the model's own tokenizer?"
            )
        train, val = (parts[name].store if name in parts else None for name in ("train", "val"))
        if train and not val:
            held = held_out(
                train.column("prompt"), train.column("row"), self.val_fraction, self.max_val_rows, self.seed
            )
            train, val = train.where(~held), train.where(held)
        self._corpus = corpus = Corpus(encoder, tokenizer is None, template, settings, vocabulary, parts, train, val)
        self._check_resume()
        for warning in self._warnings(corpus):
            if warning not in self._warned and (self.trainer is None or self.trainer.is_global_zero):
                self._warned.add(warning)
                _log.warning(warning)
        return corpus

    def train_dataloader(self) -> PackedLoader:
        examples = self._ready().train
        if examples is None:
            raise UserError(_NO_TRAIN)
        return self._loader(examples, training=True)

    def val_dataloader(self) -> PackedLoader | list[PackedLoader]:
        examples = self._ready().val
        return self._loader(examples, training=False) if examples else []

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """A module that sets `takes_host_batches` plans its passes on the host, and sends the device only those."""
        module = self.trainer.lightning_module if self.trainer else None
        if getattr(module, "takes_host_batches", False):
            return batch
        if module is None:
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        return module.transfer_batch_to_device(batch, device, dataloader_idx)  # Lightning skips it for this hook

    def describe(self) -> dict[str, Any]:
        """Counts and settings, ready for JSON. It holds no text of any row."""
        return self._ready().describe()

    def export_tokenizer(self) -> Any | None:
        """A copy of the tokenizer with the chat template that was trained with; None when training on bytes."""
        corpus = self._ready()
        if corpus.on_bytes:
            return None
        tokenizer = copy.deepcopy(corpus.encoder.tokenizer)
        tokenizer.chat_template = corpus.template.source
        return tokenizer

    def state_dict(self) -> dict[str, Any]:
        corpus = self._ready()
        settings = {"chat_template_kwargs": json.dumps(self.chat_template_kwargs or {}, sort_keys=True)}
        split = {} if "val" in corpus.parts else {"val_fraction": self.val_fraction, "max_val_rows": self.max_val_rows}
        return {"date": self._date.isoformat(), **fingerprint(corpus, {**settings, **split, "seed": self.seed})}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the run's date again and, where a fit is resumed, refuse other data."""
        self._date = date.fromisoformat(state_dict["date"])
        self._resumed = state_dict if self.trainer is None or self.trainer.state.fn == "fit" else None
        if self._corpus is not None and self._corpus.template.date not in (None, state_dict["date"]):
            self.setup()
        elif self._corpus is not None:
            self._check_resume()

    def _check_resume(self) -> None:
        saved, self._resumed = self._resumed, None
        if saved is not None:
            check_resume(saved, self.state_dict(), self._ready())

    def _ready(self) -> Corpus:
        return self._corpus or self.prepare_for(self.trainer.lightning_module if self.trainer else None)

    def _sources(self) -> dict[str, Sources]:
        known = partial(is_known, columns=self.columns)
        given = {"train": self.train, "val": self.val}
        return {
            name: find_sources(data, name, known, self.encoding) for name, data in given.items() if data is not None
        }

    def _find_tokenizer(self, model: Any) -> Any | None:
        """None where the model opts in to bytes."""
        if isinstance(self.tokenizer, str | os.PathLike):
            if (tokenizer := ModelSource(os.fspath(self.tokenizer)).tokenizer()) is None:
                raise UserError(f"There is no tokenizer in {self.tokenizer}.")
            return tokenizer
        tokenizer = getattr(model, "tokenizer", None) if self.tokenizer is None else self.tokenizer
        if tokenizer is not None:
            return tokenizer
        if model is None:
            raise UserError("With no Trainer to take it from, InstructionDataModule needs tokenizer=.")
        if not getattr(model, "train_on_bytes", False):
            raise UserError(
                "The model has no tokenizer. Pass --data.tokenizer, or give the module train_on_bytes=True to train on "
                "UTF-8 bytes, which would ruin a pretrained model."
            )
        return None

    def _loader(self, examples: Any, *, training: bool) -> PackedLoader:
        return PackedLoader(
            examples,
            batch_size=self.batch_size,
            trainer=self.trainer,
            training=training,
            shuffle=training and self.shuffle,
            seed=self.seed,
            num_workers=self.num_workers,
        )

    def _warnings(self, corpus: Corpus) -> Iterator[str]:
        limit = corpus.settings.max_length
        reports = [part.store.report for part in corpus.parts.values()]
        too_long = any(report["counts"].keys() & {"cut", "dropped"} for report in reports)
        if limit < self.max_length and (too_long or corpus.describe()["longest"] == limit):
            yield f"The model has {limit} positions, so max_length is {limit} and not {self.max_length}."
        yield from corpus.warnings()
        if not corpus.val and self.val_fraction and self.max_val_rows:
            yield "There are too few different prompts to hold any out, so there is no validation."
