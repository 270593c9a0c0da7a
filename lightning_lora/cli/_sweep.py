"""`lightning-lora sweep`"""

import json

import yaml
from jsonargparse import get_loader

from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.quiet import quiet_libraries
from lightning_lora._system.types import Json
from lightning_lora.cli._config import RunCLI
from lightning_lora.cli._fit import TuneAllocator
from lightning_lora.cli._given import Given
from lightning_lora.cli._process import ignoring_closed_output
from lightning_lora.commands._sweep.search import Sweep, stored_sweep
from lightning_lora.errors import UserError

_EXAMPLE = "--grid model.lr=5e-4,1e-3 model.rank=8,16"


def run_sweep(args: list[str]) -> None:
    words, others = _grid_words(args)
    grid = {name: values for word in words for name, values in _read(word).items()}
    with ignoring_closed_output(), quiet_libraries():
        given = Given.read(others)
        out = given.values.get("out")
        if out and "--resume" in others and (stored := stored_sweep(RunFolder(out))):
            given = Given.read(["--config", json.dumps(stored["config"])]) + given
            grid = grid or stored["grid"]
        cli = RunCLI("sweep", given, "resume", "grid")
        if not cli.config.out:
            raise UserError("sweep needs --out, a folder for its trials and for the best of them.")
        Sweep(cli.settings(), RunFolder(cli.config.out), grid).run([TuneAllocator()])


def _grid_words(args: list[str]) -> tuple[list[str], list[str]]:
    """Those after each --grid, and all the others."""
    words, others, is_grid = [], [], False
    for arg in args:
        flag, _, value = arg.partition("=")
        if arg.startswith("--"):
            is_grid = flag == "--grid"
        if not is_grid:
            others.append(arg)
        elif word := value if flag == "--grid" else arg:
            words.append(word)
    if "--grid" in args and not words:
        raise UserError(f"--grid needs settings and their values, as in {_EXAMPLE}.")
    return words, others


def _read(word: str) -> Json:
    """NAME=A,B or a YAML mapping. jsonargparse's loader knows that 1e-3 is a number."""
    name, equals, values = word.partition("=")
    is_mapping = word.lstrip().startswith("{")
    try:
        if is_mapping or equals:
            load = get_loader("yaml")
            return dict(load(word)) if is_mapping else {name.strip(): load(f"[{values}]")}
    except (yaml.YAMLError, TypeError, ValueError):
        pass
    raise UserError(f"--grid takes settings and their values, as in {_EXAMPLE}, not {word!r}.")
