"""A table of the kinds of one thing, such as objectives, by the names that settings and checkpoints use."""

from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

from lightning_lora.errors import check_choice

_Kind = TypeVar("_Kind")


class Table(Generic[_Kind]):
    def __init__(self, setting: str, kinds: Mapping[str, _Kind]) -> None:
        self._setting = setting
        self._kinds = dict(kinds)

    def __getitem__(self, name: str) -> _Kind:
        check_choice(self._setting, name, list(self._kinds))
        return self._kinds[name]

    def items(self) -> Iterator[tuple[str, _Kind]]:
        return iter(self._kinds.items())

    def add(self, name: str, kind: _Kind) -> None:
        if name in self._kinds:
            raise ValueError(f"The {self._setting} {name} exists already.")
        self._kinds[name] = kind

    def remove(self, name: str) -> None:
        del self._kinds[name]
