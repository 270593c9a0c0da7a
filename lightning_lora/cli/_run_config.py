"""A run's `config.yaml`: writing it, and reading it again under `--resume`."""

import argparse
import os
from pathlib import Path
from typing import Any

from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.files import exists
from lightning_lora.cli._lightning import Command
from lightning_lora.data._readers.sources import matching
from lightning_lora.errors import UserError

_OUTPUTS = ("out", "export.dirpath", "profile.dirpath", "trainer.default_root_dir")
_INPUTS: tuple[str, ...] = ("ckpt_path", "model.base", "model.adapter", "model.teacher", "model.tokenizer")
_INPUTS += ("data.train", "data.val", "data.tokenizer", "data.chat_template")
_RESUME = {"action": "store_true", "help": "Go on with the run in --out, or start it if there is none yet."}


def parse_fit(args: list[str]) -> Command:
    """On `--resume`, the run's own config comes first, and any other flags after it."""
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--out", nargs="?")
    early.add_argument("--resume", action="store_true")
    known, others = early.parse_known_args(args)
    out, resume, cli = known.out, known.resume, None
    if not (resume and out):
        cli = _parse(args)  # a config file may give them
        out, resume = cli.config.out, cli.config.resume
    if not out:
        raise UserError("fit needs --out, a folder for the adapter and the run's records.")
    if resume and exists(saved := RunFolder(out).config):
        cli = _parse(["--config", str(saved), *args])
        _append_once(cli, _parse(["--config", str(saved)]) if _appended(args) else cli, _appended(args))
        return cli
    if resume and not any(arg.startswith(("--model", "--config", "-c")) for arg in others):
        raise UserError(f"{out} holds no run to resume. Check --out, or give the run's flags too, to start it.")
    return cli or _parse(args)


def config_text(cli: Command) -> str:
    """With absolute paths, so that the run resumes from any working directory."""
    for key in ("trainer.callbacks", "trainer.logger"):  # `+=` on a resume adds what the saved config has already
        if isinstance(items := cli.config[key], list):
            cli.config[key] = [item for index, item in enumerate(items) if item not in items[:index]]
    config = cli.config.clone()
    for key in _OUTPUTS:
        config[key] = config[key] and str(RunFolder(config[key]).path)
    for key in _INPUTS:
        config[key] = _absolute(config[key])
    del config["resume"]
    return cli.dump(config)


def _parse(args: list[str]) -> Command:
    return Command("fit", args, "Train an adapter.", resume=_RESUME)


def _appended(args: list[str]) -> list[str]:
    flags = (arg.partition("=")[0] for arg in args if arg.startswith("--"))
    return [flag[2:-1] for flag in flags if flag.endswith("+")]


def _append_once(cli: Command, saved: Command, keys: list[str]) -> None:
    """The command line that began the run appends its items to a list that holds them already."""
    for key in keys:
        before, now = saved.config[key], _absolute(cli.config[key])
        if isinstance(before, list) and (added := now[len(before) :]) and before[-len(added) :] == added:
            cli.config[key] = now[: len(before)]


def _absolute(value: Any) -> Any:
    """A name that matches nothing on this disk may be a hub id."""
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    if not isinstance(value, str | Path) or not str(value):
        return value
    return os.path.abspath(value) if os.path.exists(value) or matching(str(value)) else value
