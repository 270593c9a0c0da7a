"""One JSON object that holds a whole table: a wrapper around the rows, or one of pandas' orients."""

from collections.abc import Callable, Mapping, Sequence

from lightning_lora._system.types import Json

IsRow = Callable[[Json], bool]


def wrapped_key(outer: Json, is_row: IsRow) -> str | None:
    """The key of the one list of rows, as in {"data": [...]}."""
    keys = [key for key, value in outer.items() if key != "instances" and _starts_with_row(value, is_row)]
    return keys[0] if len(keys) == 1 and not is_row(outer) else None


def pandas_rows(outer: Json, is_row: IsRow) -> Sequence[Json] | None:
    """The rows of the orients `split`, `columns`, `index` and `list`."""
    values = list(outer.values())
    if outer.keys() - {"index"} == {"columns", "data"} and all(isinstance(value, list) for value in values):
        names = [str(name) for name in outer["columns"]]
        is_table = all(isinstance(cells, list) and len(cells) == len(names) for cells in outer["data"])
        return [dict(zip(names, cells, strict=True)) for cells in outer["data"]] if is_table else None
    if values and all(isinstance(value, dict) and value and value.keys() == values[0].keys() for value in values):
        is_numbered = all(str(index).lstrip("-").isdigit() for index in values[0])
        if is_numbered or (is_row(outer) and len(values[0]) > 1 and not _is_turn(values[0])):
            return [{name: column[index] for name, column in outer.items()} for index in values[0]]
        return values if is_row(values[0]) else None
    if values and all(isinstance(value, list) and value and len(value) == len(values[0]) for value in values):
        is_one_row = any(isinstance(value[0], Mapping) for value in values) or all(
            isinstance(value[0], int) for value in values
        )  # of messages, or of token ids
        if is_row(outer) and not is_one_row:
            return [dict(zip(outer, cells, strict=True)) for cells in zip(*values, strict=True)]
    return None


def _starts_with_row(value: object, is_row: IsRow) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and is_row(first)


def _is_turn(value: object) -> bool:
    return isinstance(value, Mapping) and not {"role", "from", "parts", "human", "user"}.isdisjoint(value)
