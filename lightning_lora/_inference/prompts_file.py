"""Reading prompts from a file: any that `fit` reads, with or without answers, or text with one prompt a line."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

from lightning_lora._chat.conversation import Conversation, Prompt
from lightning_lora._chat.messages import Chat, Message
from lightning_lora._chat.photos import PhotoReader
from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._chat.values import BadRowError, list_of, object_of, text_of
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.data._formats.detect import Columns, find_format, is_known, named_columns
from lightning_lora.data._formats.images import CAPTION_FORMAT, image_columns, possible_images
from lightning_lora.data._formats.providers import standard_row
from lightning_lora.data._formats.refusals import refuse_media, refuse_media_as_prompt
from lightning_lora.data._formats.row import RowFormat, RowView, normalize_name, quote_names
from lightning_lora.data._formats.shaping import could_give
from lightning_lora.data._formats.tables import pandas_rows
from lightning_lora.data._readers.class_folders import is_image
from lightning_lora.data._readers.file import DataFile
from lightning_lora.data._readers.frames import frame_rows, is_frame
from lightning_lora.data._readers.text import TextChunk
from lightning_lora.errors import UserError

_ANSWER_ROLES = ("response", "reasoning", "label")
_NO_ANSWER = "\0"  # a column that no row has


class PromptRow(NamedTuple):
    conversation: Conversation  # its `columns` are the row's id and its reference answer
    place: str = ""  # for messages


def read_prompts(
    path: Path, column: str | None = None, encoding: str | None = None, trained: PromptFormat | None = None
) -> list[PromptRow]:
    """Without `column`, rows with the columns of training are read alike."""
    if path.is_dir() and (images := [file for file in sorted(path.rglob("[!.]*")) if is_image(file)]):
        if not (trained and trained.asks_with_images_alone):
            raise UserError(f"{path} holds images, and this model needs a question with each. Give a file of rows.")
        asked = ((str(file), Conversation.about([str(file)], "")) for file in images)
        return [PromptRow(replace(conversation, columns={"id": name}), name) for name, conversation in asked]
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a regular file. Give one file of prompts.")
    reader = _Reader(column, trained or PromptFormat(), path.parent)
    values = reader.values(DataFile(path, reader.is_known, encoding))
    prompts = [prompt for place, value in values for prompt in reader.read(value, place)]
    if not prompts:
        raise UserError(f"{path} holds no prompt.")
    return prompts


def given_prompts(given: Iterable[object], column: str | None, trained: PromptFormat) -> list[PromptRow]:
    """A text or a list of messages is taken as it is, and a row is read as a file's would be."""
    reader, prompts = _Reader(column, trained, Path()), []
    for index, item in enumerate(frame_rows(given, "prompts") if is_frame(given) else given):
        place = f"prompts[{index}]"
        if isinstance(item, Mapping):
            prompts += reader.read(dict(item), place)
        else:
            prompts.append(PromptRow(Conversation(cast(Prompt, item)), place))
    return prompts


class _Named(NamedTuple):
    columns: Json
    system: str | None


class _Reader:
    def __init__(self, column: str | None, trained: PromptFormat, folder: Path) -> None:
        self._column = column
        self._photos = PhotoReader(folder)
        self._trained = trained
        sources = trained.sources if column is None else ()
        self._named = [_Named(one.columns or {}, one.system) for one in sources if named_columns(one.columns)]
        self._detected_systems = {source.system for source in sources if not named_columns(source.columns)}
        self._templates = [(source.columns or {}).get("prompt") for source in sources]

    def values(self, file: DataFile) -> Iterator[tuple[str, object]]:
        if file.kind != "text":
            return ((file.place(number), row) for number, value in file.rows() for row in self._unwrap(value))
        if self._column is not None:
            raise UserError(f"{file.name} is plain text, which has no column {self._column!r}.")
        text = "".join(cast(TextChunk, row.value).text for row in file.rows())
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        return ((f"{file.name}, prompt {number}", line) for number, line in enumerate(lines, 1))

    def is_known(self, names: Sequence[str]) -> bool:
        try:
            self._find_format(names)
        except BadRowError:
            return False
        return True

    def trained_columns(self) -> str:
        wanted = (sorted(named_columns(_prompt_side(source.columns))) for source in self._named)
        return f"Training built its prompts from {' or '.join(dict.fromkeys(map(quote_names, wanted)))}"

    def read(self, value: object, place: str) -> list[PromptRow]:
        try:
            return [PromptRow(conversation, place) for conversation in self._convert(value)]
        except BadRowError as error:
            raise UserError(f"{place}: {error}.") from None

    def _convert(self, value: object) -> Iterator[Conversation]:
        if isinstance(value, BadRowError):
            raise value
        if isinstance(value, str):
            self._check_unshaped(value)
            yield Conversation(text_of(value, "the prompt"))
            return
        row = object_of({"messages": value} if isinstance(value, list) else value, "the row")
        if not (self._source_of(list(row)) or self._column):
            row = standard_row(row)
        format, columns, system = self._find_format(list(row), self._images_in(row))
        ids = [item for key, item in row.items() if normalize_name(key) == "id"]
        kept: Json = {"id": ids[-1]} if ids else {}
        if "tokens" in format.columns:
            raise BadRowError("the row is tokenized already. Give the prompt as text")
        if "text" in format.columns:
            name = format.required_columns[-1]
            text = RowView(row, format).text("text", required=True) if columns else text_of(row[name], f'"{name}"')
            yield Conversation(text, columns=kept)
            return
        for chat in _chats(row, format, self._photos, is_detected=columns is None):
            conversation = Conversation.of(chat)
            questions = [turn["content"] for turn in chat.messages if turn["role"] == "user"]
            if not questions:
                raise BadRowError("the row has no user turn, so there is no prompt")
            if columns is None:
                self._check_unshaped(questions[-1])
            answer = conversation.answer or self._trained_answer(row)
            reference = {} if answer is None else {"reference": answer["content"]}
            has_system = conversation.turns[0]["role"] == "system"
            yield replace(conversation, answer=answer, columns=kept | reference, system=None if has_system else system)

    def _images_in(self, row: Json) -> Sequence[str]:
        if self._column is not None:
            return possible_images(row) if self._trained.images else []
        given = ((source.columns or {}).get("images") or [] for source in self._trained.sources)
        trained = {name for names in given for name in ([names] if isinstance(names, str) else names)}
        return [name for name in row if name in trained] or image_columns(row)

    def _check_unshaped(self, question: str) -> None:
        """A row that lacks the columns of training must hold a prompt as they made it."""
        if self._templates and not any(could_give(template, question) for template in self._templates):
            raise BadRowError(
                f"this prompt lacks the words that training put around its text. {self.trained_columns()}. "
                f"Give a table with those columns, or name a column to use as it is with {setting('column')}"
            )

    def _unwrap(self, value: object) -> Sequence[object]:
        """The rows in an object that holds a table, such as {"data": [...]}."""
        if not isinstance(value, dict):
            return [value]
        if table := pandas_rows(value, lambda row: self.is_known(list(row))):
            return table
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        is_wrapper = not self.is_known(list(value)) and len(lists) == 1 and self.is_known(list(lists[0][0]))
        return lists[0] if is_wrapper else [value]

    def _source_of(self, names: Sequence[str]) -> _Named | None:
        """Of the sources whose prompts these columns can give, the one that uses the most."""
        fitting = [one for one in self._named if is_known([*names, _NO_ANSWER], _to_ask(one.columns))]
        return max(fitting, key=lambda one: len(named_columns(_prompt_side(one.columns))), default=None)

    def _trained_answer(self, row: Json) -> Message | None:
        """The row's reference answer, if it has the columns that training took answers from."""
        if (source := self._source_of(list(row))) is None or not is_known(list(row), source.columns):
            return None
        view = RowView(row, find_format(list(row), source.columns), photos=self._photos)
        with suppress(BadRowError):
            return cast(list[Chat], view.format.convert(view))[0].messages[-1]
        return None

    def _find_format(
        self, names: Sequence[str], images: Sequence[str] = ()
    ) -> tuple[RowFormat, Columns | None, str | None]:
        """Also the columns that say so, unless it is detected, and the system prompt that goes with it."""
        listed = quote_names(names) or "no columns"
        if (column := self._column) is not None:
            if normalize_name(column) not in map(normalize_name, names):
                raise BadRowError(f'there is no column "{column}". The row has {listed}')
            columns: Json = {"prompt": column} | ({"images": images} if images else {})
            columns = _to_ask({"images": column}) if column in images else columns
            return find_format([*names, _NO_ANSWER], columns), columns, None
        if source := self._source_of(names):
            columns = _to_ask(source.columns)
            return find_format([*names, _NO_ANSWER], columns), columns, source.system
        for candidate in (names, [*names, "response"]):
            if is_known(candidate, with_images=images):
                format = find_format(candidate, with_images=images)
                if format.name == CAPTION_FORMAT and not self._trained.asks_with_images_alone:
                    break
                system = next(iter(self._detected_systems)) if len(self._detected_systems) == 1 else None
                return format, None, system
        if self._named:
            raise BadRowError(
                f"the row has {listed}. {self.trained_columns()}. Add those, "
                f"or name the prompt with {setting('column')}"
            )
        raise BadRowError(f"it is not clear which of {listed} is the prompt. Name it with {setting('column')}")


def _prompt_side(columns: Columns) -> Json:
    return {role: value for role, value in columns.items() if role not in _ANSWER_ROLES}


def _to_ask(columns: Columns) -> Json:
    """Images that are named alone would leave the format to be detected."""
    side = _prompt_side(columns)
    return side | {"response": _NO_ANSWER} if side.keys() == {"images"} else side


def _chats(row: Json, format: RowFormat, photos: PhotoReader, *, is_detected: bool) -> list[Chat]:
    """Each ends with its answer, if the row has one."""
    if "messages" in format.columns:
        name = format.required_columns[-1]
        if not list_of(row[name], f'"{name}"'):
            raise BadRowError(f'"{name}" is empty')
    numbers = [name for name in format.columns.get("response", ()) if isinstance(row.get(name), int | float)]
    view = RowView(row | {name: str(row[name]) for name in numbers}, format, needs_answer=False, photos=photos)
    chats = cast(list[Chat], format.convert(view))
    if is_detected:
        refuse_media(view.unread)
    else:
        refuse_media_as_prompt(view)
    return chats
