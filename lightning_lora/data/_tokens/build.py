"""The single pass over the sources that checks, renders and tokenizes every row."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.progress import Progress

from lightning_lora._chat.messages import Chat
from lightning_lora._chat.render import ChatRenderer, Rendering, TrainOn
from lightning_lora._chat.values import BadRowError, text_of
from lightning_lora.data._formats.convert import RowConverter
from lightning_lora.data._formats.row import Tokens
from lightning_lora.data._readers.entries import Entry
from lightning_lora.data._readers.rows import RawRow
from lightning_lora.data._readers.sources import Sources
from lightning_lora.data._readers.text import TextChunk, split_text
from lightning_lora.data._tokens.cache import BuildStats, StoreWriter, short_hash
from lightning_lora.data._tokens.examples import Example, TextWindows, chat_examples, token_example
from lightning_lora.errors import UserError

MAX_LISTED = 1000  # rows whose place is kept, for each event
_BATCH_CHARACTERS = 1 << 18
_ROWS_TRIED = 1000  # after a bad first row, to learn whether skipping would leave any


class NothingFitsError(UserError):
    """`max_length` leaves nothing to learn from any row."""


@dataclass(frozen=True)
class TokenSettings:
    """What decides a source's tokens, apart from the tokenizer and the template."""

    max_length: int
    train_on: TrainOn
    on_bad_row: Literal["error", "skip"]
    first_rules: bool = False  # of reading, which a resumed run may have begun under


@dataclass
class _RenderedRow:
    """A row's text, waiting to be tokenized in a batch."""

    row: int
    source: int
    number: int
    prompt_hash: int | None = None  # None for a text file, which is split for validation by window
    content_hash: int = 0
    renderings: list[Rendering] = field(default_factory=list)
    chunks: list[TextChunk] = field(default_factory=list)
    tokens: Tokens | None = None
    events: set[str] = field(default_factory=set)


class Builder:
    def __init__(self, sources: Sources, renderer: ChatRenderer, settings: TokenSettings) -> None:
        self._sources, self._settings = sources, settings
        self._renderer, self._encoder = renderer, renderer.encoder
        self._windows = TextWindows(self._encoder, settings.max_length, () if settings.first_rules else renderer.stops)
        self._report = BuildStats()
        self._needed_length = 0  # with which no row would be dropped

    def build(self, folder: Path) -> None:
        console = Console(stderr=True)
        progress = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
        with StoreWriter(folder) as writer, progress:
            task = progress.add_task("Preparing the data", total=len(self._sources.found))
            for batch in _batches(self._rendered_rows()):
                self._write(batch, writer)
                progress.update(task, completed=sum(source.progress for source in self._sources.found))
            if not writer.tokens:
                raise self._no_examples_error()
            writer.finish(self._report)

    def _rendered_rows(self) -> Iterator[_RenderedRow]:
        report, left = self._report, {entry.name: entry.max_rows for entry in self._sources.entries}
        for index, (source, entry) in enumerate(zip(self._sources.found, self._sources.entries, strict=True)):
            if (room := left[entry.name]) == 0:
                continue
            converter = RowConverter(entry.columns, entry.system, first_rules=self._settings.first_rules)
            rows = converter.rows_of(source.rows(), room, is_text=source.kind == "text")
            rows_before, has_good_row = report.rows, False
            for number, value in rows:
                if not isinstance(value, TextChunk) or value.first:
                    report.rows += 1
                row = _RenderedRow(report.rows - 1, index, number)
                try:
                    self._render(row, value, converter, entry)
                    has_good_row = True
                    yield row
                except BadRowError as error:
                    problem = f"{source.place(number)}: {error}."
                    if source.kind == "text":
                        raise UserError(problem) from None
                    if self._settings.on_bad_row == "error":
                        may_skip = has_good_row or self._has_good_row(rows, converter, entry)
                        advice = "\nFix the row, or pass --data.on_bad_row skip." if may_skip else ""
                        raise UserError(problem + advice) from None
                    self._record("skipped", row, str(error))
            if report.rows == rows_before:
                raise UserError(f"{source.name} has no rows.")
            left[entry.name] = None if room is None else room - (report.rows - rows_before)
            report.formats = Counter(report.formats) + converter.format_counts
            report.unused_columns |= converter.unused_columns

    def _has_good_row(self, rows: Iterator[RawRow], converter: RowConverter, entry: Entry) -> bool:
        with suppress(UserError):
            for _, value in islice(rows, _ROWS_TRIED):
                with suppress(BadRowError):
                    self._render(row := _RenderedRow(0, 0, 0), value, converter, entry)
                    if "unwanted" not in row.events:
                        return True
        return False

    def _render(self, row: _RenderedRow, value: object, converter: RowConverter, entry: Entry) -> None:
        settings = self._settings
        if isinstance(value, TextChunk):
            if entry.columns:
                raise BadRowError("this is plain text, with no header that has the columns of --data.columns")
            text_of(value.text, "the text from here on")  # raises for an undecodable byte
            row.chunks = [value]
            converter.format_counts["text"] = 1
            return
        if (content := converter.convert_wanted(value, row.events)) is None:
            row.events.add("unwanted")
            return
        if entry.system and not isinstance(content, list):
            row.events.add("no_system")
        row.content_hash = short_hash(ascii(content))
        if isinstance(content, str):
            _check_spelling(content, row.events)
            row.prompt_hash, row.chunks = row.content_hash, list(split_text(content))
            return
        if isinstance(content, Tokens):
            prompt = content.ids[: content.has_loss.index(True)]
            row.prompt_hash, row.tokens = short_hash(ascii(prompt if prompt[1:] else content.ids)), content
            return
        row.prompt_hash = _prompt_hash(content[0])
        self._report.stop = self._renderer.ending.stop
        for chat in content if settings.first_rules else map(self._renderer.without_final_stops, content):
            text = "\n".join(message["content"] for message in chat.messages)
            _check_spelling(text, row.events)
            if self._encoder.control_tokens.search(text):
                row.events.add("control_tokens")
            row.renderings += self._renderer.render_examples(
                chat, settings.train_on, settings.max_length, row.events, first_rules=settings.first_rules
            )

    def _write(self, batch: list[_RenderedRow], writer: StoreWriter) -> None:
        renderings = [rendering for row in batch for rendering in row.renderings]
        chats = chat_examples(self._encoder, renderings, self._settings.max_length, self._settings.train_on)
        for row in batch:
            examples = [next(chats) for _ in row.renderings]
            if row.tokens:
                examples.append(token_example(row.tokens, self._settings.max_length, self._settings.train_on))
            for chunk in row.chunks:
                examples += self._windows.add(chunk)
            kept = [example for example in examples if example.spans]
            if not kept and row.prompt_hash is not None:
                row.events = {"dropped"}
                self._needed_length = max(self._needed_length, examples[0].needed_length if examples else 0)
            elif any(example.cut for example in examples):
                row.events.add("cut")
            for event in row.events:
                self._record(event, row)
            for example in kept:
                self._add(example, row, writer)

    def _add(self, example: Example, row: _RenderedRow, writer: StoreWriter) -> None:
        prompt = short_hash(ascii(example.ids)) if row.prompt_hash is None else row.prompt_hash
        writer.add(example.ids, example.spans, (row.row, row.source, row.number, prompt, row.content_hash or prompt))
        report = self._report
        report.stop_token_ids += self._encoder.added_ids.intersection(example.stops).difference(report.stop_token_ids)
        report.largest_id = max(report.largest_id, max(example.ids))

    def _record(self, event: str, row: _RenderedRow, reason: str = "") -> None:
        self._report.counts[event] += 1
        if self._report.counts[event] <= MAX_LISTED:
            self._report.listed.setdefault(event, []).append((row.source, row.number, reason))

    def _no_examples_error(self) -> UserError:
        if self._report.counts["dropped"]:
            target = f" to {self._needed_length} or more" if self._needed_length else ""
            return NothingFitsError(
                f"Nothing is left to learn from {self._sources.name}: in every row the answer starts beyond "
                f"max_length ({self._settings.max_length} tokens). Raise --data.max_length{target}."
            )
        if self._report.counts["unwanted"]:
            return UserError(f"Every usable row of {self._sources.name} is marked as not to be learned.")
        if not self._report.counts["skipped"]:
            return UserError(f"{self._sources.name} has too little text to learn from.")
        source, number, reason = self._report.listed["skipped"][0]
        return UserError(f"Every row is bad. The first is {self._sources.found[source].place(number)}: {reason}.")


def _batches(rows: Iterator[_RenderedRow]) -> Iterator[list[_RenderedRow]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += sum(len(part.text) for part in row.renderings or row.chunks) + (
            len(row.tokens.ids) if row.tokens else 1
        )
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _check_spelling(text: str, events: set[str]) -> None:
    if not text.isascii() and ("\xa0" in text or not unicodedata.is_normalized("NFC", text)):
        events.add("unusual_spelling")


def _prompt_hash(chat: Chat) -> int:
    """A hash of the user's text before the first answer with loss, ignoring case and spacing."""
    context = chat.messages[: chat.learned_turns()[0]]
    turns = [message for message in context if message["role"] == "user"] or context
    words = " ".join(message["content"] for message in turns).casefold().split()
    return short_hash(" ".join(words))
