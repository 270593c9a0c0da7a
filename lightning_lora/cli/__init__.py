"""The command line: parsing and printing only."""

import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from lightning_lora.cli._failures import fail, reporting_failures
from lightning_lora.cli._stopping import exiting_on_signals

__all__ = ["main"]

# Each has a module of its name here, with a `run(args)`. None is imported until it is asked for.
_COMMANDS = {
    "fit": "Train an adapter.",
    "validate": "Measure the loss of a model or an adapter on some data.",
    "preview": "Show which tokens a model would learn from some data.",
    "plan": "Predict a run's memory, and the settings that make it fit.",
    "inspect": "Describe a model or an adapter from its safetensors headers.",
    "generate": "Try an adapter or a model.",
    "merge": "Fold an adapter into its base.",
    "verify": "Check an export with stock transformers and PEFT.",
    "report": "Draw the report of one run, or of several together.",
}


def main(args: Sequence[str] | None = None) -> None:
    command, *rest = list(sys.argv[1:] if args is None else args) or [""]
    listing = "\n".join(f"  {name:<10}{job}" for name, job in _COMMANDS.items())
    if command in ("-h", "--help"):
        print(f"usage: lightning-lora COMMAND [--help] ...\n\n{listing}")
    elif command == "--version":
        print(metadata.version("lightning-lora"))
    elif command not in _COMMANDS:
        fail(f"{f'There is no command {command!r}. ' if command else ''}The commands are:\n{listing}", 2)
    else:
        with reporting_failures(), exiting_on_signals():
            import_module(f"{__name__}._{'preview_command' if command == 'preview' else command}").run(rest)
