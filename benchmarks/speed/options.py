"""The benchmark's flags."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks.speed.job import ROWS_A_STEP
from benchmarks.speed.roster import CONTENDERS
from benchmarks.speed.workloads import FILES, SUPERVISED
from lightning_lora.errors import UserError

_STEPS = 11


def parse(args: list[str] | None) -> argparse.Namespace:
    """In the result, `workloads`, `steps` and `set` are dicts by name, and `nf4` is a list of booleans."""
    options = _parser().parse_args(args)
    if options.show:
        return options
    options.workloads = dict(_workload(text, options.data) for text in options.workloads)
    options.steps = _steps(options.steps, list(options.workloads))
    options.set = _settings(options.set)
    options.nf4 = {"off": [False], "on": [True], "both": [False, True]}[options.nf4]
    options.litgpt_python = Path(os.path.abspath(options.litgpt_python))  # resolving the link would leave its venv
    if min(options.repeats, options.val_rows) < 1:
        raise UserError("--repeats and --val-rows must be at least 1.")
    if "litgpt" in (options.contenders or CONTENDERS) and not options.litgpt_python.exists():
        raise UserError(f"There is no {options.litgpt_python}. Use `make bench`, or pass --litgpt-python.")
    if options.out.is_dir():
        raise UserError(f"--out names a JSON file, and {options.out} is a folder.")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description="Compare training speed across tools.")
    add = parser.add_argument
    add("--data", type=Path, help=f"The folder that holds {', '.join(dict.fromkeys(FILES.values()))}.")
    add(
        "--workloads",
        nargs="+",
        default=SUPERVISED,
        metavar="NAME[=FILE]",
        help=f"Default: {' '.join(SUPERVISED)}. A name that begins with dpo, such as dpo-long, trains on pairs.",
    )
    add(
        "--contenders",
        nargs="+",
        choices=list(CONTENDERS),
        help="Default: all but ours-python, ours-dora, trl-lean and the compiled ones; trl-padded only on a GPU.",
    )
    add(
        "--models",
        nargs="+",
        help="Hub ids, folders, random-tiny, random-1b or random-8b. Default: SmolLM2-135M-Instruct; on a GPU, the "
        "last two.",
    )
    add("--nf4", choices=["off", "on", "both"], default="both", help="Default: both.")
    add("--steps", nargs="+", default=[], metavar="[WORKLOAD=]N", help=f"The first is not timed. Default: {_STEPS}.")
    add("--val-rows", type=int, default=50, help="Default: 50.")
    add("--repeats", type=int, default=3, help="Default: 3.")
    add("--set", nargs="+", default=[], metavar="CONTENDER.KEY=VALUE", help="For example, trl-best.torch_compile=true.")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto", help="Default: the fastest.")
    add("--litgpt-python", default=Path(sys.prefix, "litgpt/bin/python"), help="The Python that has LitGPT.")
    add("--out", type=Path, default=Path("runs/speed.json"), help="Written after each run. Default: runs/speed.json.")
    add("--show", type=Path, nargs="+", metavar="JSON", help="Print the results in earlier --out files, and exit.")
    return parser


def _workload(text: str, folder: Path | None) -> tuple[str, Path]:
    name, _, file = text.partition("=")
    if file:
        return name, Path(file)
    if name not in FILES:
        raise UserError(f"There is no workload {name!r}. Use {', '.join(FILES)}, or NAME=FILE.")
    if folder is None:
        raise UserError(f"Pass --data, a folder with {FILES[name]}, or --workloads {name}=FILE.")
    return name, folder / FILES[name]


def _steps(texts: list[str], workloads: list[str]) -> dict[str, int]:
    given = {}
    for text in texts:
        name, _, count = text.rpartition("=")
        if name not in ("", *workloads, *FILES) or not count.isdecimal() or int(count) < 2:
            raise UserError(f"--steps takes N or WORKLOAD=N, with N at least 2, not {text!r}.")
        given[name] = int(count)
    return {name: given.get(name, given.get("", _STEPS)) for name in workloads}


def _settings(texts: list[str]) -> dict[str, dict[str, Any]]:
    settings: dict[str, dict[str, Any]] = {name: {} for name in CONTENDERS}
    for text in texts:
        path, _, value = text.partition("=")
        name, _, key = path.partition(".")
        if name not in CONTENDERS or not key or not value:
            raise UserError(f"--set takes CONTENDER.KEY=VALUE, not {text!r}.")
        if key == "micro_batch" and not (value.isdecimal() and int(value) and ROWS_A_STEP % int(value) == 0):
            raise UserError(f"micro_batch must divide the {ROWS_A_STEP} rows of a step, and {value} does not.")
        try:
            settings[name][key] = json.loads(value)
        except ValueError:
            settings[name][key] = value
    return settings
