"""Finding a row's format, from its column names or from the `columns` argument."""

import json
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

from lightning_lora._chat.values import BadRowError
from lightning_lora.data._formats import builtin, images, labelling, preferences, tokens
from lightning_lora.data._formats.advice import columns_setting
from lightning_lora.data._formats.row import RowFormat, normalize_name, quote_names
from lightning_lora.data._formats.shaping import Shape, columns_in, is_shape, is_template
from lightning_lora.errors import UserError

Columns = Mapping[str, Any]  # by role, a Shape or a list of them; for `label` and `images`, also None
Detectors = Sequence[Callable[[Set[str]], RowFormat | None]]

# Each takes the set of a row's normalized column names, and returns a RowFormat or None. The first match wins.
FORMATS = [
    builtin.detect_messages,
    builtin.detect_pair,
    labelling.detect_labelling,
    builtin.detect_text,
    tokens.detect_tokens,
]

_MAIN_ROLES = ("prompt", "response", "messages", "text", *preferences.SIDES)
_TEXT_ROLES = ("prompt", "response", "system", "text", *preferences.SIDES)
_ANSWERS = ("response", *preferences.SIDES)
_ROLES = (*_MAIN_ROLES, "system", "reasoning", "tools", "history", "label", "images")
_BESIDE_CONTENT = {"label", "images"}  # named alone, these leave the format to be detected


def check_columns(columns: object) -> None:
    example = 'as in {"prompt": "question", "response": "answer"}'
    if not isinstance(columns, Mapping):
        raise UserError(f"columns must map roles to column names, {example}.")
    for role, names in columns.items():
        if role not in _ROLES:
            raise UserError(f"columns has the key {role!r}. Its keys are {', '.join(_ROLES)}, {example}.")
        several = role in (*_TEXT_ROLES, "images") and isinstance(names, list | tuple) and names
        is_valid = all(isinstance(name, str) and name.strip() for name in (names if several else [names]))
        if not (is_valid or (role in _ANSWERS and is_shape(names)) or (role in _BESIDE_CONTENT and names is None)):
            raise UserError(f"columns[{role!r}] must be a column's name, not {names!r}.")
    main = sorted(columns.keys() & _MAIN_ROLES)
    if (columns and columns.keys() <= _BESIDE_CONTENT) or (main == ["response"] and columns.get("images")):
        return
    if columns.keys() & preferences.SIDES:
        return _check_pair_columns(columns)
    if main not in (["prompt", "response"], ["prompt"], ["messages"], ["text"]):
        raise UserError(f"columns must name prompt and response, or messages, or text, {example}.")
    unused = {
        "text": columns.keys() - {"text", *([] if columns.get("images") else ["images"])},
        "messages": columns.keys() & {"reasoning", "history"},
    }.get(main[0])
    if unused:
        raise UserError(f"columns cannot name {min(unused)} together with {main[0]}.")


def _check_pair_columns(columns: Columns) -> None:
    if not columns.keys() >= set(preferences.SIDES):
        raise UserError("columns must name both chosen and rejected, or neither.")
    unused = columns.keys() & {"response", "text", "reasoning", "label", *(["messages"] if "prompt" in columns else [])}
    if unused:
        raise UserError(f"columns cannot name {min(unused)} together with chosen and rejected.")


def named_columns(columns: Columns | None) -> set[str]:
    """The columns that give a row's content. It is empty where the format is detected."""
    if not columns or columns.keys() <= _BESIDE_CONTENT:
        return set()
    shapes = [shape for role, given in columns.items() if role != "label" and given for shape in _listed(given)]
    return {name for shape in shapes for name in columns_in(shape)}


def is_known(names: Sequence[str], columns: Columns | None = None, with_images: Sequence[str] = ()) -> bool:
    try:
        find_format(names, columns, [preferences.detect_preference], with_images)
    except BadRowError:
        return False
    return True


def find_format(
    names: Sequence[str], columns: Columns | None = None, first: Detectors = (), with_images: Sequence[str] = ()
) -> RowFormat:
    """The format, with its columns spelled as in `names`. `first` are tried before FORMATS.

    `with_images` are the columns in which the row has images. A detected format reads those.
    """
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        spellings.setdefault(normalize_name(name), []).append(name)
    shapes: dict[str, Shape] = {}
    shaped_from: dict[str, str] = {}

    def as_spelled(name: str, role: str) -> str:
        found = [name] if columns and name in names else spellings.get(normalize_name(name))
        if not found:
            problem = f'there is no column "{name}", which is named for the {role}'
            braces = ". For a brace in a template, write two" if shapes and not name.isidentifier() else ""
            raise BadRowError(f"{problem}. The row has {quote_names(names)}{braces}")
        if len(found) > 1:
            raise BadRowError(f"the columns {quote_names(found)} have the same name. Rename one")
        return found[0]

    def as_column(role: str, shape: Shape) -> str:
        if isinstance(shape, str) and not (role in (*_TEXT_ROLES, "reasoning") and is_template(shape, names)):
            return as_spelled(shape, role)
        key = shape if isinstance(shape, str) else json.dumps(shape)
        shapes[key] = shape
        shaped_from.update({name: as_spelled(name, role) for name in columns_in(shape, names)})
        return key

    given = {role: _listed(value) for role, value in (columns or {}).items() if value is not None}
    if named_columns(columns):
        format = _from_argument(given)
    else:
        given |= {"images": with_images} if with_images and "images" not in (columns or ()) else {}
        pictured = {normalize_name(name) for name in given.get("images", ())}
        format = _detect([name for name in names if normalize_name(name) not in pictured], first, bool(pictured))
    chosen: dict[str, Sequence[Shape]] = {**format.columns, **given}
    roles = {role: [as_column(role, shape) for shape in listed] for role, listed in chosen.items()}
    read = {*shaped_from.values(), *(name for listed in roles.values() for name in listed)}
    unused = spellings.keys() - set(map(normalize_name, read))
    for role, options in format.optional.items():
        if role not in roles and (present := [name for name in options if name in unused]):
            roles[role] = [as_spelled(name, role) for name in present]
    return replace(format, columns=roles, shapes=shapes, shaped_from=shaped_from)


def _listed(value: Shape | Sequence[Shape]) -> Sequence[Shape]:
    return [value] if isinstance(value, str | Mapping) else value


def _from_argument(roles: Mapping[str, object]) -> RowFormat:
    if "chosen" in roles:
        return RowFormat("columns", {}, preferences.convert_preference)
    if "images" in roles and not roles.keys() & {"prompt", "messages"}:
        return RowFormat("columns", {}, images.convert_caption)
    if "text" in roles:
        return RowFormat("columns", {}, builtin.convert_text, optional={})
    return RowFormat("columns", {}, builtin.convert_messages if "messages" in roles else builtin.convert_pair)


class UnknownColumnsError(BadRowError):
    """No format has these columns."""


def _detect(names: Sequence[str], first: Detectors, has_images: bool) -> RowFormat:
    """Its error suggests no columns, since their names and their order do not say which is the answer."""
    normalized = set(map(normalize_name, names))
    for detect in (*first, *FORMATS):
        if (format := detect(normalized)) and not (has_images and format.name in ("text", "tokens")):
            return format
    if has_images and (format := images.detect_caption(normalized)):
        return format
    problem = "can be paired in more than one way"
    if not builtin.possible_pairs(normalized):
        problem = "match no known format"
        if halves := [set(pair) - normalized for pair in builtin.NAMED_PAIRS if normalized & set(pair)]:
            problem += f', as "{halves[-1].pop()}" is missing'
    naming = columns_setting(prompt="COLUMN", response="COLUMN")
    if has_images:
        naming = f"{columns_setting(images='COLUMN', response='COLUMN')}, and a prompt if there is one"
    if any(map(_looks_like_a_cell, names)):
        raise UnknownColumnsError(
            f"the header, {quote_names(names)}, matches no known format. If that line is an "
            "example, add a header line above it, with names such as prompt and response",
            f"If it is the header, name its columns, as in {naming}",
        )
    raise UnknownColumnsError(f"the columns {quote_names(names)} {problem}", f"Say which to use, as in {naming}")


def _looks_like_a_cell(name: object) -> bool:
    text = str(name).strip()
    return text.endswith((".", "?", "!", "\u3002", "\uff1f")) or len(text.split()) > 3 or text.isdigit()
