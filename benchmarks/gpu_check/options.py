"""The check's flags."""

import argparse
import os
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from benchmarks.speed.process import ROOT
from benchmarks.speed.roster import CONTENDERS
from lightning_lora._system.files import check_writable
from lightning_lora.errors import UserError, check_number

_MODELS = {"cuda": ["random-1b", "random-8b"], "cpu": ["random-tiny"]}
_NEEDED_BY_FIT = ("torch", "lightning", "transformers", "accelerate", "jsonargparse")


@dataclass(frozen=True)
class Options:
    minutes: float
    device: str
    models: list[str]
    contenders: list[str]
    steps: int | None
    tests: Path
    litgpt_python: Path
    out: Path


def parse(args: list[str] | None) -> Options:
    given = _parser().parse_args(args)
    given.models = list(dict.fromkeys(given.models or _MODELS[given.device]))
    options = Options(**vars(given))
    check_number("--minutes", options.minutes, above=0)
    if options.steps is not None:
        check_number("--steps", options.steps, at_least=2)
    if not options.tests.exists():
        raise UserError(f"--tests names {options.tests}, which does not exist.")
    if options.out.is_dir():
        raise UserError(f"--out names a JSON file, and {options.out} is a folder.")
    check_writable(options.out.parent)
    if missing := [name for name in _NEEDED_BY_FIT if find_spec(name) is None]:
        raise UserError(f"This Python lacks {', '.join(missing)}, which `fit` needs. Run `pip install -e .` first.")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check",
        description="Run the CUDA tests, compare planned with measured memory, and time lightning-lora against "
        "the other installed tools. Downloads nothing.",
    )
    add = parser.add_argument
    add("--minutes", type=float, default=9, help="The deadline. Later runs are left out. Default: 9.")
    add("--device", choices=list(_MODELS), default="cuda", help="cpu is for a smoke test. Default: cuda.")
    add(
        "--models",
        nargs="+",
        choices=_MODELS["cpu"] + _MODELS["cuda"],
        help="Default: random-1b and random-8b; on a CPU, random-tiny.",
    )
    add("--contenders", nargs="+", default=list(CONTENDERS), choices=list(CONTENDERS), help="Default: all.")
    add("--steps", type=int, help="Steps per run. Default: 5 to 40, depending on model size and device speed.")
    add("--tests", type=_absolute, default=ROOT / "tests/test_cuda.py", help="Default: tests/test_cuda.py.")
    litgpt_python = Path(sys.prefix, "litgpt/bin/python")
    add("--litgpt-python", type=_absolute, default=litgpt_python, help="The Python that has LitGPT.")
    add("--out", type=Path, default=Path("runs/gpu_check.json"), help="Default: runs/gpu_check.json.")
    return parser


def _absolute(text: str) -> Path:
    return Path(os.path.abspath(text))  # resolving a link to Python would leave its venv
