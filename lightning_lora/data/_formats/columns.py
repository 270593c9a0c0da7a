"""Which columns of a row play which part."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning_lora._chat.messages import REASONING_FIELDS
from lightning_lora._chat.values import BadRowError
from lightning_lora.errors import UserError

Columns = Mapping[str, str | list[str]]

_MAIN = ("prompt", "response", "messages", "text")
_PARTS = (*_MAIN, "system", "reasoning", "tools")
_CHATS = {"messages": "messages", "conversations": "sharegpt", "conversation": "sharegpt"}
_PAIRS = {
    ("instruction", "instances"): "self-instruct",
    ("instruction", "output"): "alpaca",
    ("prompt", "completion"): "prompt/completion",
    ("question", "answer"): "question/answer",
}
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "user", "input")
_RESPONSES = ("output", "completion", "response", "answer", "solution", "assistant", "target")
_BESIDE_CHATS = {"system": ("system", "system_prompt"), "tools": ("tools", "functions")}
_BESIDE_PAIRS = {**_BESIDE_CHATS, "reasoning": REASONING_FIELDS, "history": ("history",)}
# Beside one of these, "text" is more likely half of a pair than a document.
_NOT_WITH_TEXT = {*_PROMPTS, *_RESPONSES, "label", "summary", "translation", "chosen"}


@dataclass(frozen=True)
class ColumnRoles:
    format: str
    columns: dict[str, tuple[str, ...]]  # for each part, the row's own names

    @cached_property
    def names(self) -> set[str]:
        """The columns that hold the prompt, the response or the whole."""
        return {name for part in _MAIN for name in self.columns.get(part, ())}

    @cached_property
    def required(self) -> list[str]:
        return [self.columns[part][0] for part in _MAIN if part in self.columns]


def plain_name(name: Any) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def check_columns(columns: Any) -> None:
    if columns is None:
        return
    example = 'as in {"prompt": "question", "response": "answer"}'
    if not isinstance(columns, Mapping):
        raise UserError(f"columns must map parts to column names, {example}.")
    for part, names in columns.items():
        if part not in _PARTS:
            raise UserError(f"columns has the key {part!r}. Its keys are {', '.join(_PARTS)}, {example}.")
        several = part in ("prompt", "response", "system", "text") and isinstance(names, list | tuple) and names
        if not all(isinstance(name, str) and name.strip() for name in (names if several else [names])):
            raise UserError(f"columns[{part!r}] must be a column's name, not {names!r}.")
    main = sorted(columns.keys() & _MAIN)
    if main not in (["prompt", "response"], ["messages"], ["text"]):
        raise UserError(f"columns must name prompt and response, or messages, or text, {example}.")
    unused = {"text": columns.keys() - {"text"}, "messages": columns.keys() & {"reasoning"}}.get(main[0])
    if unused:
        raise UserError(f"columns cannot name {min(unused)} together with {main[0]}.")


def is_known(names: Sequence[str], columns: Columns | None) -> bool:
    try:
        find_layout(names, columns)
    except BadRowError:
        return False
    return True


def find_layout(names: Sequence[Any], columns: Columns | None) -> ColumnRoles:
    spellings: dict[str, list[Any]] = {}
    for name in names:
        spellings.setdefault(plain_name(name), []).append(name)

    def own(name: str) -> str:
        if columns and name in names:
            return name
        found = list(dict.fromkeys(spellings.get(plain_name(name), [])))
        if not found:
            raise BadRowError(f'there is no column "{name}", which --data.columns names. The row has {_listed(names)}')
        if len(found) > 1:
            raise BadRowError(f"the columns {_listed(found)} have the same name. Rename one")
        return found[0]

    if columns:
        format = "columns"
        parts = {part: [given] if isinstance(given, str) else list(given) for part, given in columns.items()}
    else:
        format, parts = _detect(list(spellings), names)
    if "text" not in parts:
        taken = {plain_name(name) for chosen in parts.values() for name in chosen}
        for part, options in (_BESIDE_CHATS if columns or "messages" in parts else _BESIDE_PAIRS).items():
            if present := [name for name in options if name in spellings and name not in taken]:
                parts.setdefault(part, present)
    return ColumnRoles(format, {part: tuple(map(own, chosen)) for part, chosen in parts.items()})


def _detect(plain: list[str], names: Sequence[Any]) -> tuple[str, dict[str, list[str]]]:
    for name, format in _CHATS.items():
        if name in plain:
            return format, {"messages": [name]}
    prompts = [name for name in _PROMPTS if name in plain]
    prompts = [name for name in prompts if name != "input"] or prompts
    responses = [name for name in _RESPONSES if name in plain]
    pairs = [pair for pair in _PAIRS if set(pair) <= set(plain)]
    pairs = pairs or [(prompt, response) for prompt in prompts for response in responses]
    if len(pairs) == 1:
        prompt, response = pairs[0]
        context = [name for name in ("input", "context") if name in plain and name != prompt]
        format = _PAIRS.get(pairs[0], f"{prompt}/{response}")
        return format, {"prompt": [prompt, *context], "response": [response]}
    if "text" in plain and not _NOT_WITH_TEXT & set(plain):
        return "text", {"text": ["text"]}
    if not names:
        raise BadRowError("the row is empty")
    guess = pairs[0] if pairs else [*(str(name)[:40] for name in names if plain_name(name) != "id"), "...", "..."]
    flag = json.dumps({"prompt": guess[0], "response": guess[1]}, ensure_ascii=False)
    problem = "can be paired in more than one way" if pairs else "are no known format"
    halves = [set(pair) - set(plain) for pair in _PAIRS if len(set(pair) & set(plain)) == 1]
    if halves and not pairs:
        problem += f', as "{halves[-1].pop()}" is missing'
    raise BadRowError(f"the columns {_listed(names)} {problem}. Say which to use, as in --data.columns '{flag}'")


def _listed(names: Sequence[Any]) -> str:
    return ", ".join(f'"{str(name)[:40]}"' for name in names[:30]) + (", ..." if len(names) > 30 else "")
