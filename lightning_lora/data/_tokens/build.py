"""The single pass over the sources that checks, renders and tokenizes every row."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.progress import Progress

from lightning_lora._chat.image_turns import PHOTOS, photos_of
from lightning_lora._chat.messages import Chat
from lightning_lora._chat.photos import Photo, PhotoReader
from lightning_lora._chat.render import ChatRenderer, Rendering, TrainOn
from lightning_lora._chat.templated import refuse_templated
from lightning_lora._chat.tokenizer import common_length
from lightning_lora._chat.values import BadRowError, UndecidedError, text_of
from lightning_lora._context import DESIRABLE, ExampleNeeds
from lightning_lora._stored.adapter_record import PreferenceKind
from lightning_lora._system.activity import activity
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.data._draw import drawn_rows
from lightning_lora.data._formats.convert import RowConverter
from lightning_lora.data._formats.convert_preferences import PreferenceConverter
from lightning_lora.data._formats.convert_prompts import PromptConverter
from lightning_lora.data._formats.row import Preference, Tokens, chats_of
from lightning_lora.data._readers.entries import Entry
from lightning_lora.data._readers.rows import RawRow
from lightning_lora.data._readers.sources import Source, Sources
from lightning_lora.data._readers.text import TextChunk, split_text
from lightning_lora.data._tokens.cache import BuildStats, StoreWriter
from lightning_lora.data._tokens.examples import Example, TextWindows, chat_examples, token_example, with_whole_photos
from lightning_lora.data._tokens.extras import cut_to, take_extras
from lightning_lora.data._tokens.preferences import Answers, tokenize_answers, why_useless
from lightning_lora.data._tokens.problems import PROBLEM, StoredProblem, prompt_tokens, without_places
from lightning_lora.data._tokens.prompts import PromptKey, prompt_keys, short_hash
from lightning_lora.errors import UserError

MAX_LISTED = 1000  # rows whose place is kept, for each event
TEXT_WINDOW = 2048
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
    needs: ExampleNeeds = field(default_factory=ExampleNeeds)
    truncates: bool = True  # otherwise `max_length` is the model's limit, and a longer row is a bad row

    @property
    def preference(self) -> PreferenceKind | None:
        return self.needs.preference

    @property
    def window(self) -> int:
        """The tokens in an example of plain text."""
        return self.max_length if self.truncates else min(self.max_length, TEXT_WINDOW)


@dataclass
class _RenderedRow:
    """A row's text, waiting to be tokenized in a batch."""

    row: int
    source: int
    number: int
    prompt_hash: int | None = None  # None for a text file, which is split for validation by window
    content_hash: int = 0
    prompt_keys: list[PromptKey] = field(default_factory=list)
    chat: Chat | None = None
    photos: list[list[Photo]] = field(default_factory=list)  # for each of its renderings
    renderings: list[Rendering] = field(default_factory=list)
    chunks: list[TextChunk] = field(default_factory=list)
    tokens: Tokens | None = None
    answers: Answers = (None, None)  # of a preference row
    extras: Json = field(default_factory=dict)
    events: set[str] = field(default_factory=set)


class Builder:
    def __init__(self, sources: Sources, renderer: ChatRenderer, settings: TokenSettings) -> None:
        self._sources, self._settings = sources, settings
        self._renderer, self._encoder = renderer, renderer.encoder
        self._windows = TextWindows(self._encoder, settings.window, renderer.stops)
        self._report = BuildStats()
        self._needed_length = 0  # with which no row would be dropped

    def build(self, folder: Path) -> None:
        console = Console(stderr=True)
        progress = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
        name = "Preparing the data"
        total = len(self._sources.found)
        with StoreWriter(folder) as writer, progress, activity(name, has_bar=console.is_terminal) as advance:
            task = progress.add_task(name, total=total)
            for batch in _batches(self._rendered_rows()):
                self._write(batch, writer)
                done = sum(source.progress for source in self._sources.found)
                progress.update(task, completed=done)
                advance(done, total)
            if not writer.tokens:
                raise self._no_examples_error()
            writer.finish(self._report)

    def _rendered_rows(self) -> Iterator[_RenderedRow]:
        report = self._report
        converters = list(map(self._converter, self._sources.entries, self._sources.found))
        for index, rows in drawn_rows(self._sources, converters):
            source, entry, converter = self._sources.found[index], self._sources.entries[index], converters[index]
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
                    if source.kind == "text" or isinstance(error, UndecidedError):
                        raise UserError(problem) from None
                    if self._settings.on_bad_row == "error":
                        may_skip = has_good_row or self._has_good_row(rows, converter, entry)
                        raise UserError(problem + _skip_advice() * may_skip) from None
                    self._record("skipped", row, str(error))
            if report.rows == rows_before:
                raise UserError(f"{source.name} has no rows.")
            if doubt := converter.label_watch.doubt():
                raise UserError(f"{source.name}: {doubt}.")
            report.formats = Counter(report.formats) + converter.format_counts
            report.unused_columns |= converter.unused_columns

    def _converter(self, entry: Entry, source: Source) -> RowConverter:
        if self._settings.needs.prompts:
            return PromptConverter(entry.columns, entry.system)
        photos = None if self._renderer.images is None else PhotoReader(source.folder, self._report.image_files)
        if self._settings.preference:
            return PreferenceConverter(entry.columns, entry.system, self._settings.preference, photos)
        return RowConverter(entry.columns, entry.system, photos)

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
        if isinstance(converter, PromptConverter):
            return self._render_prompt(row, value, converter)
        value, row.extras = take_extras(value, settings.needs)
        if isinstance(value, TextChunk):
            if settings.preference:
                raise BadRowError(
                    "this is plain text, with no preference in it. To learn it, "
                    f"pass {setting('model.objective', 'sft')}"
                )
            if entry.columns:
                raise BadRowError(
                    f"this is plain text, with no header that has the columns of {setting('data.columns')}"
                )
            text_of(value.text, "the text from here on")  # raises for an undecodable byte
            row.chunks = [value]
            converter.format_counts["text"] = 1
            return
        if (content := converter.convert_wanted(value, row.events)) is None:
            row.events.add("unwanted")
            return
        row.content_hash = short_hash(ascii(content))
        row.prompt_keys = list(prompt_keys(content))
        row.chat = next(iter(chats_of(content)), None)
        if isinstance(content, Preference):
            return self._render_preference(row, content)
        if entry.system and not isinstance(content, list):
            row.events.add("no_system")
        if isinstance(content, str):
            _check_spelling(content, row.events)
            row.prompt_hash, row.chunks = row.content_hash, list(split_text(content))
            return
        if isinstance(content, Tokens):
            prompt = content.ids[: content.has_loss.index(True)]
            row.prompt_hash, row.tokens = short_hash(ascii(prompt if prompt[1:] else content.ids)), content
            return
        row.prompt_hash = _prompt_hash(content[0])
        for chat in map(self._renderer.without_final_stops, content):
            self._check_text(chat, row.events)
            renderings = self._renderer.render_examples(chat, settings.train_on, settings.max_length, row.events)
            row.renderings += renderings
            row.photos += [photos_of(chat.messages)] * len(renderings)

    def _render_prompt(self, row: _RenderedRow, value: object, converter: PromptConverter) -> None:
        if isinstance(value, TextChunk):
            raise BadRowError('this is plain text. Give the prompts as rows of a table, in a column named "prompt"')
        problem = converter.problem(value, row.events)
        self._check_text(problem.chat, row.events)
        row.chat = problem.chat
        row.tokens = prompt_tokens(self._renderer, problem.chat)
        row.content_hash = short_hash(ascii(problem))
        row.prompt_hash = _prompt_hash(problem.chat)
        row.prompt_keys = list(prompt_keys([problem.chat]))
        source = self._sources.found[row.source]
        row.extras = {PROBLEM: StoredProblem(row.row, source.name, source.place(row.number), problem)}
        self._report.column_names |= dict.fromkeys(problem.columns)

    def _render_preference(self, row: _RenderedRow, preference: Preference) -> None:
        settings, chats = self._settings, chats_of(preference)
        for chat in chats:
            self._check_text(self._renderer.without_final_stops(chat), row.events)
        answers = tokenize_answers(self._renderer, preference, settings.max_length, settings.train_on, row.events)
        first, *_ = present = [answer for answer in answers if answer is not None]
        if self._is_too_long(row, present):
            raise BadRowError(self._too_long)
        if reason := why_useless(preference, answers):
            row.events = {reason}
            if reason != "identical":
                self._needed_length = max(self._needed_length, *(answer.needed_length for answer in present))
            return
        row.answers = answers
        row.prompt_hash = _prompt_hash(chats[0]) if chats else short_hash(ascii(first.ids[: first.spans[0][0]]))
        if any(answer.cut for answer in present):
            row.events.add("cut")

    def _check_text(self, chat: Chat, events: set[str]) -> None:
        text = "\n".join(message["content"] for message in chat.messages)
        _check_spelling(text, events)
        self._renderer.check_stop()
        refuse_templated(chat, self._renderer.markers)
        if self._encoder.control_tokens.search(text):
            events.add("control_tokens")

    def _write_preference(self, row: _RenderedRow, writer: StoreWriter) -> None:
        for event in row.events:
            self._record(event, row)
        chosen, rejected = row.answers
        if chosen and rejected and self._settings.preference == "pairs":
            tokens = len(chosen.ids) + len(rejected.ids) - common_length(chosen.ids, rejected.ids)
            self._report.longest_group = max(self._report.longest_group, tokens)
            return self._add([chosen, rejected], row, writer, [True, False])
        for answer in filter(None, row.answers):
            self._add([answer], row, writer, [answer is chosen])

    def _write(self, batch: list[_RenderedRow], writer: StoreWriter) -> None:
        renderings = [rendering for row in batch for rendering in row.renderings]
        chats = chat_examples(self._encoder, renderings, self._settings.max_length, self._settings.train_on)
        for row in batch:
            examples = [with_whole_photos(next(chats), photos, self._renderer.images) for photos in row.photos]
            if row.tokens:
                examples.append(token_example(row.tokens, self._settings.max_length, self._settings.train_on))
            if self._is_too_long(row, examples):
                self._leave_out_long(row)
                continue
            writer.add_prompts(row.row, row.prompt_keys)
            if row.chat is not None:
                self._report.count_chat(row.source, row.chat)
            if self._settings.preference:
                self._write_preference(row, writer)
                continue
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
                self._add([example], row, writer)

    def _is_too_long(self, row: _RenderedRow, examples: list[Example]) -> bool:
        return not self._settings.truncates and ("cut" in row.events or any(example.cut for example in examples))

    @property
    def _too_long(self) -> str:
        limit = self._settings.max_length
        return (
            f"the row is longer than the {limit:,} tokens that the model can take. "
            f"To learn such rows in part, pass {setting('data.max_length', limit)}"
        )

    def _leave_out_long(self, row: _RenderedRow) -> None:
        if self._settings.on_bad_row == "error":
            raise UserError(f"{self._sources.found[row.source].place(row.number)}: {self._too_long}.{_skip_advice()}")
        self._record("skipped", row, self._too_long)

    def _add(
        self, examples: list[Example], row: _RenderedRow, writer: StoreWriter, verdicts: list[bool] | None = None
    ) -> None:
        """The rows of one example. In preference data, `verdicts` says which of them are desirable."""
        prompt = short_hash(ascii(examples[0].ids)) if row.prompt_hash is None else row.prompt_hash
        origin = row.row, row.source, row.number, prompt, row.content_hash or prompt
        extras = [cut_to(row.extras, self._settings.needs, len(example.ids)) for example in examples]
        mark = json.dumps(list(map(without_places, extras))).encode() if row.extras else b""
        if verdicts is not None:
            extras = [own | {DESIRABLE: verdict} for own, verdict in zip(extras, verdicts, strict=True)]
            mark += b"" if verdicts[0] else b"-"
        for example, own in zip(examples, extras, strict=True):
            own |= {PHOTOS: list(map(astuple, example.photos))} if example.photos else {}
            mark += "".join(photo.digest for photo in example.photos).encode()
        self._count_images(examples)
        writer.add(examples, extras, origin, mark)
        report = self._report
        for example in examples:
            stops = self._encoder.added_ids.intersection(example.stops)
            report.stop_token_ids += stops.difference(report.stop_token_ids)
            report.largest_id = max(report.largest_id, max(example.ids))

    def _count_images(self, examples: list[Example]) -> None:
        if (processing := self._renderer.images) is None:
            return
        tokens = [processing.expansion(photo).tokens for example in examples for photo in example.photos]
        self._report.images += len(examples[0].photos)
        self._report.image_tokens += sum(tokens)
        self._report.largest_image = max([self._report.largest_image, *tokens])

    def _record(self, event: str, row: _RenderedRow, reason: str = "") -> None:
        self._report.counts[event] += 1
        if self._report.counts[event] <= MAX_LISTED:
            self._report.listed.setdefault(event, []).append((row.source, row.number, reason))

    def _no_examples_error(self) -> UserError:
        if self._report.counts["dropped"] or self._report.counts["identical_when_cut"]:
            target = f" to {self._needed_length} or more" if self._needed_length else ""
            what = "the answers differ only" if self._report.counts["identical_when_cut"] else "the answer starts"
            return NothingFitsError(
                f"Nothing is left to learn from {self._sources.name}: in every row {what} beyond "
                f"max_length ({self._settings.max_length} tokens). Raise {setting('data.max_length')}{target}."
            )
        if self._report.counts["identical"]:
            return UserError(f"In every usable row of {self._sources.name}, the chosen answer is the rejected one too.")
        if self._report.counts["unwanted"]:
            return UserError(f"Every usable row of {self._sources.name} is marked as not to be learned.")
        if not self._report.counts["skipped"]:
            return UserError(f"{self._sources.name} has too little text to learn from.")
        source, number, reason = self._report.listed["skipped"][0]
        return UserError(f"Every row is bad. The first is {self._sources.found[source].place(number)}: {reason}.")


def _skip_advice() -> str:
    return f"\nFix the row, or pass {setting('data.on_bad_row', 'skip')}."


def _batches(rows: Iterator[_RenderedRow]) -> Iterator[list[_RenderedRow]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += sum(len(part.text) for part in row.renderings or row.chunks)
        size += sum(len(part.ids) for part in (row.tokens, *row.answers) if part) or 1
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _check_spelling(text: str, events: set[str]) -> None:
    if not text.isascii() and ("\xa0" in text or not unicodedata.is_normalized("NFC", text)):
        events.add("unusual_spelling")


def _prompt_hash(chat: Chat) -> int:
    """A hash of the user's text before the first answer with loss, ignoring case and spacing.

    Where that has images, only of those, so that all questions about a photo stay on one side of the split.
    """
    context = chat.messages[: chat.learned_turns()[0]]
    if photos := photos_of(context):
        return short_hash(" ".join(photo.digest for photo in photos))
    turns = [message for message in context if message["role"] == "user"] or context
    words = " ".join(message["content"] for message in turns).casefold().split()
    return short_hash(" ".join(words))
