"""What a row format provides, and the view of a row that it converts."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias

from lightning_lora._chat.calls import standard_chat
from lightning_lora._chat.image_turns import ONLY_TEXT, photos_of, with_photos
from lightning_lora._chat.messages import MAX_TURNS, Chat, Message, read_messages, read_tools, shows_tools
from lightning_lora._chat.photos import PhotoReader
from lightning_lora._chat.values import BadRowError, is_empty, json_text, kind_of, list_of, object_of, parsed, text_of
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.data._formats.advice import columns_setting
from lightning_lora.data._formats.providers import standard_tools, standard_turns, text_of_blocks, with_turn_flags
from lightning_lora.data._formats.shaping import Shape, fill, fill_required

MAIN_ROLES = ("prompt", "response", "messages", "text", "tokens", "rejected", "chosen")
CHAT_EXTRAS = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "arguments": ("chat_template_kwargs",),
}
_LISTS = ('["', "['", "[]")  # how one begins in a cell of a table


class Tokens(NamedTuple):
    ids: list[int]
    has_loss: list[bool]


class Preference(NamedTuple):
    """Two answers to one prompt, as chats or as plain text. A row with a label has only one of them."""

    chosen: Chat | str | None
    rejected: Chat | str | None


Content: TypeAlias = list[Chat] | str | Tokens | Preference


def chats_of(content: Content) -> list[Chat]:
    return [side for side in content if isinstance(side, Chat)] if isinstance(content, list | Preference) else []


@dataclass(frozen=True)
class RowFormat:
    name: str
    columns: Mapping[str, Sequence[str]]  # by role, such as prompt and response
    convert: Callable[["RowView"], Content]
    optional: Mapping[str, Sequence[str]] = field(default_factory=CHAT_EXTRAS.copy)  # read where a row has them
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # those of `columns` that are built from others
    shaped_from: Mapping[str, str] = field(default_factory=dict)  # the row's spelling of each name in a shape

    @property
    def is_chat(self) -> bool:
        return "prompt" in self.columns or "messages" in self.columns or "images" in self.columns

    @cached_property
    def read(self) -> set[str]:
        return {*self.shaped_from.values(), *(name for names in self.columns.values() for name in names)}

    @cached_property
    def main_columns(self) -> set[str]:
        return {name for role in MAIN_ROLES for name in self.columns.get(role, ())}

    @property
    def as_argument(self) -> dict[str, str | list[str]]:
        """The `columns` that read a row in this way."""
        named = {role: names for role, names in self.columns.items() if role != "arguments"}
        return {role: list(names) if names[1:] else names[0] for role, names in named.items()}

    @cached_property
    def required_columns(self) -> list[str]:
        return [self.columns[role][0] for role in MAIN_ROLES if role in self.columns]


@dataclass
class RowView:
    """A row's values, read by role. Errors name the row's own columns."""

    values: Json
    format: RowFormat
    events: set[str] = field(default_factory=set)
    system: str | None = None  # for a chat that has none
    needs_answer: bool = True
    photos: PhotoReader | None = None  # None where the model takes no images

    @cached_property
    def unread(self) -> Json:
        return {name: value for name, value in self.values.items() if name not in self.format.read}

    def column(self, role: str) -> str:
        return self.format.columns[role][0]

    def cells(self, role: str) -> list[tuple[str, object]]:
        """The name and the value of each column with this role."""
        return [(name, self._value(role, name)) for name in self.format.columns.get(role, ())]

    def text(self, role: str, *, required: bool = False) -> str:
        """The role's columns, joined with blank lines."""
        cells = self.cells(role)
        texts = [self._as_text(value, f'"{name}"') for name, value in cells if not is_empty(value)]
        is_all_in_images = role == "prompt" and bool(self.images)
        if required and not is_all_in_images and (not texts or cells[0][1] is None):
            name = self.column(role)
            raise BadRowError(f'"{name}" is {"empty" if name in self.values else "missing"}')
        return "\n\n".join(texts)

    def messages(self, role: str) -> list[Message]:
        name = self.column(role)
        if name not in self.values:
            raise BadRowError(f'"{name}" is missing')
        turns = self.values[name]
        if role == "messages":
            turns = with_turn_flags(turns, self.unread, name)
        elif isinstance(turns, Mapping):
            turns = [turns]
        return read_messages(standard_turns(turns, name), name)

    @cached_property
    def tools(self) -> list[Json] | None:
        found = (read_tools(standard_tools(value, name), name) for name, value in self.cells("tools"))
        return next(filter(None, found), None)

    @cached_property
    def images(self) -> list[object] | None:
        """Unread. None if the row has no column for them."""
        if "images" not in self.format.columns:
            return None if self.values.keys().isdisjoint({"image", "images"}) else []
        found: list[object] = []
        for name, value in self.cells("images"):
            is_list = isinstance(value, list | tuple) or (isinstance(value, str) and value.lstrip()[:2] in _LISTS)
            found += list_of(value, f'"{name}"') if is_list or is_empty(value) else [value]
        return found

    def chat(self, messages: list[Message]) -> Chat:
        """These turns, with the row's images, system prompt, tools and template arguments."""
        if self.photos is None and (self.images or photos_of(messages)):
            raise BadRowError(
                f"the row has an image, and {ONLY_TEXT}. Use a vision-language model. If the text makes sense "
                f"without it, name the text's columns with {setting('data.columns')}"
            )
        if self.photos is not None:
            messages = with_photos(messages, self.images, self.photos)
        chat = standard_chat(Chat(messages, self.tools, self._template_arguments()))
        messages = self._with_system(chat.messages)
        chat = chat._replace(messages=messages, tools=None if shows_tools(messages, chat.tools) else chat.tools)
        if len(chat.messages) > MAX_TURNS:
            raise BadRowError(f"the row has more than the limit of {MAX_TURNS:,} turns")
        if self.needs_answer and not chat.learned_turns():
            name = self.format.required_columns[-1]
            which = " with a weight of 1 after a prompt" if any("weight" in turn for turn in messages) else ""
            raise BadRowError(f'"{name}" has no assistant turn{which}, so there is nothing to learn from it')
        return chat

    def _template_arguments(self) -> Json | None:
        for name, value in self.cells("arguments"):
            if not is_empty(value):
                where = f'"{name}"'
                return json.loads(json_text(object_of(parsed(value, where), where), where)) or None
        return None

    def _value(self, role: str, name: str) -> object:
        if (shape := self.format.shapes.get(name)) is not None:
            build = fill_required if self.format.columns[role] == [name] and role in MAIN_ROLES else fill
            return build(shape, self.values, lambda column: self.values.get(self.format.shaped_from[column]))
        value = self.values.get(name)
        return text_of_blocks(value) if role == "system" else value

    def _as_text(self, value: object, where: str) -> str:
        if not isinstance(value, int | float | list | dict):
            return text_of(value, where)
        if self.format.name != "columns":
            advice = f"To take it as JSON, pass {columns_setting(**self.format.as_argument)}"
            raise BadRowError(f"{where} is {kind_of(value)}, not text. {advice}")
        return json_text(value, where)

    def _with_system(self, messages: list[Message]) -> list[Message]:
        system = {"role": "system", "content": self.text("system")}
        if self.system and not system["content"]:
            has_own = bool(messages) and messages[0]["role"] == "system"
            if not (has_own and messages[0]["content"].strip()):
                return [system | {"content": self.system}, *messages[has_own:]]
        if not system["content"] or messages[:1] == [system]:
            return messages
        if messages and messages[0]["role"] == "system":
            raise BadRowError(f'"{self.column("system")}" and the first turn give different system prompts')
        return [system, *messages]


@lru_cache(4096)
def normalize_name(name: object) -> str:
    """A column's name in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def quote_names(names: Sequence[object]) -> str:
    return ", ".join(f'"{str(name)[:40]}"' for name in names[:30]) + (", ..." if len(names) > 30 else "")
