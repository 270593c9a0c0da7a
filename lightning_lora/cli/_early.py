"""Mistakes in a run's flags that are found before torch is imported. What is not surely wrong is left to the parser."""

import json
from importlib import metadata, resources
from typing import NamedTuple

from lightning_lora.cli._given import Given
from lightning_lora.cli._mistakes import first_unknown_flag, wrong_value
from lightning_lora.cli._parser import OWN_FLAGS
from lightning_lora.errors import UserError

FLAGS_FILE = "flags.json"  # `python -m tests.cli.test_early` writes it from the parser


class StoredFlags(NamedTuple):
    lightning: str  # the version whose Trainer they are from
    takes: dict[str, list[str]]  # for each flag, its simple types in words, or nothing if it has others


def stored_flags() -> StoredFlags:
    return StoredFlags(**json.loads(resources.files(__package__).joinpath(FLAGS_FILE).read_bytes()))


def check_flags(command: str, given: Given) -> None:
    if given.has_merges or any(key.endswith(("help", "help-all")) for key in given.values):
        return
    stored = stored_flags()
    unsure = set(given.class_paths)  # a subclass has its own arguments
    if "resume" in given.values:  # and so may the stored run's
        unsure |= {"model", "data"}
    if not metadata.version("lightning").startswith(f"{stored.lightning}."):
        unsure.add("trainer")
    values = {key: value for key, value in given.values.items() if key.partition(".")[0] not in unsure}
    known = {*stored.takes, *OWN_FLAGS[command]}
    if mistake := first_unknown_flag(values, known) or wrong_value(values, stored.takes):
        raise UserError(f"{mistake}\nSee `lightning-lora {command} --help`.")
    if not (given.values.keys() & {"print_config", "print_shtab"}):
        _check_needed(command, given, unsure)


def _check_needed(command: str, given: Given, unsure: set[str]) -> None:
    def lacks(section: str, *names: str) -> bool:
        starts = tuple(f"{section}.{name}" for name in names)
        return section not in unsure and not any(key.startswith(starts) for key in given.values)

    if command in ("fit", "sweep") and not given.values.get("out"):
        raise UserError(f"{command} needs --out, a folder for the adapter and the run's records.")
    if lacks("model", "base", "adapter"):
        raise UserError("Give a base model as --model.base. Only an adapter to start from names its own.")
    if command != "plan" and lacks("data", "train", "val", "test"):
        raise UserError("There is no data. Pass --data.train, or --data.val to validate, or --data.test to test.")
