"""How a message names a setting or a command: as Python has it, or as the command line does while that is running."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import EllipsisType

Value = str | bool | float | Mapping[str, object] | Sequence[object] | None

_METHODS_OF_A_RUN = ("audit", "evaluate", "export", "generate", "merge", "report", "verify")


class Spelling:
    """Python's. A setting of a run has its section, as in `data.columns`, and an option of a command has none."""

    def setting(self, name: str, value: Value | EllipsisType) -> str:
        section, _, argument = name.rpartition(".")
        if section in ("", "model", "data"):
            return f"{argument}=" if value is ... else f"{argument}={_literal(value)}"
        if value is ...:
            return f'{section}["{argument}"]'
        return f'{section}={{"{argument}": {_literal(value)}}}'

    def command(self, name: str, words: Sequence[object], options: Mapping[str, Value]) -> str:
        arguments = [_literal(str(word)) for word in words]
        arguments += [self.setting(option, value) for option, value in options.items()]
        if name == "fit":
            return f"lightning_lora.fit({', '.join(arguments)})"
        if words and name in _METHODS_OF_A_RUN:
            return f"lightning_lora.load({arguments[0]}).{name}({', '.join(arguments[1:])})"
        return f"lightning_lora.commands.{name}({', '.join(arguments)})"


_in_use = [Spelling()]


def setting(name: str, value: Value | EllipsisType = ...) -> str:
    return _in_use[-1].setting(name, value)


def command(name: str, /, *words: object, **options: Value) -> str:
    """Ready to paste."""
    return _in_use[-1].command(name, words, options)


@contextmanager
def spelled_as(spelling: Spelling) -> Iterator[None]:
    _in_use.append(spelling)
    try:
        yield
    finally:
        _in_use.pop()


def _literal(value: Value) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
