"""Reading prompts from a file: any that `fit` reads, with or without answers, or text with one prompt a line."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from lightning_lora._chat.messages import Chat, assistant_turn
from lightning_lora._chat.render import Prompt
from lightning_lora._chat.values import BadRowError, is_empty, list_of, object_of, text_of
from lightning_lora._system.types import Json
from lightning_lora.data._formats.detect import RowConverter, find_format, is_known
from lightning_lora.data._formats.row import RowFormat, normalize_name, quote_names
from lightning_lora.data._readers.file import DataFile
from lightning_lora.data._readers.text import TextChunk
from lightning_lora.errors import UserError

_PLACEHOLDER = "-"  # the row formats need an answer, so a row without one gets this


class PromptRow(NamedTuple):
    prompt: Prompt
    place: str = ""  # for messages
    tools: list[Json] | None = None
    kept: tuple[tuple[str, object], ...] = ()  # the id and the reference, which go into the output


def read_prompts(path: Path, column: str | None = None, encoding: str | None = None) -> list[PromptRow]:
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a regular file. Give one file of prompts.")
    prompts: list[PromptRow] = []
    try:
        for place, value in _values(DataFile(path, partial(_is_known, column=column), encoding), column):
            prompts += _convert(value, column, place)
    except (BadRowError, UserError) as error:  # the readers name fit's flags
        message = str(error).replace("--data.columns", "--column").replace("--data.", "--")
        raise (type(error)(message) if isinstance(error, UserError) else UserError(f"{place}: {message}.")) from None
    if not prompts:
        raise UserError(f"{path} holds no prompt.")
    return prompts


def _values(file: DataFile, column: str | None) -> Iterator[tuple[str, object]]:
    if file.kind != "text":
        return ((file.place(number), row) for number, value in file.rows() for row in _unwrap(value, column))
    if column is not None:
        raise UserError(f"{file.name} is plain text, which has no column {column!r}.")
    text = "".join(cast(TextChunk, row.value).text for row in file.rows())
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    return ((f"{file.name}, prompt {number}", line) for number, line in enumerate(lines, 1))


def _unwrap(value: object, column: str | None) -> list[object]:
    """The rows in an object around one list, such as {"data": [...]}."""
    if not isinstance(value, dict) or _is_known(list(value), column):
        return [value]
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 and _is_known(list(lists[0][0]), column) else [value]


def _convert(value: object, column: str | None, place: str) -> Iterator[PromptRow]:
    if isinstance(value, BadRowError):
        raise value
    if isinstance(value, str):
        yield PromptRow(text_of(value, "the prompt"), place)
        return
    row = object_of({"messages": value} if isinstance(value, list) else value, "the row")
    format = _find_format(list(row), column)
    name = format.required_columns[-1]  # of the text, the messages or the response
    kept = tuple(("id", item) for key, item in row.items() if normalize_name(key) == "id")
    if "text" in format.columns:
        yield PromptRow(text_of(row[name], f'"{name}"'), place, None, kept)
        return
    added_answer = _ensure_answer(row, name, is_chat="messages" in format.columns)
    chats = RowConverter({"prompt": column, "response": name} if column else None).convert(row)
    for messages, tools in cast(list[Chat], chats):
        turns = [{key: item for key, item in turn.items() if key != "weight"} for turn in messages]
        if added_answer:
            turns.pop()
        reference = (("reference", turns.pop()["content"]),) if turns[-1]["role"] == "assistant" else ()
        roles = [turn["role"] for turn in turns]
        if "user" not in roles:
            raise BadRowError("the row has no user turn, so there is no prompt")
        yield PromptRow(turns[0]["content"] if roles == ["user"] else turns, place, tools, kept + reference)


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


def _find_format(names: Sequence[str], column: str | None) -> RowFormat:
    listed = quote_names(names) or "no columns"
    if column is not None:
        if normalize_name(column) not in map(normalize_name, names):
            raise BadRowError(f'there is no column "{column}". The row has {listed}')
        answer = f"answer to {column}"
        return find_format([*names, answer], {"prompt": column, "response": answer})
    for candidate in (names, [*names, "response"]):
        if is_known(candidate):
            return find_format(candidate)
    raise BadRowError(f"it is not clear which of {listed} is the prompt. Name it with --column")


def _is_known(names: Sequence[str], column: str | None) -> bool:
    try:
        _find_format(names, column)
    except BadRowError:
        return False
    return True
