"""A run's training and validation examples: their split, summary, records and warnings."""

import copy
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._chat.prompter import Prompter
from lightning_lora._chat.render import ChatRenderer
from lightning_lora._context import DESIRABLE
from lightning_lora._stored.adapter_record import AnswerForm, DataSummary
from lightning_lora._stored.run_record import (
    DataRecords,
    EarlierStage,
    History,
    PromptSet,
    RowSettings,
    RunRecord,
    Split,
)
from lightning_lora._system.types import Json
from lightning_lora.data._answer_form import answer_form
from lightning_lora.data._labels import labels_of
from lightning_lora.data._prompt_format import prompt_format
from lightning_lora.data._split import Mix
from lightning_lora.data._tokenized import TokenizedData, event_wordings
from lightning_lora.data._tokens.build import TokenSettings
from lightning_lora.data._tokens.cache import FEW_SYSTEMS, Store


class TokenUse(NamedTuple):
    """Counts by token id."""

    anywhere: np.ndarray  # in any part of the data
    inputs: np.ndarray  # before another token, in the training data
    targets: np.ndarray  # with loss, in the training data
    stops: list[int]  # the ids that end its answers


@dataclass
class Corpus:
    renderer: ChatRenderer
    on_bytes: bool
    settings: TokenSettings
    parts: dict[str, TokenizedData]  # by argument: "train", "val" or both, or else "test"
    train: Store | None
    val: Store | None
    test: TokenizedData | None
    rows: RowSettings
    earlier: EarlierStage | None

    def __post_init__(self) -> None:
        """A loss on prompts that are trained on would be too low, so they are left out, unless no other is left."""
        self.test_examples = None if self.test is None else self.test.store
        self._seen_notes: list[str] = []
        if self.train and self.val and "val" in self.parts:
            self.val = self._without_seen(self.val, "validation")
        if self.train and self.test_examples:
            self.test_examples = self._without_seen(self.test_examples, "test")

    @cached_property
    def prompt_format(self) -> PromptFormat:
        format = prompt_format(next(iter(self.parts.values())), self.renderer.template, self.rows.system)
        images = (part.image_format for part in (*self.parts.values(), self.test) if part is not None)
        before = None if self.earlier is None else self.earlier.prompt.images  # a stage on text keeps it
        return replace(format, images=next(filter(None, images), before))

    @cached_property
    def label_count(self) -> int:
        """0 where the answers are no labels."""
        labels = None if self.settings.preference else labels_of(next(iter(self.parts.values())).store)
        return 0 if labels is None else len(np.unique(labels))

    @property
    def has_labels(self) -> bool:
        return bool(self.label_count)

    @cached_property
    def answer_form(self) -> AnswerForm | None:
        if self.settings.preference or self.settings.needs.prompts or self.settings.train_on == "all":
            return None
        prompter = Prompter(None if self.on_bytes else self.renderer.encoder.tokenizer, self.prompt_format)
        prompter.renderer = self.renderer
        prompter.raw = self.prompt_format.is_text  # the template may not be the tokenizer's own
        return answer_form(next(iter(self.parts.values())), prompter)

    @cached_property
    def trained_prompts(self) -> PromptSet:
        if not self.train:
            return PromptSet()
        systems = sum(self.parts["train"].system_counts(), Counter[str]())
        return PromptSet.of(self.train.prompt_keys()["with_system" if len(systems) > FEW_SYSTEMS else "plain"])

    @cached_property
    def split(self) -> Split:
        described = self.describe()
        counts = {name: described.get(name, 0) for name in ("train_examples", "val_examples", "test_examples")}
        tokens = {name: described[name] for name in ("tokens", "supervised_tokens")}
        return Split(**counts, **tokens, digest=_prompts_digest(self.train) if self.train else None)

    @cached_property
    def validation_digest(self) -> str | None:
        """Of its rows' content, whatever the model."""
        return hashlib.sha256(np.unique(self.val.column("content")).tobytes()).hexdigest()[:16] if self.val else None

    @cached_property
    def _summary(self) -> DataSummary:
        whole = next(iter(self.parts.values())).store
        return DataSummary(
            examples=len(self.train or ()),
            preference=self.settings.preference,
            max_length=self.settings.max_length,
            truncates=self.settings.truncates,
            train_on=self.settings.train_on,
            longest=self.describe()["longest"],
            digest=_prompts_digest(whole),
            answers=self.answer_form,
            prompts=self.settings.needs.prompts,
        )

    def tokenizer_view(self) -> PreTrainedTokenizerBase | None:
        """With the chat template of training. It shares the original's vocabulary, so it must not be changed."""
        if self.on_bytes:
            return None
        tokenizer = copy.copy(self.renderer.encoder.tokenizer)
        tokenizer.chat_template = self.renderer.template.source
        return tokenizer

    def records(self, history: History) -> DataRecords:
        run = RunRecord(
            rows=self.rows,
            split=self.split,
            held_out=PromptSet.of(self.val.column("prompt") if self.val and "val" not in self.parts else []),
            trained_prompts=self.trained_prompts | history.trained_prompts,
            earlier=self.earlier,
            earlier_adapter=history.adapter,
        )
        summary = self._summary
        before = history.started_from.summary
        if before and (self.settings.preference or summary.prompts):  # it goes on with the same task
            summary = replace(summary, answers=before.answers)
        return DataRecords(self.prompt_format, summary, run)

    def seen_examples(self, examples: Store, earlier: PromptSet) -> np.ndarray:
        """A mask of those whose row has only prompts that are trained on, in this run or in an `earlier` one."""
        keys, rows = examples.prompt_keys(), examples.column("row")
        trained = self.trained_prompts | earlier
        is_new = ~(trained.contains(keys["plain"]) | trained.contains(keys["with_system"]))
        is_known_text = np.isin(examples.column("prompt"), self.train.column("prompt") if self.train else [])
        return np.where(np.isin(rows, keys["row"]), ~np.isin(rows, keys["row"][is_new]), is_known_text)

    def _without_seen(self, examples: Store, name: str) -> Store:
        seen = self.seen_examples(examples, PromptSet())
        if seen.all():
            self._seen_notes.append(
                f"All {len(examples):,} {name} examples have a prompt that is also trained on, "
                f"so the {name} loss says nothing of new prompts."
            )
        elif seen.any():
            self._seen_notes.append(
                f"{seen.sum():,} of {len(examples):,} {name} examples have a prompt that is also trained on, "
                f"and are left out of the {name} loss."
            )
            return examples.split(seen)[0]
        return examples

    @cached_property
    def token_use(self) -> TokenUse:
        parts = self.parts | ({} if self.test is None else {"test": self.test})
        size = max(part.store.report.largest_id for part in parts.values()) + 1
        counts = {name: part.store.token_counts(size) for name, part in parts.items()}
        _, inputs, targets = counts.get("train", np.zeros((3, size), np.int64))
        if self.prompt_format.images and self.renderer.images:  # their rows are never read
            inputs[self.renderer.images.placeholder :][:1] = 0
            targets[self.renderer.images.placeholder :][:1] = 0
        stops = self.train.report.stop_token_ids if self.train else []
        return TokenUse(np.sum([part[0] for part in counts.values()], axis=0), inputs, targets, stops)

    @property
    def mix(self) -> Mix | None:
        weights = [entry.weight for entry in self.parts["train"].entries] if self.train else []
        if self.train is None or set(weights) <= {1}:
            return None
        return Mix(self.parts["train"].entry_indices(self.train), weights)

    def describe(self) -> Json:
        parts = list(self.parts.values())
        reports = [part.store.report for part in parts]
        template = self.renderer.template
        formats = sum((Counter(report.formats) for report in reports), Counter())
        measured = self.train or parts[0].store
        lengths = measured.column("longest")
        return {
            "format": ", ".join(name for name, _ in formats.most_common()),
            "files": [
                {"name": source.name, "kind": source.kind, "split": split}
                for split, part in (self.parts | ({"test": self.test} if self.test else {})).items()
                for source in part.sources.found
            ],
            **self._describe_entries(),
            "unused_columns": list(dict.fromkeys(name for report in reports for name in [*report.unused_columns][:30])),
            "rows": sum(report.rows for report in reports),
            "train_examples": len(self.train or ()),
            "val_examples": len(self.val or ()),
            **({"test_examples": len(self.test_examples)} if self.test_examples else {}),
            "tokens": int(measured.column("tokens").sum(dtype=np.int64)),
            "supervised_tokens": int(measured.column("supervised").sum(dtype=np.int64)),
            "longest": max(int(part.store.column("longest").max()) for part in parts),
            "median_length": int(np.median(lengths)),
            "max_length": self.settings.max_length,
            "train_on": self.settings.train_on,
            **self._preference_counts,
            **self._describe_images(),
            **({"prompts": True} if self.settings.needs.prompts else {}),
            **{event: sum(part.count(event) for part in parts) for event in event_wordings()},
            "chat_template": template.name,
            "chat_template_kwargs": dict(template.arguments),
            "template_date": template.date,
            "stop_token_ids": sorted({token for report in reports for token in report.stop_token_ids}),
        }

    def largest_example(self, *, shares_prefixes: bool) -> int:
        """The most tokens that cannot be split into passes."""
        stores = [part.store for part in self.parts.values()]
        if shares_prefixes and (shared := max(store.report.longest_group for store in stores)):
            return shared
        return max(int((store.column("longest") * store.column("count")).max()) for store in stores)

    @cached_property
    def _preference_counts(self) -> Json:
        if self.settings.preference == "labels":
            examples = self.train or next(iter(self.parts.values())).store
            return {"preference": "labels", "undesirable": examples.extra(DESIRABLE).count(False)}
        if self.settings.preference == "pairs":
            return {"preference": "pairs", "longest_pair": self.largest_example(shares_prefixes=True)}
        return {}

    def _describe_images(self) -> Json:
        format = self.prompt_format.images
        count = sum(part.store.report.images for part in self.parts.values())
        return {} if format is None or not count else {"images": count, "image_size": format.size}

    def _describe_entries(self) -> Json:
        """With the settings as they were given, and so with no system prompt that comes from the rows."""
        part = next(iter(self.parts.values()))
        entries, systems = part.entries, {entry.system for entry in part.entries}
        examples = self.train or part.store
        indices = part.entry_indices(examples)
        counts = np.bincount(indices, minlength=len(entries))
        visits = (
            counts if (mix := self.mix) is None else np.bincount(indices[mix.examples(0, 0)], minlength=len(entries))
        )
        system = entries[0].system if len(systems) == 1 else self.rows.system
        described: Json = {"system": system} if system else {}
        if any(entry.has_settings or entry.columns for entry in entries):
            described["sources"] = [
                {"name": one.name, "columns": one.columns, "system": one.system, "examples": count, "per_epoch": visit}
                for one, count, visit in zip(entries, counts.tolist(), visits.tolist(), strict=True)
            ]
        return json.loads(json.dumps(described))

    def warnings(self) -> Iterator[str]:
        for part in dict.fromkeys(filter(None, [*self.parts.values(), self.test])):
            yield from part.warnings()
        yield from self._entries_unlike_training()
        if self.settings.preference == "labels" and self.train:
            undesirable = self._preference_counts["undesirable"]
            if undesirable in (0, len(self.train)):
                verdict = "undesirable" if undesirable else "desirable"
                yield f"Every answer in training is {verdict}. KTO works best with both kinds."
        template = self.renderer.template
        for name in template.arguments:
            if not re.search(rf"\b{re.escape(name)}\b", template.text):
                yield f"chat_template_kwargs sets {name!r}, which the chat template never reads."
        yield from self._seen_notes

    def _entries_unlike_training(self) -> Iterator[str]:
        for part in filter(None, [self.parts.get("val"), self.test] if self.prompt_format.needs_system else []):
            for entry, systems in zip(part.entries, part.system_counts(), strict=True):
                if systems[""] and not entry.has_settings:
                    yield (
                        f"{entry.name} has no system prompt, and each entry of train has its own. "
                        "To prompt it alike, give it as a mapping with one of those."
                    )


def _prompts_digest(examples: Store) -> str:
    return hashlib.sha256(np.unique(examples.column("prompt")).tobytes()).hexdigest()[:16]
