"""Values of `columns` that are built from several columns: a template, or a mapping that gives a JSON object."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeAlias

from lightning_lora._chat.values import BadRowError, is_empty, json_text, text_of

Shape: TypeAlias = str | Mapping[str, "Shape"]  # a column's name, a template, or a JSON object of those

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def is_template(text: str, names: Collection[str]) -> bool:
    """A column's own name may have braces too."""
    return text not in names and any(match[1] for match in _FIELD.finditer(text))


def is_shape(value: object) -> bool:
    if isinstance(value, Mapping):
        return bool(value) and all(isinstance(key, str) and is_shape(item) for key, item in value.items())
    return isinstance(value, str) and bool(value.strip())


def columns_in(shape: Shape, names: Collection[str] = ()) -> Iterator[str]:
    if not isinstance(shape, str):
        for item in shape.values():
            yield from columns_in(item, names)
    elif is_template(shape, names):
        yield from (match[1] for match in _FIELD.finditer(shape) if match[1])
    else:
        yield shape


def fill(shape: Shape, names: Collection[str], cell: Callable[[str], object]) -> object:
    """Nothing in a template or in a cell is evaluated. An empty cell is empty text, or null in an object."""

    def as_text(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0][0]
        value, where = cell(match[1]), f'"{match[1]}"'
        if is_empty(value):
            return ""
        return json_text(value, where) if isinstance(value, int | float | list | dict) else text_of(value, where)

    if not isinstance(shape, str):
        return {key: fill(item, names, cell) for key, item in shape.items()}
    if is_template(shape, names):
        return _FIELD.sub(as_text, shape)
    return None if is_empty(value := cell(shape)) else value


def fill_required(shape: Shape, names: Collection[str], cell: Callable[[str], object]) -> object:
    used = list(columns_in(shape, names))
    if all(is_empty(cell(name)) for name in used):
        raise BadRowError(f'"{used[0]}" is empty' + (", and so are the columns used with it" if used[1:] else ""))
    return fill(shape, names, cell)


def could_give(shape: object, text: str) -> bool:
    """Whether `text` has all the fixed words of a prompt's template, or of each in a list."""
    if isinstance(shape, list):
        return all(could_give(part, text) for part in shape)
    if not isinstance(shape, str) or not re.search(r"\{.*\}", shape):
        return True
    return all(word in text for word in re.sub(r"\{[^{}]*\}|[{}]", " ", shape).split())
