"""Finding each row's format, from its column names or from the `columns` argument."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice

from lightning_lora._chat.messages import Chat
from lightning_lora._chat.values import BadRowError, is_empty, object_of
from lightning_lora._system.types import Json
from lightning_lora.data._formats import builtin
from lightning_lora.data._formats.row import MAIN_ROLES, RowFormat, RowView, normalize_name, quote_names
from lightning_lora.data._readers.rows import RawRow
from lightning_lora.errors import UserError

Columns = Mapping[str, str | list[str]]

# Each takes the set of a row's normalized column names, and returns a RowFormat or None. The first match wins.
FORMATS = [builtin.detect_messages, builtin.detect_pair, builtin.detect_text]

_ROLES = (*MAIN_ROLES, "system", "reasoning", "tools")


def check_columns(columns: object) -> None:
    example = 'as in {"prompt": "question", "response": "answer"}'
    if not isinstance(columns, Mapping):
        raise UserError(f"columns must map roles to column names, {example}.")
    for role, names in columns.items():
        if role not in _ROLES:
            raise UserError(f"columns has the key {role!r}. Its keys are {', '.join(_ROLES)}, {example}.")
        several = role in ("prompt", "response", "system", "text") and isinstance(names, list | tuple) and names
        if not all(isinstance(name, str) and name.strip() for name in (names if several else [names])):
            raise UserError(f"columns[{role!r}] must be a column's name, not {names!r}.")
    main = sorted(columns.keys() & MAIN_ROLES)
    if main not in (["prompt", "response"], ["messages"], ["text"]):
        raise UserError(f"columns must name prompt and response, or messages, or text, {example}.")
    unused = {"text": columns.keys() - {"text"}, "messages": columns.keys() & {"reasoning"}}.get(main[0])
    if unused:
        raise UserError(f"columns cannot name {min(unused)} together with {main[0]}.")


def is_known(names: Sequence[str], columns: Columns | None = None) -> bool:
    try:
        find_format(names, columns)
    except BadRowError:
        return False
    return True


def find_format(names: Sequence[str], columns: Columns | None = None) -> RowFormat:
    """The format, with its columns spelled as in `names`."""
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        spellings.setdefault(normalize_name(name), []).append(name)

    def as_spelled(name: str) -> str:
        found = [name] if columns and name in names else spellings.get(normalize_name(name))
        if not found:
            problem = f'there is no column "{name}", which --data.columns names'
            raise BadRowError(f"{problem}. The row has {quote_names(names)}")
        if len(found) > 1:
            raise BadRowError(f"the columns {quote_names(found)} have the same name. Rename one")
        return found[0]

    format = _from_argument(columns) if columns else _detect(names)
    roles = dict(format.columns)
    unused = spellings.keys() - {normalize_name(name) for chosen in roles.values() for name in chosen}
    for role, options in format.optional.items():
        if present := [name for name in options if name in unused]:
            roles.setdefault(role, present)
    return replace(format, columns={role: list(map(as_spelled, chosen)) for role, chosen in roles.items()})


def _from_argument(columns: Columns) -> RowFormat:
    roles = {role: [names] if isinstance(names, str) else names for role, names in columns.items()}
    if "text" in roles:
        return RowFormat("columns", roles, builtin.convert_text, optional={})
    return RowFormat("columns", roles, builtin.convert_messages if "messages" in roles else builtin.convert_pair)


def _detect(names: Sequence[str]) -> RowFormat:
    normalized = set(map(normalize_name, names))
    for detect in FORMATS:
        if format := detect(normalized):
            return format
    if pairs := builtin.possible_pairs(normalized):
        problem, (prompt, response) = "can be paired in more than one way", pairs[0]
    else:
        problem = "are no known format"
        prompt, response, *_ = *(str(name)[:40] for name in names if normalize_name(name) != "id"), "...", "..."
        if halves := [set(pair) - normalized for pair in builtin.NAMED_PAIRS if normalized & set(pair)]:
            problem += f', as "{halves[-1].pop()}" is missing'
    flag = json.dumps({"prompt": prompt, "response": response}, ensure_ascii=False)
    raise BadRowError(f"the columns {quote_names(names)} {problem}. Say which to use, as in --data.columns '{flag}'")


class RowConverter:
    """Converts the rows of one source, which may mix formats."""

    def __init__(self, columns: Columns | None) -> None:
        self.format_counts: Counter[str] = Counter()
        self.unused_columns: dict[str, None] = {}  # an ordered set
        self._columns = columns
        self._find = lru_cache(1000)(self._find_uncached)
        self._previous: RowFormat | None = None

    def unwrap(self, rows: Iterator[RawRow]) -> Iterator[RawRow]:
        """If the whole file is one object around a list of rows, such as {"data": [...]}, those rows."""
        head = list(islice(rows, 1))
        outer = head[0].value if head else None
        if isinstance(outer, dict) and not is_known(list(outer), self._columns):
            head += islice(rows, 1)
            keys = [key for key, value in outer.items() if key != "instances" and self._holds_rows(value)]
            if len(head) == len(keys) == 1:
                self.unused_columns |= dict.fromkeys(str(key)[:40] for key in islice(outer, 30) if key != keys[0])
                return (RawRow(head[0].number, value) for value in outer[keys[0]])
        return chain(head, rows)

    def convert(self, value: object) -> list[Chat] | str:
        if isinstance(value, BadRowError):
            raise value
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            value = {"messages": value}
        row = object_of(value, "the row")
        format = self._previous = self._format_of(row)
        content = format.convert(RowView(row, format))
        self.format_counts[format.name] += 1
        return content

    def _holds_rows(self, value: object) -> bool:
        first = value[0] if isinstance(value, list) and value else None
        return isinstance(first, dict) and is_known(list(first), self._columns)

    def _format_of(self, row: Json) -> RowFormat:
        """A row with only some of the previous row's columns is a broken row of that format, not a new format."""
        previous = self._previous
        if previous and all(is_empty(row.get(name)) for name in previous.required_columns):
            previous = None
        if not (filled := tuple(name for name, value in row.items() if value is not None)):
            raise BadRowError("the row is empty")
        try:
            format = self._find(filled)
        except BadRowError:
            return previous or self._find(tuple(row))
        if previous:
            return previous if format.name == "text" or format.main_columns < previous.main_columns else format
        return self._find(tuple(row)) if format.name == "text" else format

    def _find_uncached(self, names: Sequence[str]) -> RowFormat:
        format = find_format(names, self._columns)
        used = {name for chosen in format.columns.values() for name in chosen}
        if len(self.unused_columns) < 30:
            self.unused_columns |= dict.fromkeys(str(name)[:40] for name in names[:30] if name not in used)
        return format
