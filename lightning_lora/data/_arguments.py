"""The types of the data module's arguments. Where they say text, the command line keeps `1e3` or `{a}` as text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypedDict, runtime_checkable

_Text: TypeAlias = str | None
_Field: TypeAlias = _Text | list[str] | dict[str, _Text | list[str] | dict[str, Any]] | list[Any]
ColumnsArgument: TypeAlias = dict[str, _Text | list[str | dict[str, _Field]] | dict[str, _Field]]


class EntryArgument(TypedDict, total=False):
    path: str
    name: str | None
    columns: ColumnsArgument | None
    weight: int | float | None
    system: str | None
    max_rows: int | None
    streaming: bool | None


@runtime_checkable
class InMemory(Protocol):
    """A DataFrame, a Dataset, a generator, or an entry that holds one."""

    def __iter__(self) -> Any: ...


# jsonargparse writes a value as the first of these types that takes it, and Path takes any value as its text.
Data: TypeAlias = str | list[str | EntryArgument] | EntryArgument | list[Mapping[str, Any]] | Path | InMemory | None
