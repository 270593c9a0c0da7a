"""The single pass over the sources that checks, renders and tokenizes every row."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from rich.console import Console
from rich.progress import Progress

from lightning_lora._chat.messages import Chat
from lightning_lora._chat.render import ChatRenderer, Rendering, TrainOn
from lightning_lora._chat.tokenizer import Encoder, Span
from lightning_lora._chat.values import BadRowError, text_of
from lightning_lora.data._formats.detect import Columns, RowConverter
from lightning_lora.data._readers.sources import Sources
from lightning_lora.data._readers.text import TextChunk, split_text
from lightning_lora.data._tokens.cache import BuildStats, StoreWriter, short_hash
from lightning_lora.errors import UserError

MAX_LISTED = 1000  # rows whose place is kept, for each event
_BATCH_CHARACTERS = 1 << 18


class Example(NamedTuple):
    ids: list[int]
    spans: list[Span]  # the tokens with loss; empty if truncation left none
    cut: bool = False
    needed_length: int = 0  # to hold its first answer, as far as that was tokenized
    stops: Sequence[int] = ()  # the last token of each whole turn


def chat_examples(
    encoder: Encoder, renderings: Sequence[Rendering], max_length: int, train_on: TrainOn
) -> Iterator[Example]:
    """Labels are built before truncation, so a cut answer keeps its loss and gains no stop token."""
    enough = max(32 * max_length, 1 << 16)  # characters; the rest of a huge row need not be tokenized
    encoded = encoder.encode([text[:enough] for text, _ in renderings], [spans for _, spans in renderings])
    for (text, character_spans), (ids, spans) in zip(renderings, encoded, strict=True):
        characters = enough
        while characters < len(text) and len(ids) < 2 * max_length:
            characters *= 4
            [(ids, spans)] = encoder.encode([text[:characters]], [character_spans])
        stops = [ids[end - 1] for start, end in spans if start < end <= max_length]
        needed_length = spans[0][1] if spans else len(ids)
        if train_on == "all":
            spans = [(0, len(ids))]
        cut = any(end > max_length for _, end in spans)
        clipped = [(max(start, 1), min(end, max_length)) for start, end in spans]  # nothing predicts token 0
        kept = [(start, end) for start, end in clipped if start < end]
        yield Example(ids[:max_length], kept, cut, needed_length, stops)


class TextWindows:
    """Splits documents so that every token after the first has loss exactly once.

    A window starts with BOS or, if the tokenizer adds none, with the last token of the window before.
    """

    def __init__(self, encoder: Encoder, max_length: int) -> None:
        self._encoder = encoder
        self._step = max_length - 1
        self._pending: list[int] = []  # the start of a window that the next chunk will fill

    def add(self, chunk: TextChunk) -> Iterator[Example]:
        bos, eos, ids = self._encoder.bos, self._encoder.eos, self._encoder.ids(chunk.text)
        if chunk.first:
            self._pending = [] if bos is None or ids[:1] == [bos] else [bos]
        ids = self._pending + ids
        if chunk.last and eos is not None and ids[-1:] != [eos]:
            ids.append(eos)
        lead, start = ids[:1], 1
        while len(ids) - start >= self._step or (chunk.last and start < len(ids)):
            window = lead + ids[start : start + self._step]
            start += self._step
            ends_with_eos = chunk.last and start >= len(ids) and eos is not None
            yield Example(window, [(1, len(window))], stops=window[-1:] if ends_with_eos else [])
            lead = window[-1:] if bos is None else [bos]
        self._pending = lead + ids[start:]


class NothingFitsError(UserError):
    """`max_length` leaves nothing to learn from any row."""


@dataclass(frozen=True)
class TokenSettings:
    """What decides a source's tokens, apart from the tokenizer and the template."""

    max_length: int
    train_on: TrainOn
    columns: Columns | None
    on_bad_row: Literal["error", "skip"]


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
    events: set[str] = field(default_factory=set)


class Builder:
    def __init__(self, sources: Sources, renderer: ChatRenderer, settings: TokenSettings) -> None:
        self._sources, self._settings = sources, settings
        self._renderer, self._encoder = renderer, renderer.encoder
        self._windows = TextWindows(self._encoder, settings.max_length)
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
        report = self._report
        for index, source in enumerate(self._sources.found):
            converter, rows_before = RowConverter(self._settings.columns), report.rows
            for number, value in converter.unwrap(source.rows()):
                if not isinstance(value, TextChunk) or value.first:
                    report.rows += 1
                row = _RenderedRow(report.rows - 1, index, number)
                try:
                    self._render(row, value, converter)
                    yield row
                except BadRowError as error:
                    problem = f"{source.place(number)}: {error}."
                    if source.kind == "text":
                        raise UserError(problem) from None
                    if self._settings.on_bad_row == "error":
                        raise UserError(f"{problem}\nFix the row, or pass --data.on_bad_row skip.") from None
                    self._record("skipped", row, str(error))
            if report.rows == rows_before:
                raise UserError(f"{source.name} has no rows.")
            report.formats = Counter(report.formats) + converter.format_counts
            report.unused_columns |= converter.unused_columns

    def _render(self, row: _RenderedRow, value: object, converter: RowConverter) -> None:
        settings = self._settings
        if isinstance(value, TextChunk):
            if settings.columns:
                raise BadRowError("this is plain text, with no header that has the columns of --data.columns")
            text_of(value.text, "the text from here on")  # raises for an undecodable byte
            row.chunks = [value]
            converter.format_counts["text"] = 1
            return
        content = converter.convert(value)
        row.content_hash = short_hash(ascii(content))
        if isinstance(content, str):
            _check_spelling(content, row.events)
            row.prompt_hash, row.chunks = row.content_hash, list(split_text(content))
            return
        row.prompt_hash = _prompt_hash(content[0])
        self._report.stop = self._renderer.ending.stop
        for chat in content:
            text = "\n".join(message["content"] for message in chat.messages)
            _check_spelling(text, row.events)
            if self._encoder.control_tokens.search(text):
                row.events.add("control_tokens")
            row.renderings += self._renderer.render_examples(chat, settings.train_on, settings.max_length, row.events)

    def _write(self, batch: list[_RenderedRow], writer: StoreWriter) -> None:
        renderings = [rendering for row in batch for rendering in row.renderings]
        chats = chat_examples(self._encoder, renderings, self._settings.max_length, self._settings.train_on)
        for row in batch:
            examples = [next(chats) for _ in row.renderings]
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
        if not self._report.counts["skipped"]:
            return UserError(f"{self._sources.name} has too little text to learn from.")
        source, number, reason = self._report.listed["skipped"][0]
        return UserError(f"Every row is bad. The first is {self._sources.found[source].place(number)}: {reason}.")


def _batches(rows: Iterator[_RenderedRow]) -> Iterator[list[_RenderedRow]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += sum(len(part.text) for part in row.renderings or row.chunks)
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
