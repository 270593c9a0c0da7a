"""From stored JSON to a record's dataclass."""

from collections.abc import Hashable
from functools import cache
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from lightning_lora.errors import UserError

_Record = TypeVar("_Record")


def parse(kind: type[_Record], content: object, place: object) -> _Record:
    """`place` is the file that the error names. Unknown keys are ignored."""
    try:
        return _adapter(cast(Hashable, kind)).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise UserError(f"{place} is not as lightning-lora wrote it ({key}: {first['msg']}).") from error


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
