"""The untimed setup: each model's rows, plans and weights. Its own process runs it, so that the GPU is free after."""

import io
import json
import math
import pickle
import random
import shutil
import string
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.gpu_check.results import Run
from benchmarks.speed.contenders import ours
from benchmarks.speed.flops import model_flops, product_rate
from benchmarks.speed.job import ROWS_A_STEP
from benchmarks.speed.launch import Launcher
from benchmarks.speed.machine import describe_machine
from benchmarks.speed.models import save_random_config, save_random_weights, weight_shapes
from benchmarks.speed.roster import CONTENDERS
from benchmarks.speed.workloads import Workload, make_workload
from lightning_lora import cli
from lightning_lora._system.devices import best_dtype, dtype_name
from lightning_lora._system.files import atomic_file
from lightning_lora._system.types import Json

LITGPT_PYTHON = Path(sys.prefix, "litgpt/bin/python")  # where `make bench` installs it
_TRAINING_SECONDS = 12
_STEP_TOKENS = 360 * ROWS_A_STEP  # about the mean
_SHARE_OF_PEAK = 0.3  # a conservative guess at the share of peak matmul throughput
_SPARE_DISK_BYTES = 10**9


@dataclass(frozen=True)
class Prepared:
    launcher: Launcher
    workload: Workload
    flops: int  # of the timed steps
    plans: dict[str, Json]  # by the run's name
    has_weights: bool
    machine: Json


def command(scratch: Path, runs: list[Run], device: str, steps: int | None) -> list[str]:
    """The command line that prepares these runs."""
    (scratch / "request.pickle").write_bytes(pickle.dumps((runs, device, steps)))
    return [sys.executable, "-c", f"import sys, {__name__} as prepare; prepare.main(sys.argv[1])", str(scratch)]


def read(scratch: Path, model: str) -> Prepared | None:
    """None if the process did not get to the end of this model."""
    file = scratch / f"{model}.pickle"
    return pickle.loads(file.read_bytes()) if file.exists() else None


def main(scratch: str) -> None:
    runs, device_type, steps = pickle.loads(Path(scratch, "request.pickle").read_bytes())
    device = torch.device(device_type)
    dtype = best_dtype(device)
    rate = product_rate(device, dtype)
    machine = describe_machine(device, dtype, LITGPT_PYTHON) | {"product_flops_per_second": rate}
    rows = _make_rows(400)
    for model in dict.fromkeys(run.model for run in runs):
        folder = Path(scratch, model, "model")
        launcher = Launcher(folder, folder.parent, device_type, dtype_name(dtype), LITGPT_PYTHON)
        save_random_config(model, folder, rows)
        parameters = sum(shape.numel() for shape in weight_shapes(folder).values())
        workload = _workload(rows, folder, steps or _steps_for(parameters, rate))
        plans = {run.name: _plan(run, launcher, workload) for run in runs if run.model == model and run.is_ours}
        has_weights = 2 * parameters + _SPARE_DISK_BYTES <= shutil.disk_usage(folder).free
        if has_weights:
            save_random_weights(folder, device)
        prepared = Prepared(launcher, workload, model_flops(folder, workload.timed), plans, has_weights, machine)
        with atomic_file(Path(scratch, f"{model}.pickle")) as file:
            file.write_bytes(pickle.dumps(prepared))


def _make_rows(count: int) -> list[dict[str, str]]:
    """Log-normal lengths, like those of instructions. No common system prompt gives our shared prefixes an edge."""
    generator = random.Random(0)
    # Few enough that the random models' tokenizer gives each word one token.
    words = ["".join(generator.choices(string.ascii_lowercase, k=generator.randint(2, 6))) for _ in range(400)]

    def text(median: int, most: int) -> str:
        length = min(most, math.ceil(generator.lognormvariate(math.log(median), 0.7)))
        return " ".join(generator.choices(words, k=length))

    return [{"prompt": text(80, 300), "completion": text(200, 700)} for _ in range(count)]


def _steps_for(parameters: int, peak_flops_per_second: float) -> int:
    step_seconds = 4 * parameters * _STEP_TOKENS / (_SHARE_OF_PEAK * peak_flops_per_second)
    return min(40, max(5, round(_TRAINING_SECONDS / step_seconds)))


def _workload(rows: list[dict[str, str]], model: Path, steps: int) -> Workload:
    folder = model.with_name("rows")
    workload = make_workload("generated", rows, model, folder, steps=steps, val_rows=4, own_template=False)
    return workload.with_warm_up()


def _plan(run: Run, launcher: Launcher, workload: Workload) -> Json:
    """With the flags that `fit` will get."""
    job = launcher.job(workload, run.nf4, CONTENDERS[run.contender].settings, launcher.scratch)
    with redirect_stdout(io.StringIO()) as printed:
        cli.main(["plan", *ours.flags(job), "--json"])
    return json.loads(printed.getvalue())
