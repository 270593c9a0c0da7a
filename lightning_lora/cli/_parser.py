"""The argument parser that every command builds on."""

import argparse
import difflib
import re
from typing import NoReturn

from lightning_lora._system.types import Json
from lightning_lora.cli._help import COMMANDS
from lightning_lora.cli._process import quiet_libraries
from lightning_lora.errors import UserError

_UNKNOWN_FLAG = re.compile(r"[Uu]nrecognized arguments: (--[\w.-]+)|(?:[Kk]ey|[Oo]ption) '([\w.]+)' is not")


class Parser(argparse.ArgumentParser):
    """Reports a mistake with the closest flag, and without the usage text."""

    def parse_options(self, args: list[str]) -> tuple[Json, bool]:
        """The command's arguments, and whether to print JSON."""
        options = vars(self.parse_args(args))
        quiet_libraries()
        return options, options.pop("json")

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        lines = [message.strip()]
        unknown = _UNKNOWN_FLAG.search(message)
        if unknown and (similar := self._similar_flags(unknown[1] or f"--{unknown[2]}")):
            lines.append(f"Did you mean {' or '.join(similar)}?")
        raise UserError("\n".join([*lines, f"See `{self.prog} --help`."]))

    def _similar_flags(self, typed: str) -> list[str]:
        flags = sorted(set(re.findall(r"--[\w.]+", self.format_usage())))
        name = typed.removeprefix("--").rpartition(".")[2].replace("-", "_")
        in_another_section = [flag for flag in flags if flag.endswith(f".{name}")]
        return in_another_section or difflib.get_close_matches(typed, flags, n=1)


def command_parser(command: str, *, allow_abbrev: bool = False) -> Parser:
    return Parser(f"lightning-lora {command}", description=COMMANDS[command], allow_abbrev=allow_abbrev)


def export_parser(command: str, name: str, metavar: str) -> Parser:
    """With the flags that `generate`, `merge` and `verify` share."""
    parser = command_parser(command)
    add = parser.add_argument
    add(name, metavar=metavar, help="A folder, the --out of a fit, or a hub id.")
    add("--base", help="The base model's folder or hub id, if not the one that the adapter names.")
    add("--revision", help=f"The branch, tag or commit of {metavar} on the hub.")
    add("--trust_remote_code", action="store_true", help="Let the model run its own Python code.")
    add("--json", action="store_true", help="Print JSON, and nothing else.")
    if command != "merge":
        add("--allow_pickle", action="store_true", help="Load a base that has only pytorch_model.bin.")
    return parser
