"""Run the CUDA tests, compare planned with measured memory, and time lightning-lora against the other installed tools.

It downloads nothing.
"""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu_check.check import Check, Options
from benchmarks.speed.process import ROOT
from benchmarks.speed.roster import CONTENDERS
from lightning_lora._system.files import check_writable
from lightning_lora.cli._failures import reporting_failures
from lightning_lora.errors import UserError, check_number

_MODELS = {"cuda": ["random-1b", "random-8b"], "cpu": ["random-tiny"]}


def parse(args: list[str] | None) -> Options:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, default=9, help="The deadline. Later runs are left out. Default: 9.")
    add("--device", choices=list(_MODELS), default="cuda", help="cpu is for a smoke test. Default: cuda.")
    add("--models", nargs="+", choices=_MODELS["cpu"] + _MODELS["cuda"], help="Default: 1b and 8b; on a CPU, tiny.")
    add("--contenders", nargs="+", default=list(CONTENDERS), choices=list(CONTENDERS), help="Default: all.")
    add("--steps", type=int, help="Steps per run. Default: 5 to 40, depending on model size and device speed.")
    add("--tests", type=Path, default=ROOT / "tests/test_cuda.py", help="Default: tests/test_cuda.py.")
    add("--out", type=Path, default=Path("runs/gpu_check"), help="The folder for the results. Default: runs/gpu_check.")
    given = parser.parse_args(args)
    given.models = given.models or _MODELS[given.device]

    check_number("--minutes", given.minutes, above=0)
    if given.steps is not None:
        check_number("--steps", given.steps, at_least=2)
    if not given.tests.exists():
        raise UserError(f"--tests names {given.tests}, which does not exist.")
    check_writable(given.out)
    if given.device == "cuda" and not torch.cuda.is_available():
        raise UserError(f"torch {torch.__version__} finds no GPU. To try this on a tiny model, pass --device cpu.")
    return Options(**vars(given))


def main(args: list[str] | None = None) -> None:
    with reporting_failures(), tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        options = parse(args)
        results = Check(options, Path(scratch)).run()
    print(f"{results.summary()}\nThe details are in {options.out}.")
    if results.failures():
        sys.exit(1)


if __name__ == "__main__":
    # Exiting by exception stops the child processes and deletes the models.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    main()
