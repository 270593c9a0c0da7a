"""From a row in any known format to chats, or to plain text."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from lightning_lora._chat.messages import MAX_TURNS, Chat, Message, read_messages, read_tools
from lightning_lora._chat.values import BadRowError, is_absent, json_text, kind_of, list_of, object_of, text_of
from lightning_lora.data._formats.columns import ColumnRoles, Columns, find_layout, is_known, plain_name
from lightning_lora.data._readers.rows import RawRow


class RowReader:
    """Reads the rows of one source, which may mix formats."""

    def __init__(self, columns: Columns | None) -> None:
        self.formats: Counter[str] = Counter()
        self.unused: dict[str, None] = {}  # columns that no part reads, in order
        self._columns = columns
        self._layouts: dict[tuple[Any, ...], ColumnRoles] = {}
        self._last: ColumnRoles | None = None

    def unwrapped(self, rows: Iterator[RawRow]) -> Iterator[RawRow]:
        """The rows, or those in its one list of rows where a whole file is an object such as {"data": [...]}."""
        head = list(islice(rows, 1))
        outer = head[0].value if head else None
        if isinstance(outer, dict) and not is_known(list(outer), self._columns):
            head += islice(rows, 1)
            keys = [key for key, value in outer.items() if key != "instances" and self._holds_rows(value)]
            if len(head) == len(keys) == 1:
                self.unused |= dict.fromkeys(str(key)[:40] for key in islice(outer, 30) if key != keys[0])
                return (RawRow(head[0].number, value) for value in outer[keys[0]])
        return chain(head, rows)

    def _holds_rows(self, value: Any) -> bool:
        first = value[0] if isinstance(value, list) and value else None
        return isinstance(first, dict) and is_known(list(first), self._columns)

    def read(self, value: Any) -> list[Chat] | str:
        if isinstance(value, BadRowError):
            raise value
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            value = {"messages": value}
        layout = self._last = self._layout(object_of(value, "the row"))
        content = _Fields(value, layout).content()
        self.formats[layout.format] += 1
        return content

    def _layout(self, row: Mapping[str, Any]) -> ColumnRoles:
        """A row with only some columns of its neighbours' format is a broken one of them, not one of another format."""
        last = self._last
        if last is not None and all(is_absent(row.get(name)) for name in last.required):
            last = None
        filled = [name for name, value in row.items() if value is not None]
        try:
            layout = self._find(filled)
        except BadRowError:
            if last is not None:
                return last
            if not filled:
                raise BadRowError("the row is empty") from None
            return self._find(list(row))
        if last is not None:
            return last if layout.format == "text" or layout.names < last.names else layout
        return self._find(list(row)) if layout.format == "text" else layout

    def _find(self, names: Sequence[str]) -> ColumnRoles:
        key = tuple(names)
        if key not in self._layouts:
            if len(self._layouts) > 1000:
                self._layouts.clear()
            layout = self._layouts[key] = find_layout(names, self._columns)
            used = {name for chosen in layout.columns.values() for name in chosen}
            if len(self.unused) < 30:
                self.unused |= dict.fromkeys(str(name)[:40] for name in names[:30] if name not in used)
        return self._layouts[key]


class _Fields:
    def __init__(self, row: Mapping[str, Any], layout: ColumnRoles) -> None:
        self._row = row
        self._layout = layout
        self._names = layout.columns

    def content(self) -> list[Chat] | str:
        if "text" in self._names:
            return self._text("text", required=True)
        tools = None
        for name in self._names.get("tools", ()):
            tools = tools or read_tools(self._row.get(name), name)
        if "messages" in self._names:
            chats = [self._turns("messages")]
        elif self._layout.format == "self-instruct":
            chats = self._instances()
        else:
            chats = [self._history() + self._prompt() + self._response()]
        field = self._names.get("messages", self._names.get("response", ()))[0]
        return [Chat(_learnable(self._with_system(messages), field), tools) for messages in chats]

    def _text(self, part: str, *, required: bool = False) -> str:
        """The columns of one part, with a blank line between them."""
        names, texts = self._names.get(part, ()), []
        for name in names:
            value = self._row.get(name)
            if is_absent(value):
                continue
            if isinstance(value, int | float | list | dict):
                if self._layout.format != "columns":
                    raise BadRowError(
                        f'"{name}" is {kind_of(value)}, not text (a column named in --data.columns is taken as JSON)'
                    )
                value = json_text(value, f'"{name}"')
            texts.append(text_of(value, f'"{name}"'))
        if required and (not texts or self._row.get(names[0]) is None):
            raise BadRowError(f'"{names[0]}" is {"empty" if names[0] in self._row else "missing"}')
        return "\n\n".join(texts)

    def _turns(self, part: str) -> list[Message]:
        name = self._names[part][0]
        if name not in self._row:
            raise BadRowError(f'"{name}" is missing')
        return read_messages(self._row[name], name)

    def _holds_turns(self, part: str) -> bool:
        value = self._row.get(self._names[part][0])
        first = value[0] if isinstance(value, list) and value else None
        return isinstance(first, Mapping) and ("role" in first or {"from", "value"} <= first.keys())

    def _prompt(self) -> list[Message]:
        if self._holds_turns("prompt"):
            return [turn | {"weight": 0} if "weight" in turn else turn for turn in self._turns("prompt")]
        return [{"role": "user", "content": self._text("prompt", required=True)}]

    def _response(self) -> list[Message]:
        if self._holds_turns("response"):
            return self._turns("response")
        answer = _answer(self._text("response", required=True))
        if thought := self._text("reasoning"):
            answer["reasoning_content"] = thought
        return [answer]

    def _history(self) -> list[Message]:
        messages = []
        for name in self._names.get("history", ()):
            for index, pair in enumerate(list_of(self._row.get(name), f'"{name}"')):
                where = f'"{name}[{index}]"'
                if not isinstance(pair, list | tuple) or len(pair) != 2 or is_absent(pair[1]):
                    raise BadRowError(f"{where} is not a pair of a prompt and its answer")
                messages += [{"role": "user", "content": text_of(pair[0], where)}, _answer(text_of(pair[1], where))]
        return messages

    def _instances(self) -> list[list[Message]]:
        name, instruction, chats = self._names["response"][0], self._text("prompt", required=True), []
        for index, item in enumerate(list_of(self._row.get(name), f'"{name}"')):
            where = f"{name}[{index}]"
            instance = {plain_name(key): value for key, value in object_of(item, f'"{where}"').items()}
            if is_absent(instance.get("output")):
                raise BadRowError(f'"{where}.output" is empty')
            given = "" if is_absent(instance.get("input")) else "\n\n" + text_of(instance["input"], f'"{where}.input"')
            answer = _answer(text_of(instance["output"], f'"{where}.output"'))
            chats.append([{"role": "user", "content": instruction + given}, answer])
        if not chats:
            raise BadRowError(f'"{name}" is empty')
        return chats

    def _with_system(self, messages: list[Message]) -> list[Message]:
        system = self._text("system")
        if not system or messages[:1] == [{"role": "system", "content": system}]:
            return messages
        if messages and messages[0]["role"] == "system":
            raise BadRowError(f'"{self._names["system"][0]}" and the first turn give different system prompts')
        return [{"role": "system", "content": system}, *messages]


def _answer(text: str) -> Message:
    return {"role": "assistant", "content": text, "weight": 1}


def _learnable(messages: list[Message], field: str) -> list[Message]:
    if len(messages) > MAX_TURNS:
        raise BadRowError(f"the row has more than the limit of {MAX_TURNS:,} turns")
    if not any(message.get("weight") for message in messages[1:]):
        which = " with a weight of 1 after a prompt" if any("weight" in message for message in messages) else ""
        raise BadRowError(f'"{field}" has no assistant turn{which}, so there is nothing to learn from it')
    return messages
