"""A tool's parameters as the JSON Schema that templates read."""

import re
from collections.abc import Mapping

from lightning_lora._chat.values import parsed
from lightning_lora._system.types import Json

_OTHER_NAMES = ("input_schema", "inputSchema", "parameter_definitions")
_JSON_TYPES = {
    **dict.fromkeys(("str", "string"), "string"),
    **dict.fromkeys(("int", "integer"), "integer"),
    **dict.fromkeys(("float", "number"), "number"),
    **dict.fromkeys(("bool", "boolean"), "boolean"),
    **dict.fromkeys(("list", "tuple", "set", "array"), "array"),
    **dict.fromkeys(("dict", "object"), "object"),
}


def with_schema(function: Json, where: str) -> Json:
    """Its parameters may have another key, be JSON text, or be listed with no schema around them, as in xLAM."""
    key = next((key for key in ("parameters", *_OTHER_NAMES) if function.get(key) is not None), None)
    if key is None:
        return function
    schema = _schema(parsed(function[key], f"the parameters of {where}"))
    return {
        ("parameters" if name == key else name): schema if name == key else value for name, value in function.items()
    }


def _schema(given: object) -> object:
    if isinstance(given, list) and given and all(isinstance(item, Mapping) and "name" in item for item in given):
        given = {str(item["name"]): {key: value for key, value in item.items() if key != "name"} for item in given}
    is_listing = isinstance(given, Mapping) and all(isinstance(value, Mapping) for value in given.values())
    if not (isinstance(given, Mapping) and given and is_listing) or given.keys() <= {"properties", "$defs"}:
        return given
    properties = {name: _property(one) for name, one in given.items()}
    return {
        "type": "object",
        "properties": properties,
        "required": [name for name in given if _is_required(given[name])],
    }


def _property(parameter: Mapping[str, object]) -> Json:
    """Its type may be Python's, as in "List[int], optional"."""
    fields = {key: value for key, value in parameter.items() if not (key == "required" and isinstance(value, bool))}
    words = re.findall("[a-z]+", str(parameter.get("type")).lower())
    if not (types := [_JSON_TYPES[word] for word in words if word in _JSON_TYPES]):
        return fields
    items = {"items": {"type": types[1]}} if types[0] == "array" and types[1:] and "items" not in fields else {}
    return fields | {"type": types[0]} | items


def _is_required(parameter: Mapping[str, object]) -> bool:
    is_optional = "optional" in str(parameter.get("type")).lower() or parameter.get("default") not in (None, "")
    return bool(parameter.get("required", not is_optional))
