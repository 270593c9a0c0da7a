"""The rows of one split, read again as chats or tokens: neither rendered nor cut to `max_length`."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from lightning_lora._chat.messages import Chat
from lightning_lora._chat.photos import PhotoReader
from lightning_lora._chat.values import BadRowError, UndecidedError
from lightning_lora._stored.adapter_record import PreferenceKind
from lightning_lora.data._corpus import Corpus
from lightning_lora.data._draw import drawn_rows
from lightning_lora.data._formats.convert import RowConverter
from lightning_lora.data._formats.convert_preferences import PreferenceConverter
from lightning_lora.data._formats.convert_prompts import Problem, PromptConverter
from lightning_lora.data._formats.detect import Columns
from lightning_lora.data._formats.row import Content, Preference, normalize_name
from lightning_lora.data._readers.sources import Sources
from lightning_lora.data._readers.text import TextChunk
from lightning_lora.errors import UserError


class SelectedRow(NamedTuple):
    row: int  # counted from 0 over all sources, as the token cache does
    place: str
    content: Content | BadRowError | None  # None for a row that is marked as not to be learned
    id: object = None
    problem: Problem | None = None  # where the rows are read as prompts


@dataclass(frozen=True)
class Selection:
    sources: Sources
    rows: Set[int] | None = None  # None for all
    skips_bad_rows: bool = False
    preference: PreferenceKind | None = None  # how a preference row is read even if it has an ordinary answer
    prompts: bool = False  # a row needs no answer, and keeps its columns for rewards
    takes_images: bool | None = None  # None where that is not known

    @classmethod
    def of(cls, corpus: Corpus, split: str) -> Self | None:
        """`split` is train, val or test. None if it has no row."""
        own = corpus.test if split == "test" else corpus.parts.get(split)
        settings, has_images = corpus.settings, corpus.prompt_format.images is not None
        options = settings.on_bad_row == "skip", settings.preference, settings.needs.prompts, has_images
        if own is not None and split != "train":
            return cls(own.sources, None, *options)
        if split == "test" or not (examples := corpus.train if split == "train" else corpus.val):
            return None
        return cls(corpus.parts["train"].sources, set(examples.column("row").tolist()), *options)

    def shaped_by(self, columns: Columns | None, system: str | None) -> Self:
        entries = [replace(entry, columns=columns, system=system) for entry in self.sources.entries]
        return replace(self, sources=replace(self.sources, entries=entries))

    def __iter__(self) -> Iterator[SelectedRow]:
        """Of a preference row, the chosen answer."""
        for row, place, value, converters in self._selected():
            if isinstance(converters[0], PromptConverter):
                yield _as_prompt(row, place, value, converters[0])
                continue
            content = _content(value, converters)
            if isinstance(content, Preference):
                content = [content.chosen] if isinstance(content.chosen, Chat) else content.chosen
            yield SelectedRow(row, place, content, _id_of(value))

    def preferences(self) -> Iterator[tuple[int, Preference]]:
        """The rows that hold one, each with its number."""
        for row, _, value, converters in self._selected():
            own = [converter for converter in converters if isinstance(converter, PreferenceConverter)]
            if isinstance(content := _content(value, own), Preference):
                yield row, content

    def usable(self) -> Iterator[SelectedRow]:
        """Raises UserError for a bad row, unless those are skipped."""
        for row in self:
            may_skip = self.skips_bad_rows and not isinstance(row.content, UndecidedError)
            if isinstance(row.content, BadRowError) and not may_skip:
                raise UserError(f"{row.place}: {row.content}.")
            yield row

    def _selected(self) -> Iterator[tuple[int, str, object, list[RowConverter]]]:
        last = None if self.rows is None else max(self.rows)
        for row, found in enumerate(self._values()):
            if self.rows is None or row in self.rows:
                yield row, *found
            if row == last:
                return

    def _values(self) -> Iterator[tuple[str, object, list[RowConverter]]]:
        kind = PromptConverter if self.prompts else RowConverter
        photos = [
            None if self.takes_images is False else PhotoReader(source.folder, is_expected=bool(self.takes_images))
            for source in self.sources.found
        ]
        plain = [kind(one.columns, one.system, own) for one, own in zip(self.sources.entries, photos, strict=True)]
        for index, rows in drawn_rows(self.sources, plain):
            source, entry = self.sources.found[index], self.sources.entries[index]
            preferring = PreferenceConverter(entry.columns, entry.system, self.preference or "pairs", photos[index])
            converters = (
                [preferring, plain[index]] if self.preference and not self.prompts else [plain[index], preferring]
            )
            for number, value in rows:
                if not isinstance(value, TextChunk) or value.first:
                    yield source.place(number), value, converters


def _as_prompt(row: int, place: str, value: object, converter: PromptConverter) -> SelectedRow:
    if isinstance(value, TextChunk):
        return SelectedRow(row, place, value.text)
    try:
        problem = converter.problem(value, set())
    except BadRowError as error:
        return SelectedRow(row, place, error)
    return SelectedRow(row, place, [problem.chat], _id_of(value), problem)


def _content(value: object, converters: Sequence[RowConverter]) -> Content | BadRowError | None:
    """By the first converter that can read the row."""
    errors = []
    for converter in converters:
        try:
            return value.text if isinstance(value, TextChunk) else converter.convert_wanted(value, set())
        except BadRowError as error:
            errors.append(error)
    return errors[0]


def _id_of(value: object) -> object:
    fields = value.items() if isinstance(value, dict) else ()
    return next((item for name, item in fields if normalize_name(name) == "id"), None)
