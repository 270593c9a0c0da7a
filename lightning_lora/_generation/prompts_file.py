"""Reading prompts from a file: any that `fit` reads, with or without answers, or text with one prompt a line."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, cast

from lightning_lora._chat.messages import Chat, assistant_turn
from lightning_lora._chat.prompt_format import SourceFormat
from lightning_lora._chat.prompter import Prompt
from lightning_lora._chat.values import BadRowError, is_empty, list_of, object_of, text_of
from lightning_lora._system.types import Json
from lightning_lora.data._formats.convert import RowConverter
from lightning_lora.data._formats.detect import Columns, find_format, is_known, named_columns
from lightning_lora.data._formats.providers import standard_row
from lightning_lora.data._formats.row import RowFormat, RowView, normalize_name, quote_names
from lightning_lora.data._formats.shaping import could_give
from lightning_lora.data._formats.tables import pandas_rows
from lightning_lora.data._readers.file import DataFile
from lightning_lora.data._readers.text import TextChunk
from lightning_lora.errors import UserError

_PLACEHOLDER = "-"  # the row formats need an answer, so a row without one gets this
_ANSWER = "the answer"  # a column for it


class PromptRow(NamedTuple):
    prompt: Prompt
    place: str = ""  # for messages
    tools: list[Json] | None = None
    kept: tuple[tuple[str, object], ...] = ()  # the id and the reference, which go into the output
    system: str | None = None  # that of the source whose columns the row has, unless the row has its own
    arguments: Json | None = None  # for the chat template


def read_prompts(
    path: Path, column: str | None = None, encoding: str | None = None, sources: Sequence[SourceFormat] = ()
) -> list[PromptRow]:
    """`sources` are those of the training data. Without `column`, rows with their columns are read alike."""
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a regular file. Give one file of prompts.")
    reader, prompts = _Reader(column, sources if column is None else ()), list[PromptRow]()
    try:
        for place, value in reader.values(DataFile(path, reader.is_known, encoding)):
            prompts += reader.convert(value, place)
    except (BadRowError, UserError) as error:  # the readers name fit's flags
        message = str(error).replace("--data.columns", "--column").replace("--data.", "--")
        raise (type(error)(message) if isinstance(error, UserError) else UserError(f"{place}: {message}.")) from None
    if not prompts:
        raise UserError(f"{path} holds no prompt.")
    return prompts


class _Named(NamedTuple):
    columns: Json
    system: str | None


class _Reader:
    def __init__(self, column: str | None, sources: Sequence[SourceFormat]) -> None:
        self._column = column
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

    def convert(self, value: object, place: str) -> Iterator[PromptRow]:
        if isinstance(value, BadRowError):
            raise value
        if isinstance(value, str):
            self._check_unshaped(value)
            yield PromptRow(text_of(value, "the prompt"), place)
            return
        row = object_of({"messages": value} if isinstance(value, list) else value, "the row")
        row = row if self._source_of(list(row)) or self._column else standard_row(row)
        format, columns, system = self._find_format(list(row))
        name = format.required_columns[-1]  # of the text, the messages or the response
        kept = tuple(("id", item) for key, item in row.items() if normalize_name(key) == "id")
        if "tokens" in format.columns:
            raise BadRowError("the row is tokenized already. Give the prompt as text")
        if "text" in format.columns:
            text = RowView(row, format).text("text", required=True) if columns else text_of(row[name], f'"{name}"')
            yield PromptRow(text, place, None, kept)
            return
        if name == _ANSWER and (answer := self._trained_answer(row)):
            row[name] = answer
        added_answer = _ensure_answer(row, name, is_chat="messages" in format.columns)
        for messages, tools, arguments in cast(list[Chat], RowConverter(columns).convert(row)):
            turns = [{key: item for key, item in turn.items() if key != "weight"} for turn in messages]
            if added_answer:
                turns.pop()
            reference = (("reference", turns.pop()["content"]),) if turns[-1]["role"] == "assistant" else ()
            roles = [turn["role"] for turn in turns]
            if "user" not in roles:
                raise BadRowError("the row has no user turn, so there is no prompt")
            if columns is None:
                self._check_unshaped(next(turn["content"] for turn in reversed(turns) if turn["role"] == "user"))
            prompt = turns[0]["content"] if roles == ["user"] else turns
            yield PromptRow(prompt, place, tools, kept + reference, None if roles[0] == "system" else system, arguments)

    def _check_unshaped(self, question: str) -> None:
        """A row that lacks the columns of training must hold a prompt as they made it."""
        if self._templates and not any(could_give(template, question) for template in self._templates):
            raise BadRowError(
                f"this prompt lacks the words that training put around its text. {self.trained_columns()}. "
                "Give a table with those columns, or name a column to use as it is with --column"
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
        fitting = [one for one in self._named if is_known([*names, _ANSWER], _with_placeholder(one.columns))]
        return max(fitting, key=lambda one: len(named_columns(_prompt_side(one.columns))), default=None)

    def _trained_answer(self, row: Json) -> object:
        """The row's reference answer, if it has the columns that training took answers from."""
        if (source := self._source_of(list(row))) is None or not is_known(list(row), source.columns):
            return None
        view = RowView(row, find_format(list(row), source.columns))
        with suppress(BadRowError):
            return cast(list[Chat], view.format.convert(view))[0].messages[-1]["content"]
        return None

    def _find_format(self, names: Sequence[str]) -> tuple[RowFormat, Columns | None, str | None]:
        """Also the columns that say so, unless it is detected, and the system prompt that goes with it."""
        listed = quote_names(names) or "no columns"
        if (column := self._column) is not None:
            if normalize_name(column) not in map(normalize_name, names):
                raise BadRowError(f'there is no column "{column}". The row has {listed}')
            columns = {"prompt": column, "response": _ANSWER}
            return find_format([*names, _ANSWER], columns), columns, None
        if source := self._source_of(names):
            columns = _with_placeholder(source.columns)
            return find_format([*names, _ANSWER], columns), columns, source.system
        for candidate in (names, [*names, "response"]):
            if is_known(candidate):
                system = next(iter(self._detected_systems)) if len(self._detected_systems) == 1 else None
                return find_format(candidate), None, system
        if self._named:
            raise BadRowError(
                f"the row has {listed}. {self.trained_columns()}. Add those, or name the prompt with --column"
            )
        raise BadRowError(f"it is not clear which of {listed} is the prompt. Name it with --column")


def _prompt_side(columns: Columns) -> Json:
    return {role: value for role, value in columns.items() if role not in ("response", "reasoning", "label")}


def _with_placeholder(columns: Columns) -> Json:
    return _prompt_side(columns) | ({"response": _ANSWER} if "response" in columns else {})


def _ensure_answer(row: Json, name: str, *, is_chat: bool) -> bool:
    """Make the row end with an answer in text. Returns whether that is the placeholder."""
    if is_chat:
        if not (turns := list_of(row[name], f'"{name}"')):
            raise BadRowError(f'"{name}" is empty')
        row[name] = [*turns, assistant_turn(_PLACEHOLDER)]
        return True
    if is_empty(row.get(name)):
        row[name] = _PLACEHOLDER
        return True
    if isinstance(row[name], int | float):
        row[name] = str(row[name])
    return False
