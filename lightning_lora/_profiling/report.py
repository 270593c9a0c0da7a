"""A timeline as JSON, as a table and as a trace."""

import numpy as np

from lightning_lora._profiling.timeline import OTHER, Durations, Timeline
from lightning_lora._system.types import Json

_PHASES = ("data_wait", "transfer", "forward", "loss", "backward", "unscale_clip", "optimizer")
_PAUSES = ("validation", "checkpoint")
_DIRECTIONS = ("forward", "backward")
_SLOW_ABOVE = 1.5  # times the mean layer


def summarize(timeline: Timeline, layer_names: list[str], tokens: int, peak_memory: int) -> Json:
    wall = timeline.steps.total
    measured = {key: _statistics(durations, wall) for key, durations in timeline.durations.items()}
    unseen = _statistics(Durations(), wall)
    own_phases = [key for key in measured if isinstance(key, str) and key != OTHER]
    phases = {name: measured.get(name, unseen.copy()) for name in (*_PHASES, *_PAUSES, *own_phases, OTHER)}
    layers: Json = {name: {d: measured.get((name, d), unseen.copy()) for d in _DIRECTIONS} for name in layer_names}
    totals = [sum(layer[d]["total_seconds"] for d in _DIRECTIONS) for layer in layers.values()]
    for layer, total in zip(layers.values(), totals, strict=True):
        layer["times_mean"] = total * len(totals) / (sum(totals) or 1)
        layer["slow"] = layer["times_mean"] > _SLOW_ABOVE
    training = wall - sum(phases[name]["total_seconds"] for name in _PAUSES)
    return {
        "steps": timeline.steps.count,
        "wall_seconds": wall,
        "accounted": 1 - phases[OTHER]["share"],
        "tokens": tokens,
        "tokens_per_second": tokens / training if training > 0 else 0.0,
        "peak_memory_bytes": peak_memory,
        "step": _statistics(timeline.steps, wall),
        "phases": phases,
        "layers": layers,
        "slow_layers": [name for name, layer in layers.items() if layer["slow"]],
    }


def _statistics(durations: Durations, wall: float) -> dict[str, float]:
    return {
        "count": durations.count,
        "total_seconds": durations.total,
        "mean_ms": 1000 * durations.total / max(1, durations.count),
        **{f"p{q}_ms": 1000 * float(np.percentile(durations.sample or [0.0], q)) for q in (50, 95, 99)},
        "share": durations.total / wall if wall else 0.0,
    }


def table(report: Json) -> str:
    def row(name: str, times: dict[str, float]) -> str:
        numbers = "".join(f"{times[key]:>10.1f}" for key in ("mean_ms", "p50_ms", "p95_ms", "p99_ms"))
        return f"{name:<28}{numbers}{times['share']:>8.1%}"

    lines = [
        f"Profile of {report['steps']} steps: {report['tokens_per_second']:,.0f} tokens/s, "
        f"peak memory {report['peak_memory_bytes'] / 1e9:.2f} GB",
        f"{'ms per step':<28}{'mean':>10}{'p50':>10}{'p95':>10}{'p99':>10}{'share':>8}",
        *(row(name, times) for name, times in report["phases"].items() if times["count"]),
    ]
    layers = report["layers"]
    slowest = sorted(layers, key=lambda name: layers[name]["times_mean"])[-1:]
    for name in report["slow_layers"] or slowest:
        layer = layers[name]
        lines.append(f"{'SLOW' if layer['slow'] else 'Slowest'}: {name}, {layer['times_mean']:.2f} times the mean")
        lines += [row(f"  {direction}", layer[direction]) for direction in _DIRECTIONS]
    return "\n".join(lines)


def trace(timeline: Timeline, rank: int) -> Json:
    """Chrome's trace format, which Perfetto opens."""
    events = [
        {"ph": "M", "name": "thread_name", "pid": rank, "tid": track, "args": {"name": name}}
        for track, name in ((1, "phases"), (2, "layers"))
    ]
    for name, track, *seconds in timeline.spans:
        start, end = (round(time * 1e6) for time in seconds)  # whole microseconds, so neighbours cannot overlap
        events.append({"ph": "X", "name": name, "pid": rank, "tid": track, "ts": start, "dur": end - start})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
