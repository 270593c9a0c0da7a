"""The untimed setup process: it describes the machine and writes each model's rows, plans and weights."""

import io
import json
import shutil
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from benchmarks.gpu_check.agenda import Case
from benchmarks.gpu_check.prepared import Prepared
from benchmarks.gpu_check.results import Plan
from benchmarks.gpu_check.rows import make_rows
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
from lightning_lora._system.files import write_text

_ROWS, _VAL_ROWS = 400, 4
_FEWEST_STEPS, _MOST_STEPS = 5, 40
_TRAINING_SECONDS = 12
_STEP_TOKENS = 360 * ROWS_A_STEP  # about the mean
_SHARE_OF_PEAK = 0.3  # a conservative guess at the share of peak matmul throughput
_SPARE_DISK_BYTES = 10**9


def main(scratch: Path) -> None:
    request = json.loads((scratch / "request.json").read_text())
    device, litgpt_python = torch.device(request["device"]), Path(request["litgpt_python"])
    dtype = best_dtype(device)
    rate = product_rate(device, dtype)
    machine = describe_machine(device, dtype, litgpt_python) | {"product_flops_per_second": rate}
    write_text(scratch / "machine.json", json.dumps(machine))
    cases = [Case(**fields) for fields in request["cases"]]
    for model in dict.fromkeys(case.model for case in cases):
        folder = scratch / model
        launcher = Launcher(folder / "model", folder, device.type, dtype_name(dtype), litgpt_python)
        its_cases = [case for case in cases if case.model == model]
        _prepare(model, launcher, its_cases, request["steps"], rate).write(folder)


def _prepare(model: str, launcher: Launcher, cases: list[Case], steps: int | None, rate: float) -> Prepared:
    rows, folder = make_rows(_ROWS), launcher.model
    save_random_config(model, folder, rows)
    parameters = sum(shape.numel() for shape in weight_shapes(folder).values())
    steps = steps or steps_for(parameters, rate)
    workload = make_workload(
        "generated", rows, folder, launcher.scratch / "rows", steps=steps, val_rows=_VAL_ROWS, own_template=False
    )
    # Triton compilation and allocator growth last longer than one step.
    workload = replace(workload, untimed_steps=max(1, steps // 5))
    to_plan = {case.plan_name: case for case in cases}
    plans = {name: _plan(case, launcher, workload) for name, case in to_plan.items()}
    lacks_disk = None
    if any(plan["fits"] for plan in plans.values()):
        needed, free = 2 * parameters + _SPARE_DISK_BYTES, shutil.disk_usage(folder).free
        if needed <= free:
            save_random_weights(folder, torch.device(launcher.device))
        else:
            lacks_disk = f"it needs {needed / 1e9:.0f} GB of disk, and TMPDIR has {free / 1e9:.0f} GB free"
    flops = model_flops(folder, workload.timed)
    return Prepared(workload, launcher.dtype, flops, plans, _peer_token_bytes(folder), lacks_disk)


def steps_for(parameters: int, rate: float) -> int:
    """The number of steps that take about `_TRAINING_SECONDS`, given a peak matmul throughput of `rate` FLOP/s."""
    step_seconds = 4 * parameters * _STEP_TOKENS / (_SHARE_OF_PEAK * rate)
    return min(_MOST_STEPS, max(_FEWEST_STEPS, round(_TRAINING_SECONDS / step_seconds)))


def _plan(case: Case, launcher: Launcher, workload: Workload) -> Plan:
    """Run `plan` with the flags that `fit` will get. It runs in this process, to avoid importing torch again."""
    settings = CONTENDERS[case.contender].settings if case.is_ours else {}
    flags = ours.flags(launcher.job(workload, case.nf4, settings, launcher.scratch))
    with redirect_stdout(io.StringIO()) as printed:
        cli.main(["plan", *flags, "--json"])
    return json.loads(printed.getvalue())


def _peer_token_bytes(folder: Path) -> int:
    """Activation bytes per token for a 16-bit PEFT Llama, with full logits and each adapter's and norm's input."""
    config = transformers.AutoConfig.from_pretrained(folder)
    block = 2 * (18 * config.hidden_size + 4 * config.intermediate_size)
    return config.num_hidden_layers * block + 14 * config.vocab_size


if __name__ == "__main__":
    main(Path(sys.argv[1]))
