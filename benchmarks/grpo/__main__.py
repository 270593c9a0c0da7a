"""Time a step of GRPO against TRL's GRPOTrainer: sampling, rewards, the gradient and the update.

Each run is a process of its own, and the tools take turns. Both have LoRA at rank 16 on all linear layers, the same
prompts, and eight samples for each. By default the prompts are short and no group is skipped, which favours TRL.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from benchmarks.grpo.contender import UNTIMED_STEPS, Job, Measurement
from benchmarks.speed.machine import describe_machine
from benchmarks.speed.process import Child

_OURS = "lightning-lora"
_SECONDS_FOR_A_RUN = 1800
_USUAL: dict[str, Any] = {"micro_batch": 2}
_SMALL_CACHE = {"max_memory_percent": 0.1}  # by default, continuous batching takes half of the free memory
# TRL's own defaults also checkpoint activations and pad, which only costs time here.
_TO_SEARCH: list[dict[str, Any]] = [
    *({"micro_batch": size} for size in (1, 2, 4, 8)),
    _USUAL | {"cache_implementation": "static"},
    _USUAL | {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": _SMALL_CACHE},
]


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.grpo", description=__doc__)
    parser.add_argument("data", type=Path, help='A JSONL file whose rows have a "question", such as GSM8K')
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--prompts", type=int, default=4, help="In a step")
    parser.add_argument("--equal-groups", type=int, default=0, help="Of those, how many get one reward for all answers")
    parser.add_argument("--shots", type=int, default=0, help='Solved rows, with their "answer", before each question')
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--steps", type=int, default=1, help="Timed in each run, after one that is not")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--trl", type=json.loads, nargs="+", default=[_USUAL], help="TRL's settings to try, as JSON")
    parser.add_argument("--search", action="store_true", help=f"Try {len(_TO_SEARCH)} settings of TRL")
    return parser.parse_args(arguments)


def measure(job: Job, folder: Path) -> Measurement | str:
    """Or why the run failed."""
    job_file, result_file = folder / "job.json", Path(job.result_file)
    job_file.write_text(json.dumps(asdict(job)))
    result_file.unlink(missing_ok=True)
    with Child([sys.executable, "-m", "benchmarks.grpo.contender", str(job_file)], {}, _SECONDS_FOR_A_RUN) as child:
        child.wait()
        return Measurement(**json.loads(result_file.read_bytes())) if child.status == 0 else child.failure()


def table(runs: dict[str, list[Measurement]]) -> str:
    lines = [
        "| Tool | Seconds a step (range) | CPU seconds | Answer tokens a step | Peak GB |",
        "|---|---|---|---|---|",
    ]
    seconds, peaks = {}, {}
    for name, own in runs.items():
        means = [fmean(run.step_seconds) for run in own]
        seconds[name] = median(means)
        peaks[name] = max(run.peak_memory_bytes for run in own) / 1e9
        lines.append(
            f"| {name} | {seconds[name]:.2f} ({min(means):.2f} to {max(means):.2f}) "
            f"| {median(run.cpu_seconds for run in own):.2f} | {fmean(run.answer_tokens for run in own):,.0f} "
            f"| {peaks[name]:.2f} |"
        )
    peers = [name for name in runs if name != _OURS]
    if peers and _OURS in runs:
        best = min(peers, key=seconds.__getitem__)
        speed, memory = seconds[best] / seconds[_OURS], peaks[_OURS] / peaks[best]
        lines.append(f"\nAgainst {best}: {speed:.2f} times the speed, with {memory:.2f} times the memory.")
    return "\n".join(lines)


def main(arguments: list[str] | None = None) -> None:
    options = parse_arguments(arguments)
    wanted = options.shots + options.prompts * (UNTIMED_STEPS + options.steps)
    lines = options.data.read_text(encoding="utf-8").splitlines()[:wanted]
    if len(lines) < wanted:
        sys.exit(f"{options.data} has {len(lines)} rows, and these steps need {wanted}.")
    rows = list(map(json.loads, lines))
    asked = len(rows) - options.shots
    shots = "".join(f"{row['question']}\n{row['answer']}\n\n" for row in rows[asked:])
    questions = [shots + row["question"] for row in rows[:asked]]
    tools: dict[str, dict[str, Any] | None] = {_OURS: None}
    tools |= {f"TRL {json.dumps(one)}": _USUAL | one for one in (_TO_SEARCH if options.search else options.trl)}
    print(
        json.dumps(describe_machine(torch.device(options.device), getattr(torch, options.dtype), Path(sys.executable)))
    )

    runs: dict[str, list[Measurement]] = {}
    with tempfile.TemporaryDirectory() as folder:
        work = options.model, questions, options.prompts, options.equal_groups, options.new_tokens
        job = Job(*work, options.device, options.dtype, trl=None, result_file=f"{folder}/result.json")
        for number in range(options.rounds):
            for name in list(tools)[:: -1 if number % 2 else 1]:  # so that a drift of the machine favours none
                found = measure(replace(job, trl=tools[name]), Path(folder))
                print(f"{name}: {found}", file=sys.stderr, flush=True)
                if isinstance(found, Measurement):
                    runs.setdefault(name, []).append(found)
    print(table(runs))
    if _OURS not in runs or len(runs) < 2:
        sys.exit("A tool has failed in every run, so there is nothing to compare.")


if __name__ == "__main__":
    main()
