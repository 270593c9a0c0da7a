"""A timeline as data, as a table and as a trace."""

from typing import Any

from lightning_lora._profiling.series import Series
from lightning_lora._profiling.timeline import OTHER, Timeline

PHASES = (
    "data_wait",
    "transfer",
    "forward",
    "loss",
    "backward",
    "unscale_clip",
    "optimizer",
    "validation",
    "checkpoint",
)
_SLOW = 1.5


def summarize(timeline: Timeline, layer_names: list[str], tokens: int, peak_memory: int) -> dict[str, Any]:
    wall = timeline.steps.total
    names = dict.fromkeys([*PHASES, *(name for name in timeline.phases if name != OTHER), OTHER])
    phases = {name: timeline.phases.get(name, Series()).describe(wall) for name in names}
    layers: dict[str, dict[str, Any]] = {
        name: {way: timeline.layers.get((name, way), Series()).describe(wall) for way in ("forward", "backward")}
        for name in layer_names
    }
    totals = {name: sum(way["total_seconds"] for way in layer.values()) for name, layer in layers.items()}
    for name, layer in layers.items():
        layer["times_mean"] = totals[name] * len(totals) / (sum(totals.values()) or 1)
        layer["slow"] = layer["times_mean"] > _SLOW
    training = wall - phases["validation"]["total_seconds"] - phases["checkpoint"]["total_seconds"]
    return {
        "steps": timeline.steps.count,
        "wall_seconds": wall,
        "accounted": 1 - phases[OTHER]["share"],
        "tokens": tokens,
        "tokens_per_second": tokens / training if training > 0 else 0.0,
        "peak_memory_bytes": peak_memory,
        "step": timeline.steps.describe(wall),
        "phases": phases,
        "layers": layers,
        "slow_layers": [name for name, layer in layers.items() if layer["slow"]],
    }


def table(report: dict[str, Any]) -> str:
    def line(name: str, times: dict[str, float]) -> str:
        numbers = "".join(f"{times[key]:>10.1f}" for key in ("mean_ms", "p50_ms", "p95_ms", "p99_ms"))
        return f"{name:<28}{numbers}{times['share']:>8.1%}"

    lines = [
        f"Profile of {report['steps']} steps: {report['tokens_per_second']:,.0f} tokens/s, "
        f"peak memory {report['peak_memory_bytes'] / 1e9:.2f} GB",
        f"{'ms a step':<28}{'mean':>10}{'p50':>10}{'p95':>10}{'p99':>10}{'share':>8}",
        *(line(name, times) for name, times in report["phases"].items() if times["count"]),
    ]
    layers = report["layers"]
    for name in report["slow_layers"] or sorted(layers, key=lambda name: layers[name]["times_mean"])[-1:]:
        lines.append(
            f"{'SLOW' if layers[name]['slow'] else 'Slowest'}: {name}, {layers[name]['times_mean']:.2f} times the mean"
        )
        lines += [line(f"  {way}", layers[name][way]) for way in ("forward", "backward")]
    return "\n".join(lines)


def trace(timeline: Timeline, rank: int) -> dict[str, Any]:
    """Chrome's trace format, which Perfetto opens."""
    tracks = [
        {"ph": "M", "name": "thread_name", "pid": rank, "tid": track, "args": {"name": name}}
        for track, name in ((1, "phases"), (2, "layers"))
    ]
    spans = [
        # Whole microseconds, so that rounding cannot make neighbours overlap.
        {
            "ph": "X",
            "name": name,
            "pid": rank,
            "tid": track,
            "ts": (ts := round(start * 1e6)),
            "dur": round((start + seconds) * 1e6) - ts,
        }
        for name, track, start, seconds in timeline.spans
    ]
    return {"traceEvents": tracks + spans, "displayTimeUnit": "ms"}
