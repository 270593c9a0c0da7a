"""The one pass over the sources that checks, renders and tokenizes every row."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from rich.console import Console
from rich.progress import Progress, TextColumn

from lightning_lora._chat.messages import Chat
from lightning_lora._chat.render import Renderer, Rendering, TrainOn
from lightning_lora._chat.template import Template
from lightning_lora._chat.tokenizer import Encoder
from lightning_lora._chat.values import BadRowError, text_of
from lightning_lora.data._formats.columns import Columns
from lightning_lora.data._formats.convert import RowReader
from lightning_lora.data._readers.rows import Passage, RawRow
from lightning_lora.data._readers.sources import Sources
from lightning_lora.data._readers.text import pieces_of
from lightning_lora.data._tokens.examples import Example, Windows, chat_examples
from lightning_lora.data._tokens.store import StoreWriter, short_hash
from lightning_lora.errors import UserError

_BATCH_CHARACTERS = 1 << 18
_LISTED = 1000  # rows kept by name for each kind of event


class NothingFitsError(UserError):
    """`max_length` leaves nothing to learn from any row."""


@dataclass(frozen=True)
class Settings:
    """All that decides the tokens of a source, beside the tokenizer and the template."""

    max_length: int
    train_on: TrainOn
    columns: Columns | None
    on_bad_row: Literal["error", "skip"]


@dataclass
class _Ready:
    """A row whose text waits to be tokenized with others."""

    row: int
    source: int
    number: int
    prompt: int | None = None  # None for a text file, whose windows are split one by one
    content: int = 0
    renderings: list[Rendering] = field(default_factory=list)
    passages: list[Passage] = field(default_factory=list)
    events: set[str] = field(default_factory=set)


class Builder:
    def __init__(self, sources: Sources, encoder: Encoder, template: Template, settings: Settings) -> None:
        self._sources = sources
        self._encoder = encoder
        self._template = template
        self._settings = settings
        self._windows = Windows(encoder, settings.max_length)
        self._rows = 0
        self._formats: Counter[str] = Counter()
        self._unused: dict[str, None] = {}
        self._counts: Counter[str] = Counter()
        self._listed: dict[str, list[tuple[int, int, str]]] = {}
        self._stops: set[int] = set()
        self._largest_id = 0
        self._needs: list[int] = []

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self._template, self._encoder, self._settings.train_on, self._settings.max_length)

    def build(self, folder: Path) -> None:
        console = Console(stderr=True)
        label = TextColumn("{task.description}", markup=False)
        progress = Progress(
            label,
            *Progress.get_default_columns()[1:],
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        with StoreWriter(folder) as writer, progress:
            task = progress.add_task("Preparing the data", total=len(self._sources.found))
            for batch in self._batches():
                self._write(batch, writer)
                progress.update(task, completed=sum(source.done for source in self._sources.found))
            if not writer.examples:
                raise (NothingFitsError if self._counts["dropped"] else UserError)(self._why_empty())
            writer.finish(self._report())

    def _batches(self) -> Iterator[list[_Ready]]:
        batch, size = [], 0
        for index, source in enumerate(self._sources.found):
            reader, rows_before = RowReader(self._settings.columns), self._rows
            for row in reader.unwrapped(source.rows()):
                self._rows += row.value.first if isinstance(row.value, Passage) else 1
                ready = _Ready(self._rows - 1, index, row.number)
                try:
                    self._fill(ready, row, reader)
                except BadRowError as error:
                    if self._settings.on_bad_row == "error" or isinstance(row.value, Passage):
                        way_out = "" if source.kind == "text" else "\nFix the row, or pass --data.on_bad_row skip."
                        raise UserError(f"{source.place(row.number)}: {error}.{way_out}") from None
                    self._note("skipped", ready, str(error))
                    continue
                batch.append(ready)
                size += sum(len(text) for text, _ in ready.renderings) + sum(
                    len(piece.text) for piece in ready.passages
                )
                if size > _BATCH_CHARACTERS:
                    yield batch
                    batch, size = [], 0
            if self._rows == rows_before:
                raise UserError(f"{source.name} has no rows.")
            self._formats += reader.formats
            self._unused |= reader.unused
        yield batch

    def _fill(self, ready: _Ready, row: RawRow, reader: RowReader) -> None:
        if isinstance(row.value, Passage):
            if self._settings.columns:
                raise BadRowError("this is plain text, with no header that has the columns of --data.columns")
            text_of(row.value.text, "the text from here on")
            ready.passages = [row.value]
            self._formats["text"] += row.value.first
            return
        content = reader.read(row.value)
        ready.content = short_hash(ascii(content).encode())
        if isinstance(content, str):
            _check_spelling(content, ready.events)
            ready.prompt, ready.passages = ready.content, list(pieces_of(content))
            return
        ready.prompt = _prompt_hash(content[0])
        for chat in content:
            words = "\n".join(message["content"] for message in chat.messages)
            _check_spelling(words, ready.events)
            if self._encoder.control_tokens.search(words):
                ready.events.add("control_tokens")
            ready.renderings += self._renderer.render(chat, ready.events)

    def _write(self, batch: list[_Ready], writer: StoreWriter) -> None:
        renderings = [rendering for ready in batch for rendering in ready.renderings]
        everything = self._settings.train_on == "all"
        chats = iter(chat_examples(self._encoder, renderings, self._settings.max_length, everything))
        for ready in batch:
            examples = [next(chats) for _ in ready.renderings]
            for passage in ready.passages:
                examples += self._windows.add(passage, self._encoder.ids(passage.text))
            kept = [example for example in examples if example.spans]
            if not kept and ready.prompt is not None:
                ready.events = {"dropped"}
                self._needs = sorted([*self._needs, *(example.needs for example in examples[:1])])[-1:]
            elif any(example.cut for example in examples):
                ready.events.add("cut")
            for event in ready.events:
                self._note(event, ready)
            for example in kept:
                self._add(example, ready, writer)

    def _add(self, example: Example, ready: _Ready, writer: StoreWriter) -> None:
        prompt = short_hash(ascii(example.ids).encode()) if ready.prompt is None else ready.prompt
        writer.add(example.ids, example.spans, (ready.row, ready.source, ready.number, prompt, ready.content or prompt))
        self._stops.update(self._encoder.added_ids.intersection(example.stops))
        self._largest_id = max(self._largest_id, max(example.ids))

    def _note(self, event: str, ready: _Ready, reason: str = "") -> None:
        self._counts[event] += 1
        if self._counts[event] <= _LISTED:
            self._listed.setdefault(event, []).append((ready.source, ready.number, reason))

    def _why_empty(self) -> str:
        if self._counts["dropped"]:
            return (
                f"Nothing is left to learn from {self._sources.name}: in every row the answer starts beyond "
                f"max_length ({self._settings.max_length} tokens). Raise --data.max_length"
                + (f" to {self._needs[0]} or more." if self._needs else ".")
            )
        if not self._counts["skipped"]:
            return f"{self._sources.name} has too little text to learn from."
        source, number, reason = self._listed["skipped"][0]
        return f"Every row is bad. The first is {self._sources.found[source].place(number)}: {reason}."

    def _report(self) -> dict[str, Any]:
        has_chats = self._formats.keys() != {"text"} and "text" not in (self._settings.columns or {})
        return {
            "rows": self._rows,
            "formats": dict(self._formats.most_common()),
            "unused_columns": list(self._unused)[:30],
            "counts": self._counts,
            "listed": self._listed,
            "stop": self._renderer.ending.stop if has_chats else None,
            "stop_token_ids": sorted(self._stops),
            "largest_id": self._largest_id,
        }


def _check_spelling(text: str, events: set[str]) -> None:
    if not text.isascii() and ("\xa0" in text or not unicodedata.is_normalized("NFC", text)):
        events.add("unusual_spelling")


def _prompt_hash(chat: Chat) -> int:
    """Of the user's words before the first learned answer, whatever their case and spacing."""
    first = next(index for index, message in enumerate(chat.messages) if index and message.get("weight"))
    before = chat.messages[:first]
    said = [message for message in before if message["role"] == "user"] or before
    return short_hash(" ".join(" ".join(message["content"] for message in said).casefold().split()).encode())
