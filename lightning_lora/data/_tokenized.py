"""The examples of one split, and what became of its rows."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from lightning_lora._chat.image_format import ImageFormat
from lightning_lora._chat.render import ChatRenderer
from lightning_lora._system.spelling import setting
from lightning_lora.data._readers.entries import Entry
from lightning_lora.data._readers.sources import Sources
from lightning_lora.data._tokens.build import MAX_LISTED, Builder, TokenSettings
from lightning_lora.data._tokens.cache import Store, cached_store, digest_of

_MAX_LOGGED = 20


def event_wordings() -> dict[str, str]:
    """What can happen to a row, as worded after "3 of 10 rows:". The keys are JSON keys of `describe()`."""
    return {
        "skipped": "skipped as bad",
        "dropped": "dropped, with nothing to learn within max_length",
        "identical": "dropped, as the chosen and the rejected answer are the same",
        "identical_when_cut": "dropped, as the chosen and the rejected answer differ only beyond max_length",
        "unwanted": (
            "left out, as a false label or a flag such as weight or loss marks them as not to be learned. "
            "If that column "
            f"means something else, pass {setting('data.columns', {'label': None})}. "
            f"To learn from labels, pass {setting('model.objective', 'kto')}"
        ),
        "unused_preference": (
            "trained on their ordinary answer. To learn from their chosen and rejected answers, "
            f"pass {setting('model.objective', 'dpo')}"
        ),
        "no_prompt": "read as plain text, with no chat template, as they have no prompt apart from their two texts",
        "prompt_repeated": "trained without the copy of the prompt with which both answers begin",
        "no_instruction": "trained on their input alone, as their instruction is empty",
        "no_system": f"trained without {setting('data.system')}, as they are plain text or tokens",
        "cut": "cut at max_length",
        "repeated": "the same as an earlier row, and kept",
        "split_by_turn": "made into one example for each assistant turn, as the template shows old turns differently",
        "folded": "given their system prompt inside a user turn, as the template has no place for it",
        "joined": "given one turn where a speaker has several in a row, as the template needs",
        "unprompted": "opened by the assistant, and that first turn is not learned",
        "unusual_spelling": "written with no-break spaces or detached accents, which give other tokens than typed text",
        "control_tokens": "written with a special token in their text, which the model will read as that token",
    }


class TokenizedData:
    """The examples of the `train`, `val` or `test` argument."""

    def __init__(self, sources: Sources, renderer: ChatRenderer, settings: TokenSettings) -> None:
        """Tokenizes the sources, or finds them in the cache."""
        content = [source.digest() for source in sources.found]
        encoder, template = renderer.encoder, renderer.template
        readers = [(source.kind, source.encoding) for source in sources.found]
        tokenizer = [encoder.vocabulary_digest, encoder.rules_digest]
        key = [content, readers, tokenizer, template.source, template.arguments, template.date, asdict(settings)]
        drawing = [one.max_rows and (one.max_rows, one.name, one.takes_first_rows) for one in sources.entries]
        key.append(json.dumps([drawing, [(one.columns, one.system) for one in sources.entries]]))
        if renderer.images is not None:
            key.append([asdict(renderer.images.given), [os.path.abspath(source.folder) for source in sources.found]])
        if settings.needs.prompts:  # each is stored with its place
            key.append([source.name for source in sources.found])
        self.sources = sources
        self._images = renderer.images
        self.content_digest = digest_of(content)
        self.store = cached_store(key, Builder(sources, renderer, settings).build)

    @property
    def entries(self) -> list[Entry]:
        return self.sources.distinct_entries

    @property
    def image_format(self) -> ImageFormat | None:
        return self._images.format if self._images is not None and self.store.report.images else None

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

    def system_counts(self) -> list[Counter[str]]:
        """For each of `entries`, how many chats have each system prompt."""
        counts = {entry.name: Counter[str]() for entry in self.entries}
        for source, own in self.store.report.systems.items():
            counts[self.sources.entries[int(source)].name].update(own)
        return list(counts.values())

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
        yield from self.sources.notes
        present = set(self.entry_indices(self.store).tolist())
        for entry in (entry for index, entry in enumerate(self.entries) if index not in present):
            yield f"The entry {entry.name} gave no example."
        for event, wording in event_wordings().items():
            if event == "repeated" or not self.count(event):
                continue
            summary = f"{self.count(event):,} of {self.store.report.rows:,} rows: {wording}."
            listed = self.listed(event)
            if event == "skipped":
                lines = [f"  {place}: {reason}." for place, reason in listed[:20]]
                yield "\n".join([summary, *lines, *(["  ..."] if len(listed) > 20 else [])])
            else:
                yield f"{summary} The first is {listed[0][0]}."

    def _repeats(self) -> np.ndarray:
        """The index of the first example of each row that equals an earlier row."""
        _, firsts = np.unique(self.store.column("row"), return_index=True)
        _, originals = np.unique(self.store.column("content")[firsts], return_index=True)
        return np.delete(firsts, originals)
