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


def run_sweep(given: Given) -> None:
    grid = {name: values for word in _grid_words(given) for name, values in _read(word).items()}
    with ignoring_closed_output(), quiet_libraries():
        out = given.values.get("out")
        if out and "--resume" in given.args and (stored := stored_sweep(RunFolder(out))):
            given = Given.read(["--config", json.dumps(stored["config"])]) + given
            grid = grid or stored["grid"]
        cli = RunCLI("sweep", given)
        if not cli.config.out:
            raise UserError("sweep needs --out, a folder for its trials and for the best of them.")
        Sweep(cli.settings(), RunFolder(cli.config.out), grid).run([TuneAllocator()])


def _grid_words(given: Given) -> list[str]:
    if given.grid == []:
        raise UserError(f"--grid needs settings and their values, as in {_EXAMPLE}.")
    return given.grid or []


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
