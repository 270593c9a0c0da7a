"""The command line. It parses, prints and sets up its own process, and leaves the work to `commands`."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from lightning_lora._system.activity import IMPORTING, activity, showing_activities
from lightning_lora._system.spelling import spelled_as
from lightning_lora.cli._early import check_flags
from lightning_lora.cli._failures import fail, reporting_failures
from lightning_lora.cli._given import Given
from lightning_lora.cli._parser import COMMANDS, OWN_FLAGS, SHORT_HELP, short_help
from lightning_lora.cli._process import exiting_on_signals
from lightning_lora.cli._spelling import Flags

__all__ = ["main"]

# The commands with no module of their own name. A module is imported only when it is needed.
_MODULES = {"validate": "fit", "test": "fit", "plan": "preview"}
_MODULES |= dict.fromkeys(("export", "merge", "verify", "report"), "exports")
_ABOUT = "LoRA and QLoRA fine-tuning of Hugging Face models. Start with `lightning-lora fit --help`."


def main(args: Sequence[str] | None = None) -> None:
    command, *rest = list(sys.argv[1:] if args is None else args) or [""]
    listing = "\n".join(f"  {name:<10}{job}" for name, job in COMMANDS.items())
    if command in ("-h", "--help"):
        print(f"usage: lightning-lora COMMAND [--help] ... | --version\n\n{_ABOUT}\n\n{listing}")
    elif command == "--version":
        print(metadata.version("lightning-lora"))
    elif command not in COMMANDS:
        mistake = f"There is no command {command!r}. " if command else ""
        fail(f"{mistake}The commands are:\n{listing}", 2)
    elif command in SHORT_HELP and ("-h" in rest or "--help" in rest):
        print(short_help(command))
        sys.exit(0)
    else:
        is_first_rank = os.environ.get("LOCAL_RANK", "0") == "0"
        with (
            spelled_as(Flags(command)),
            reporting_failures(command),
            exiting_on_signals(),
            showing_activities(is_first_rank),
        ):
            _run(command, rest)


def _run(command: str, args: list[str]) -> None:
    given = None
    if command in OWN_FLAGS:
        given = Given.read(args, with_grid=command == "sweep")  # only once, as a config may be a pipe
        check_flags(command, given)
    with activity(IMPORTING):
        module = import_module(f"{__name__}._{_MODULES.get(command, command)}")
    getattr(module, f"run_{command}")(args if given is None else given)
