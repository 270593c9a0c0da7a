"""A run's training and validation examples: their split, summary, warnings and checkpoint fingerprint."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_lora._chat.render import ChatRenderer
from lightning_lora._system.types import Checkpoint, Json
from lightning_lora.data._readers.entries import Entry
from lightning_lora.data._readers.sources import Sources
from lightning_lora.data._readers.text import GUESSED_ENCODING
from lightning_lora.data._split import Mix
from lightning_lora.data._tokens.build import MAX_LISTED, Builder, TokenSettings
from lightning_lora.data._tokens.cache import Store, cached_store, digest_of
from lightning_lora.errors import UserError, refuse_changes

# What can happen to a row, and how it is worded after "3 of 10 rows:". The keys are JSON keys of `describe()`.
EVENTS = {
    "skipped": "skipped as bad",
    "dropped": "dropped, with nothing to learn within max_length",
    "identical": "dropped, as the chosen and the rejected answer are the same",
    "identical_when_cut": "dropped, as the chosen and the rejected answer differ only beyond max_length",
    "unwanted": (
        "left out, as a false label or a flag such as weight or loss marks them as not to be learned. If that column "
        'means something else, add "label": null to --data.columns. To learn from labels, pass --model.objective kto'
    ),
    "unused_preference": (
        "trained on their ordinary answer. To learn from their chosen and rejected answers, pass --model.objective dpo"
    ),
    "no_prompt": "read as plain text, with no chat template, as they have no prompt apart from their two texts",
    "prompt_repeated": "trained without the copy of the prompt with which both answers begin",
    "label_unclear": (
        "learned although their label is 0 or false, as it may be a class. If it marks answers not to learn, add "
        '"label": "label" to --data.columns; if not, "label": null'
    ),
    "no_instruction": "trained on their input alone, as their instruction is empty",
    "no_system": "trained without --data.system, as they are plain text or tokens",
    "cut": "cut at max_length",
    "repeated": "the same as an earlier row, and kept",
    "split_by_turn": "made into one example for each assistant turn, as the template shows old turns differently",
    "folded": "given their system prompt inside a user turn, as the template has no place for it",
    "joined": "given one turn where a speaker has several in a row, as the template needs",
    "unprompted": "opened by the assistant, and that first turn is not learned",
    "reasoning_left_out": "trained without their reasoning, which the template leaves out",
    "thinks_twice": "given two <think> blocks, as this template takes reasoning only from a reasoning_content field",
    "call_text_left_out": "trained without the text beside a tool call, which the template leaves out",
    "prompt_differs": (
        "trained without the end of the template's generation prompt, such as an open <think>, which its finished "
        "turns lack (chat_template_kwargs such as enable_thinking may make the two agree)"
    ),
    "unusual_spelling": "written with no-break spaces or detached accents, which give other tokens than typed text",
    "control_tokens": (
        "written with a special token in their text, which the model will read as that token. If a chat template was "
        "applied to that text, it now has two: take the first one's markers out of the file"
    ),
}
_MAX_LOGGED = 20
_ENTRIES_KEY = "the entries' settings"
_KIND_KEY, _SUPERVISED = "the objective's kind of data", "supervised"


class TokenizedData:
    """The examples of the `train`, `val` or `test` argument."""

    def __init__(self, sources: Sources, renderer: ChatRenderer, settings: TokenSettings) -> None:
        """Tokenizes the sources, or finds them in the cache."""
        content = [source.digest() for source in sources.found]
        self._encoder, template = renderer.encoder, renderer.template
        readers = [(source.kind, source.encoding) for source in sources.found]
        tokenizer = [self._encoder.vocabulary_digest, self._encoder.rules_digest]
        key = [content, readers, tokenizer, template.source, template.arguments, template.date, asdict(settings)]
        key.append(
            json.dumps([(one.columns, one.system, one.max_rows, one.max_rows and one.name) for one in sources.entries])
        )
        self.sources = sources
        self.content_digest = digest_of(content)
        self.store = cached_store(key, Builder(sources, renderer, settings).build)

    @property
    def entries(self) -> list[Entry]:
        return list({entry.name: entry for entry in self.sources.entries}.values())

    def entry_indices(self, examples: Store) -> np.ndarray:
        """For each of these examples of ours, its index in `entries`."""
        places = {entry.name: index for index, entry in enumerate(self.entries)}
        return np.array([places[entry.name] for entry in self.sources.entries])[examples.column("source")]

    def source_names(self, examples: Store) -> list[str] | None:
        """Each example's entry, or None where they are not measured apart: one alone, or a long list of shards."""
        entries = self.entries
        if len(entries) < 2 or (len(entries) > _MAX_LOGGED and not any(entry.has_settings for entry in entries)):
            return None
        return [entries[index].name for index in self.entry_indices(examples)]

    def place(self, source: int, number: int) -> str:
        return self.sources.found[source].place(number)

    def count(self, event: str) -> int:
        return len(self._repeats()) if event == "repeated" else self.store.report.counts.get(event, 0)

    def listed(self, event: str) -> list[tuple[str, str]]:
        """The place and the reason of the first rows with this event."""
        if event != "repeated":
            rows = self.store.report.listed.get(event, [])
            return [(self.place(source, number), reason) for source, number, reason in rows]
        sources, numbers = self.store.column("source"), self.store.column("number")
        return [(self.place(sources[index], numbers[index]), "") for index in self._repeats()[:MAX_LISTED]]

    def warnings(self) -> Iterator[str]:
        for source in self.sources.found:
            if source.encoding == GUESSED_ENCODING:
                yield f"{source.name} is not UTF-8, and was read as Windows-1252. If wrong, set --data.encoding."
        yield from self.sources.notes
        present = set(self.entry_indices(self.store).tolist())
        for entry in (entry for index, entry in enumerate(self.entries) if index not in present):
            yield f"The entry {entry.name} gave no example."
        for event, wording in EVENTS.items():
            if event == "repeated" or not self.count(event):
                continue
            summary = f"{self.count(event):,} of {self.store.report.rows:,} rows: {wording}."
            listed = self.listed(event)
            if event == "skipped":
                lines = [f"  {place}: {reason}." for place, reason in listed[:20]]
                yield "\n".join([summary, *lines, *(["  ..."] if len(listed) > 20 else [])])
            else:
                yield f"{summary} The first is {listed[0][0]}."
        stop = self.store.report.stop
        if stop == "":
            yield "The chat template ends an answer with no token, so the model will not learn to stop."
        elif stop is not None and stop not in self._encoder.added:
            yield f"The chat template ends an answer with {stop}, which is not a special token of this tokenizer."

    def _repeats(self) -> np.ndarray:
        """The index of the first example of each row that equals an earlier row."""
        _, firsts = np.unique(self.store.column("row"), return_index=True)
        _, originals = np.unique(self.store.column("content")[firsts], return_index=True)
        return np.delete(firsts, originals)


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
    system: str | None  # the data module's own
    arguments: Json  # the data module's, with which `evaluate` finds these rows again

    @cached_property
    def token_use(self) -> TokenUse:
        parts = self.parts | ({} if self.test is None else {"test": self.test})
        size = max(part.store.report.largest_id for part in parts.values()) + 1
        counts = {name: part.store.token_counts(size) for name, part in parts.items()}
        _, inputs, targets = counts.get("train", np.zeros((3, size), np.int64))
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
        lengths = measured.longest_rows()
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
            **({"test_examples": len(self.test.store)} if self.test else {}),
            "tokens": sum(int(measured.column(name).sum(dtype=np.int64)) for name in ("length", "rejected_length")),
            "supervised_tokens": int(measured.column("supervised").sum(dtype=np.int64)),
            "longest": max(int(part.store.longest_rows().max()) for part in parts),
            "median_length": int(np.median(lengths)),
            "max_length": self.settings.max_length,
            "train_on": self.settings.train_on,
            **self._describe_preferences(measured),
            **{event: sum(part.count(event) for part in parts) for event in EVENTS},
            "chat_template": template.name,
            "chat_template_kwargs": dict(template.arguments),
            "template_date": template.date,
            "stop_token_ids": sorted({token for report in reports for token in report.stop_token_ids}),
        }

    @cached_property
    def split_digest(self) -> str | None:
        """Of the set of prompts that are trained on."""
        if not self.train:
            return None
        return hashlib.sha256(np.unique(self.train.column("prompt")).tobytes()).hexdigest()[:16]

    def _describe_preferences(self, examples: Store) -> Json:
        if self.settings.preference == "labels":
            return {"preference": "labels", "undesirable": int(examples.column("undesirable").sum())}
        longest = max(part.store.report.longest_pair for part in self.parts.values())
        return {"preference": "pairs", "longest_pair": longest} if self.settings.preference else {}

    def _describe_entries(self) -> Json:
        """What `generate` needs in order to prompt as training did."""
        part = next(iter(self.parts.values()))
        entries, systems = part.entries, {entry.system for entry in part.entries}
        examples = self.train or part.store
        indices = part.entry_indices(examples)
        counts = np.bincount(indices, minlength=len(entries))
        visits = (
            counts if (mix := self.mix) is None else np.bincount(indices[mix.examples(0, 0)], minlength=len(entries))
        )
        system = entries[0].system if len(systems) == 1 else self.system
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
            labels = np.unique(self.train.column("undesirable"))
            if len(labels) == 1:
                yield f"Every answer in training is {'un' * int(labels[0])}desirable. KTO works best with both kinds."
        template = self.renderer.template
        for name in template.arguments:
            if not re.search(rf"\b{re.escape(name)}\b", template.text):
                yield f"chat_template_kwargs sets {name!r}, which the chat template never reads."
        for name, held in (("validation", self.val), ("test", self.test.store if self.test else None)):
            if self.train and held and (leaked := np.isin(held.column("prompt"), self.train.column("prompt")).sum()):
                yield (
                    f"{leaked:,} of {len(held):,} {name} examples have a prompt that is also trained on, "
                    f"so the {name} loss will be too optimistic."
                )

    def _entries_unlike_training(self) -> Iterator[str]:
        trained = [(one.columns, one.system) for one in self.parts["train"].entries] if self.train else []
        for part in filter(None, [self.parts.get("val"), self.test] if trained else []):
            for entry in part.entries:
                if not entry.has_settings and (entry.columns, entry.system) not in trained:
                    yield (
                        f"{entry.name} does not get the columns or the system prompt that the entries of train have. "
                        "To prompt it alike, give it as a mapping with the same settings."
                    )

    def fingerprint(self, more_settings: Json) -> Checkpoint:
        """Old checkpoints hold these keys, so none may change. A new key is ignored where a checkpoint lacks it."""
        settings = {
            **{f"the content of {name}": part.content_digest[:16] for name, part in self.parts.items()},
            "val": "given" if "val" in self.parts else "held out",
            "the tokenizer": self.renderer.encoder.vocabulary_digest[:16],
            "the chat template": digest_of(self.renderer.template.source)[:16],
            "max_length": self.settings.max_length,
            "train_on": self.settings.train_on,
            _ENTRIES_KEY: json.dumps(self._entry_settings()),
            "on_bad_row": self.settings.on_bad_row,
            _KIND_KEY: self.settings.preference or _SUPERVISED,
            **more_settings,
        }
        tokens = digest_of([part.store.report.digest for part in self.parts.values()])[:16]
        return json.loads(json.dumps({"settings": settings, "tokens": tokens}))  # plain types only

    def _entry_settings(self) -> list[Json]:
        own = [entry for part in self.parts.values() for entry in part.entries if entry.has_settings]
        names = ("columns", "system", "max_rows")
        return [{"weight": float(one.weight)} | {name: getattr(one, name) for name in names} for one in own]

    def check_resume(self, saved: Checkpoint, now: Checkpoint) -> None:
        """Compare two fingerprints, and refuse a resume that would see other batches."""
        files = {f"the content of {name}": part.sources.name for name, part in self.parts.items()}

        def with_file_names(settings: Json) -> Json:
            return {f"{key} ({files[key]})" if key in files else key: value for key, value in settings.items()}

        before = {_ENTRIES_KEY: "[]", _KIND_KEY: _SUPERVISED} | saved["settings"]
        refuse_changes(with_file_names(before), with_file_names(now["settings"]))
        if saved["tokens"] != now["tokens"]:
            raise UserError(
                f"Cannot resume from this checkpoint: {', '.join(files.values())} now gives other tokens, because the "
                "tokenizer's rules, the encoding or a library changed. Change it back, or start a new run."
            )
