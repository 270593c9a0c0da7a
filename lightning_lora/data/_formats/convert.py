"""From the rows of one source, which may mix formats, to what is learned from each."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice

from lightning_lora._chat.messages import Message
from lightning_lora._chat.photos import PhotoReader
from lightning_lora._chat.values import BadRowError, is_empty, object_of
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.data._formats import verdicts
from lightning_lora.data._formats.detect import Columns, Detectors, find_format, is_known, named_columns
from lightning_lora.data._formats.glaive import is_glaive
from lightning_lora.data._formats.images import image_columns, possible_images
from lightning_lora.data._formats.labelling import LabelWatch
from lightning_lora.data._formats.providers import standard_row
from lightning_lora.data._formats.refusals import (
    names_a_pair,
    refuse_caption,
    refuse_media,
    refuse_media_as_prompt,
    refuse_preference,
    refuse_separate_answer,
    refuse_unseen,
)
from lightning_lora.data._formats.row import Content, RowFormat, RowView
from lightning_lora.data._formats.tables import pandas_rows, wrapped_key
from lightning_lora.data._formats.tokens import has_loss_mask
from lightning_lora.data._formats.unread import refuse_unread
from lightning_lora.data._readers.rows import RawRow

_LABEL_SAMPLE = 1000  # rows


class RowConverter:
    _detectors: Detectors = ()  # tried before the formats of supervised data

    def __init__(self, columns: Columns | None, system: str | None = None, photos: PhotoReader | None = None) -> None:
        """Without `photos`, the model takes only text."""
        self._photos = photos
        self.format_counts: Counter[str] = Counter()
        self.unused_columns: dict[str, None] = {}  # an ordered set
        self._columns = columns
        self._system = system
        self._named = named_columns(columns)
        self._find = lru_cache(1000)(self._find_uncached)
        self._previous: RowFormat | None = None
        self._meanings: dict[str, verdicts.Meaning] = {}
        self.label_watch = LabelWatch()

    def unwrapped(self, rows: Iterator[RawRow]) -> Iterator[RawRow]:
        """If the whole file is one object that holds a table, its rows."""
        head = list(islice(rows, 2))
        if len(head) != 1 or not isinstance(outer := head[0].value, dict):
            return chain(head, rows)
        if not image_columns(outer) and (key := wrapped_key(outer, self._is_row)) is not None:
            self.unused_columns |= dict.fromkeys(str(name)[:40] for name in islice(outer, 30) if name != key)
            return (RawRow(head[0].number, value) for value in outer[key])
        table = pandas_rows(outer, self._is_row)
        return iter(head) if table is None else (RawRow(head[0].number, value) for value in table)

    def studied(self, rows: Iterator[RawRow]) -> Iterator[RawRow]:
        """The same rows. On reaching a column that may hold verdicts, it looks ahead to tell those from classes."""
        ahead: deque[RawRow] = deque()
        while row := ahead.popleft() if ahead else next(rows, None):
            columns = verdicts.possible_verdicts(row.value) if isinstance(row.value, Mapping) else []
            if "label" not in (self._columns or ()) and not self._meanings.keys() >= set(columns):
                ahead.extend(islice(rows, _LABEL_SAMPLE - len(ahead)))
                found = verdicts.meanings_of(
                    list(RowConverter(self._columns, photos=self._photos)._answered([row, *ahead]))
                )
                for name in (*columns, *found):
                    self._meanings.setdefault(name, found.get(name, "unclear"))
            yield row

    def convert(self, value: object) -> Content:
        """The row's content, whatever its verdict."""
        return self._content(self._view(value, set()))

    def convert_wanted(self, value: object, events: set[str]) -> Content | None:
        """None for a row that is marked as not to be learned. What the user should be warned of joins `events`."""
        row = self._view(value, events)
        if not self._named:
            self.label_watch.see(row)
        if self._is_unwanted(row):
            return None
        content = self._content(row)
        if not self._named and isinstance(content, list):
            refuse_unread(row, content[0])
        return content

    def _is_unwanted(self, row: RowView) -> bool:
        if (self._columns or {}).get("label", "") is None:
            return False
        column = verdicts.flag_against(row.unread)
        if named := row.format.columns.get("label"):
            return column is not None or not verdicts.named_verdict(row.values, named[0])
        if column is None and row.format.is_chat:
            verdicts.refuse_inner_marks(row.unread | dict(row.cells("messages")))
            column = verdicts.verdict_against(row.unread, self._meanings)
        self.unused_columns.pop(column or "", None)
        return column is not None

    def _view(self, value: object, events: set[str]) -> RowView:
        if isinstance(value, BadRowError):
            raise value
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            value = {"messages": value}
        row = object_of(value, "the row")
        row = standard_row(row, self._named)
        if not self._named and has_loss_mask(row):  # the text that they were made from would lose it
            row = {name: value for name, value in row.items() if name != "text"}
        try:
            self._previous = self._format_of(row)
        except BadRowError:
            if not (self._named or self._detectors):
                refuse_preference(row)
                refuse_caption(row)
            raise
        view = RowView(row, self._previous, events, self._system, photos=self._photos)
        if self._photos and self._photos.is_expected and self._named and "images" not in (self._columns or ()):
            refuse_unseen(view, self._columns or {})
        return view

    def _content(self, row: RowView) -> Content:
        is_detected = not self._named
        if "chosen" in row.format.columns:
            raise BadRowError(
                f"{setting('data.columns')} names chosen and rejected answers. For those, "
                f"pass {setting('model.objective', 'dpo')}"
            )
        try:
            content = row.format.convert(row)
        except BadRowError:
            if is_detected:
                refuse_preference(row.values)
            if is_detected and "messages" in row.format.columns and row.messages("messages")[-1:]:
                self._check_last_turn(row, row.messages("messages")[-1])
            raise
        if not is_detected:
            refuse_media_as_prompt(row)
        if is_detected and isinstance(content, str):
            refuse_caption(self._not_left_out(row))
        if is_detected and isinstance(content, list):
            refuse_media(self._not_left_out(row))
            self._check_last_turn(row, content[0].messages[-1])
            if names_a_pair(tuple(name for name, value in row.unread.items() if value is not None)):
                row.events.add("unused_preference")
        self.format_counts[row.format.name] += 1
        return content

    def _not_left_out(self, row: RowView) -> Json:
        """Its unread columns, without any images that the user has said not to read."""
        is_told = "images" in (self._columns or ()) and "images" not in row.format.columns
        images = possible_images(row.unread) if is_told else []
        return {name: value for name, value in row.unread.items() if name not in images}

    def _check_last_turn(self, row: RowView, turn: Message) -> None:
        if turn["role"] != "assistant":
            refuse_preference(row.values)
            refuse_separate_answer(row.values)

    def _answered(self, rows: Sequence[RawRow]) -> Iterator[verdicts.Answered]:
        for _, value in rows:
            with suppress(BadRowError):
                row = self._view(value, set())
                if isinstance(chats := self._content(row), list):
                    *prompt, answer = (turn["content"] for turn in chats[0].messages)
                    yield verdicts.Answered("\n".join(prompt), answer, row.unread, frozenset(row.values))

    def _is_row(self, value: Json) -> bool:
        return is_glaive(value) or is_known(list(standard_row(value, self._named)), self._columns)

    def _format_of(self, row: Json) -> RowFormat:
        """A row with only some of the previous row's columns is a broken row of that format, not a new format."""
        previous = self._previous
        if previous and all(is_empty(row.get(name)) for name in previous.required_columns):
            previous = None
        if not (filled := tuple(name for name, value in row.items() if value is not None)):
            raise BadRowError("the row is empty")
        with_images = () if self._named or self._photos is None else image_columns(row)
        try:
            format = self._find(filled, with_images)
        except BadRowError:
            return previous or self._find(tuple(row), with_images)
        if previous:
            return previous if format.name == "text" or format.main_columns < previous.main_columns else format
        return self._find(tuple(row)) if format.name == "text" else format

    def _find_uncached(self, names: Sequence[str], with_images: Sequence[str] = ()) -> RowFormat:
        format = find_format(names, self._columns, self._detectors, with_images)
        if len(self.unused_columns) < 30:
            self.unused_columns |= dict.fromkeys(str(name)[:40] for name in names[:30] if name not in format.read)
        return format
