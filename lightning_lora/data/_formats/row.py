"""What a row format provides, and the view of a row that it converts."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from lightning_lora._chat.messages import MAX_TURNS, Chat, Message, read_messages, read_tools
from lightning_lora._chat.values import BadRowError, is_empty, json_text, kind_of, text_of
from lightning_lora._system.types import Json

MAIN_ROLES = ("prompt", "response", "messages", "text")
CHAT_EXTRAS = {"system": ("system", "system_prompt"), "tools": ("tools", "functions")}


@dataclass(frozen=True)
class RowFormat:
    name: str
    columns: Mapping[str, Sequence[str]]  # by role: prompt and response, or messages, or text
    convert: Callable[["RowView"], list[Chat] | str]
    optional: Mapping[str, Sequence[str]] = field(default_factory=CHAT_EXTRAS.copy)  # read where a row has them

    @cached_property
    def main_columns(self) -> set[str]:
        return {name for role in MAIN_ROLES for name in self.columns.get(role, ())}

    @cached_property
    def required_columns(self) -> list[str]:
        return [self.columns[role][0] for role in MAIN_ROLES if role in self.columns]


@dataclass
class RowView:
    """A row's values, read by role. Errors name the row's own columns."""

    values: Json
    format: RowFormat

    def column(self, role: str) -> str:
        return self.format.columns[role][0]

    def cells(self, role: str) -> list[tuple[str, object]]:
        """The name and the value of each column with this role."""
        return [(name, self.values.get(name)) for name in self.format.columns.get(role, ())]

    def text(self, role: str, *, required: bool = False) -> str:
        """The role's columns, joined with blank lines."""
        texts = [self._as_text(value, f'"{name}"') for name, value in self.cells(role) if not is_empty(value)]
        if required and (not texts or self.values.get(self.column(role)) is None):
            name = self.column(role)
            raise BadRowError(f'"{name}" is {"empty" if name in self.values else "missing"}')
        return "\n\n".join(texts)

    def messages(self, role: str) -> list[Message]:
        name = self.column(role)
        if name not in self.values:
            raise BadRowError(f'"{name}" is missing')
        return read_messages(self.values[name], name)

    def chat(self, messages: list[Message]) -> Chat:
        """These turns, with the row's system prompt and tools."""
        tools = None
        for name, value in self.cells("tools"):
            tools = tools or read_tools(value, name)
        chat = Chat(self._with_system(messages), tools)
        if len(chat.messages) > MAX_TURNS:
            raise BadRowError(f"the row has more than the limit of {MAX_TURNS:,} turns")
        if not chat.learned_turns():
            name = self.format.required_columns[-1]
            which = " with a weight of 1 after a prompt" if any("weight" in turn for turn in messages) else ""
            raise BadRowError(f'"{name}" has no assistant turn{which}, so there is nothing to learn from it')
        return chat

    def _as_text(self, value: object, where: str) -> str:
        if not isinstance(value, int | float | list | dict):
            return text_of(value, where)
        if self.format.name != "columns":
            advice = "a column named in --data.columns is taken as JSON"
            raise BadRowError(f"{where} is {kind_of(value)}, not text ({advice})")
        return json_text(value, where)

    def _with_system(self, messages: list[Message]) -> list[Message]:
        system = {"role": "system", "content": self.text("system")}
        if not system["content"] or messages[:1] == [system]:
            return messages
        if messages and messages[0]["role"] == "system":
            raise BadRowError(f'"{self.column("system")}" and the first turn give different system prompts')
        return [system, *messages]


def normalize_name(name: object) -> str:
    """A column's name in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def quote_names(names: Sequence[object]) -> str:
    return ", ".join(f'"{str(name)[:40]}"' for name in names[:30]) + (", ..." if len(names) > 30 else "")
