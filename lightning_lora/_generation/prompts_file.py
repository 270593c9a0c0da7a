"""The prompts in a file: any that `fit` reads, the same without its answers, or text with one prompt a line."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lightning_lora._chat.prompting import Prompt
from lightning_lora._chat.values import BadRowError, is_absent, list_of, object_of, text_of
from lightning_lora.data._formats.columns import ColumnRoles, find_layout, is_known, plain_name
from lightning_lora.data._formats.convert import RowReader
from lightning_lora.data._readers.file import DataFile
from lightning_lora.errors import UserError

# The readers want an answer, so a row that has none is lent one.
_LENT_COLUMN, _LENT_ANSWER = "response", "-"


class Question(NamedTuple):
    prompt: Prompt
    place: str = ""  # for a message
    tools: Any = None
    kept: tuple[tuple[str, Any], ...] = ()  # what its row says that goes on into the output


def read_prompts(path: Path, column: str | None = None, encoding: str | None = None) -> list[Question]:
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a regular file. Give one file of prompts.")
    try:
        questions = list(_questions(DataFile(path, partial(_is_known, column=column), encoding), column))
    except UserError as error:  # the readers speak of fit's flags
        raise type(error)(str(error).replace("--data.columns", "--column").replace("--data.", "--")) from None
    if not questions:
        raise UserError(f"{path} holds no prompt.")
    return questions


def _questions(file: DataFile, column: str | None) -> Iterator[Question]:
    if file.kind == "text" and column is not None:
        raise UserError(f"{file.name} is plain text, which has no column {column!r}.")
    rows: Any = file.rows()
    if file.kind == "text":
        lines = [line.strip() for line in "".join(row.value.text for row in rows).split("\n")]
        rows = enumerate(filter(None, lines), 1)
    for number, value in rows:
        place = f"{file.name}, prompt {number}" if file.kind == "text" else file.place(number)
        try:
            for row in _unwrapped(value, column):
                yield from _read(row, column, place)
        except BadRowError as error:
            raise UserError(f"{place}: {error}.") from None


def _unwrapped(value: Any, column: str | None) -> list[Any]:
    """The rows of an object around one list, such as {"data": [...]}."""
    if not isinstance(value, dict) or _is_known(list(value), column):
        return [value]
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 and _is_known(list(lists[0][0]), column) else [value]


def _read(value: Any, column: str | None, place: str) -> Iterator[Question]:
    if isinstance(value, BadRowError):
        raise value
    if isinstance(value, str):
        yield Question(text_of(value, "the prompt"), place)
        return
    row = dict(object_of({"messages": value} if isinstance(value, list) else value, "the row"))
    layout = _layout(list(row), column)
    kept = tuple(("id", item) for name, item in row.items() if plain_name(name) == "id")
    if "text" in layout.columns:
        yield Question(text_of(row[name := layout.columns["text"][0]], f'"{name}"'), place, None, kept)
        return
    if "messages" in layout.columns:
        name, lent = layout.columns["messages"][0], True
        if not (turns := list_of(row[name], f'"{name}"')):
            raise BadRowError(f'"{name}" is empty')
        row[name] = [*turns, {"role": "assistant", "content": _LENT_ANSWER}]
    elif lent := is_absent(row.get(name := layout.columns["response"][0])):
        row[name] = _LENT_ANSWER
    elif isinstance(row[name], int | float):
        row[name] = str(row[name])
    chats: Any = RowReader({"prompt": column, "response": name} if column else None).read(row)
    for chat in chats:
        turns = [{key: item for key, item in turn.items() if key != "weight"} for turn in chat.messages]
        turns = turns[:-1] if lent else turns
        reference = (("reference", turns.pop()["content"]),) if turns[-1]["role"] == "assistant" else ()
        if all(turn["role"] != "user" for turn in turns):
            raise BadRowError("the row has no user's turn, so there is no prompt")
        alone = [turn["role"] for turn in turns] == ["user"]
        yield Question(turns[0]["content"] if alone else turns, place, chat.tools, kept + reference)


def _layout(names: Sequence[str], column: str | None) -> ColumnRoles:
    if column is not None:
        lent = f"answer to {column}"
        if plain_name(column) not in map(plain_name, names):
            raise BadRowError(f'there is no column "{column}". The row has {_listed(names)}')
        return find_layout([*names, lent], {"prompt": column, "response": lent})
    for tried in (names, [*names, _LENT_COLUMN]):
        if is_known(tried, None):
            return find_layout(tried, None)
    raise BadRowError(f"it is not clear which of {_listed(names)} is the prompt. Name it with --column")


def _is_known(names: Sequence[str], column: str | None) -> bool:
    try:
        _layout(names, column)
    except BadRowError:
        return False
    return True


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f'"{str(name)[:40]}"' for name in names[:30]) or "no columns"
