"""Results as Markdown: for each model and workload, one row per contender and then the ratios."""

import math
from collections import defaultdict
from statistics import median
from typing import Any

from benchmarks.speed.roster import CONTENDERS

Runs = list[dict[str, Any]]

_HEADER = (
    "| Contender | Runs | Tokens/s (range) | Share of peak matmul throughput | Peak GB "
    "| Seconds to first step | Validation loss |\n"
    "|---|---|---|---|---|---|---|"
)
_NOTES = """\
Figures are medians. Throughput leaves out padding tokens and the first step, or on a GPU the first fifth of the steps.
The time to the first step runs from the start of the process to the end of that step. Peak memory is the process's
resident set on a CPU, and the allocator's peak on a GPU. Every contender is credited with the FLOPs of computing each
row separately, so sharing a prefix can exceed 100% of peak matmul throughput. LitGPT does not clip gradients, and its
loss is the mean of its micro-batch means."""


def render(results: dict[str, Any]) -> str:
    machine, rate = results["machine"], max(run["product_flops_per_second"] for run in results["runs"])
    groups: dict[tuple[str, bool], dict[str, Runs]] = defaultdict(lambda: defaultdict(list))
    for run in results["runs"]:
        title = f"{run['model']}, {run['workload']}, {run['steps']} steps, {run['val_rows']} validation rows"
        groups[title, run["nf4"]][run["contender"]].append(run)
    parts = [f"{machine['device']}, {machine['threads']} threads, {machine['dtype']}: {rate / 1e9:,.0f} GFLOP/s"]
    for (title, nf4), entries in groups.items():
        rows = [_row(name, entries[name], rate) for name in CONTENDERS if name in entries]
        parts += [f"### {title}{', NF4' * nf4}", "\n".join([_HEADER, *rows])]
        unquantized = groups.get((title, False), {}) if nf4 else {}
        parts.append("\n".join(_ratios(_finished(entries), _finished(unquantized))))
    return "\n\n".join(filter(None, [*parts, _NOTES]))


def _finished(entries: dict[str, Runs]) -> dict[str, Runs]:
    return {name: good for name, runs in entries.items() if (good := [run for run in runs if "error" not in run])}


def _middle(runs: Runs, key: str) -> float:
    return median([run[key] for run in runs if run.get(key) is not None] or [math.nan])


def _row(name: str, attempts: Runs, rate: float) -> str:
    runs = [run for run in attempts if "error" not in run]
    if not runs:
        return f"| {name} | 0 | {attempts[-1]['error'].replace('|', '/')} | | | | |"
    speeds = [run["tokens_per_second"] for run in runs]
    peak = _middle(runs, "peak_memory_bytes") / 1e9
    reserved = _middle(runs, "peak_reserved_bytes") / 1e9
    cells = [
        name,
        str(len(runs)) + f" of {len(attempts)}" * (len(runs) < len(attempts)),
        f"{median(speeds):,.0f}" + f" ({min(speeds):,.0f} to {max(speeds):,.0f})" * (len(runs) > 1),
        f"{_middle(runs, 'flops_per_second') / rate:.0%}",
        f"{peak:.2f}" + f" ({reserved:.2f} reserved)" * (reserved > peak),
        f"{_middle(runs, 'first_step_seconds'):.1f}",
        f"{_middle(runs, 'val_loss'):.4f}",
    ]
    return f"| {' | '.join(cells)} |"


def _ratios(entries: dict[str, Runs], unquantized: dict[str, Runs]) -> list[str]:
    peers = [name for name in entries if not CONTENDERS[name].is_ours]
    rivals = {}
    if peers:
        fastest = max(peers, key=lambda name: _middle(entries[name], "tokens_per_second"))
        leanest = min(peers, key=lambda name: _middle(entries[name], "peak_memory_bytes"))
        rivals = {
            f"the fastest peer ({fastest})": entries[fastest],
            f"the lowest-memory peer ({leanest})": entries[leanest],
        }
    if "trl-defaults" in entries:
        rivals["TRL's defaults"] = entries["trl-defaults"]
    lines = []
    for name in (name for name in CONTENDERS if name in entries and name not in peers):
        itself = {"itself without NF4": unquantized[name]} if name in unquantized else {}
        for label, runs in (rivals | itself).items():
            speed, memory, loss = (
                _middle(entries[name], key) / _middle(runs, key)
                for key in ("tokens_per_second", "peak_memory_bytes", "val_loss")
            )
            lines.append(f"- {name} vs {label}: speed {speed:.2f}x, memory {memory:.2f}x, loss {loss - 1:+.2%}")
    return lines
