"""Settings as flags, for every message of a command that was started from a shell."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType

from lightning_lora._system import shell
from lightning_lora._system.spelling import Spelling, Value

# Where a command's own flag does the job of a data module's argument under another name.
_RENAMED = {("generate", "data.columns"): "column", ("evaluate", "data.test"): "data"}
_WITH_OWN_DATA_FLAGS = ("generate", "evaluate")
_OWN_DATA_FLAGS = ("data.columns", "data.system", "data.encoding", "data.on_bad_row", "data.max_rows")


@dataclass(frozen=True)
class Flags(Spelling):
    running: str  # the command

    def setting(self, name: str, value: Value | EllipsisType) -> str:
        if (self.running, name) in _RENAMED:
            return f"--{_RENAMED[self.running, name]}"
        if self.running in _WITH_OWN_DATA_FLAGS and name in _OWN_DATA_FLAGS:
            name = name.removeprefix("data.")
        return shell.command(*_words(name, value))

    def command(self, name: str, words: Sequence[object], options: Mapping[str, Value]) -> str:
        flags = [word for option, value in options.items() for word in _words(option, value)]
        return shell.command("lightning-lora", name, *words, *flags)


def _words(name: str, value: Value | EllipsisType) -> list[str]:
    is_switch = value is True and "." not in name
    if value is ... or is_switch:
        return [f"--{name}"]
    return [f"--{name}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]
