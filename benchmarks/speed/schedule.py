"""Run the benchmark. Contenders are interleaved, so that a slow period on the machine affects them equally."""

import json
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.speed.flops import model_flops, product_rate
from benchmarks.speed.launch import Launcher, NoResult, Unsupported
from benchmarks.speed.machine import describe_machine
from benchmarks.speed.models import SHAPES, default_models, model_folder
from benchmarks.speed.roster import CONTENDERS, default_contenders
from benchmarks.speed.workloads import make_workload, read_rows
from lightning_lora._system.devices import best_dtype, dtype_name, parse_dtype
from lightning_lora._system.files import check_writable, write_text
from lightning_lora.errors import UserError


def run_all(options: Namespace) -> dict[str, Any]:
    transformers.logging.disable_progress_bar()
    rows = {name: read_rows(path) for name, path in options.workloads.items()}
    check_writable(options.out.parent)
    if options.device == "cuda" and not torch.cuda.is_available():
        raise UserError("--device is cuda, but torch finds no GPU.")
    device = torch.device("cuda" if options.device != "cpu" and torch.cuda.is_available() else "cpu")
    dtype = parse_dtype(options.dtype) or best_dtype(device)
    machine = describe_machine(device, dtype, options.litgpt_python)
    results: dict[str, Any] = {"arguments": sys.argv[1:], "machine": machine, "runs": []}
    for model in options.models or default_models(device):
        with tempfile.TemporaryDirectory() as scratch:
            folder = model_folder(model, Path(scratch), [row for some in rows.values() for row in some], device)
            launcher = Launcher(folder, Path(scratch), device.type, dtype_name(dtype), options.litgpt_python)
            for run in _runs(model, launcher, rows, options):
                rate = product_rate(device, dtype)  # measured with every run; the table uses the maximum
                results["runs"].append(run | {"product_flops_per_second": rate})
                write_text(options.out, json.dumps(results, indent=1))
    return results


def _runs(model: str, launcher: Launcher, rows: dict[str, Any], options: Namespace) -> Iterator[dict[str, Any]]:
    workloads = [
        make_workload(
            name,
            rows[name],
            launcher.model,
            launcher.scratch / f"workload-{index}",
            steps=options.steps[name],
            val_rows=options.val_rows,
            own_template=model not in SHAPES,
        )
        for index, name in enumerate(rows)
    ]
    if launcher.device == "cuda":
        workloads = [workload.with_warm_up() for workload in workloads]
    flops = {workload.name: model_flops(launcher.model, workload.timed) for workload in workloads}
    contenders = options.contenders or default_contenders(launcher.device)
    for repeat, workload, nf4 in product(range(options.repeats), workloads, options.nf4):
        tokens = workload.timed_tokens
        for name in contenders[:: -1 if repeat % 2 else 1]:
            settings = CONTENDERS[name].settings_for(launcher.device, workload.mean_length)
            settings |= options.set[name]
            run = {"model": model, "workload": workload.name, "steps": workload.steps, "nf4": nf4, "contender": name}
            run |= {"repeat": repeat, "settings": settings, "tokens": tokens, "val_rows": options.val_rows}
            began = time.perf_counter()
            try:
                run |= (found := launcher.run(name, workload, nf4, settings, validates=not repeat))
                run["tokens_per_second"] = tokens / found["seconds"]
                run["flops_per_second"] = flops[workload.name] / found["seconds"]
            except NoResult as reason:
                sys.stderr.writelines(f"{line}\n" for line in reason.output)
                run |= {"error": str(reason), "failed": not isinstance(reason, Unsupported)}
            outcome = run.get("error") or f"{run['tokens_per_second']:,.0f} tokens/s"
            label = f"{repeat + 1}/{options.repeats} {workload.name}{' NF4' * nf4} {name}"
            print(f"{label}: {outcome} ({time.perf_counter() - began:.0f} s)", file=sys.stderr)
            yield run
