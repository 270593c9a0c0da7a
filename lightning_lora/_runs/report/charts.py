"""The report's charts, as SVG. The names of runs stay out of them, in the page's own legend."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Metrics = Mapping[int, Mapping[str, float]]

_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#8c564b")
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
}
_SMOOTHED_FROM = 40  # points
_TITLES = {
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "loss_scale": "Loss scale (a cross is a skipped step)",
    "tokens_per_second": "Tokens a second",
}


def colour(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def charts(runs: Sequence[Metrics], profiles: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """The `name`, `title` and `svg` of each chart for which some run has data."""
    drawn = []
    with matplotlib.rc_context(_STYLE):
        for name, title in {"loss": "Loss: training (line) and validation (dots)", **_TITLES}.items():
            figure = Figure((7.2, 2.9) if name == "loss" else (3.6, 2.2), layout="constrained")
            axes = figure.subplots()
            for index, metrics in enumerate(runs):
                _draw(axes, name, metrics, index)
            if axes.lines:
                axes.set_xlabel("step")
                axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
                drawn.append({"name": name, "title": title, "svg": _svg(figure, name)})
        if any(profile.get("steps") for profile in profiles):
            drawn.append({"name": "profile", "title": "Share of the time", "svg": _svg(_profile(profiles), "profile")})
    return drawn


def series(metrics: Metrics, name: str) -> tuple[list[int], list[float]]:
    steps = [step for step in sorted(metrics) if math.isfinite(metrics[step].get(name, math.nan))]
    return steps, [metrics[step][name] for step in steps]


def skipped_at(metrics: Metrics) -> list[int]:
    """The logged steps at which the count of skips rose."""
    steps, counts = series(metrics, "skipped_steps")
    return [step for step, rise in zip(steps, np.diff([0, *counts]), strict=True) if rise > 0]


def _draw(axes: Any, name: str, metrics: Metrics, index: int) -> None:
    style = {"color": colour(index), "linewidth": 1.3}
    steps, values = series(metrics, "train/loss" if name == "loss" else name)
    if name == "loss" and len(steps) >= _SMOOTHED_FROM:
        axes.plot(steps, values, alpha=0.25, **style)
        window = np.ones(len(steps) // _SMOOTHED_FROM * 2 + 1)
        values = list(np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same"))
    if steps:
        shape = {"marker": "." if len(steps) == 1 else "", "drawstyle": "steps-post" if name == "loss_scale" else None}
        axes.plot(steps, values, gid=f"{name}-{index}", **shape, **style)
    if name == "loss" and (validations := series(metrics, "val/loss"))[0]:
        axes.plot(*validations, "o--", markeredgecolor="white", markersize=7, gid=f"validation-{index}", **style)
    if name == "loss_scale" and steps:
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:.8g}")
        scales = dict(zip(steps, values, strict=True))
        if skips := [step for step in skipped_at(metrics) if step in scales]:
            axes.plot(skips, [scales[step] for step in skips], "x", gid=f"skips-{index}", **style)


def _profile(profiles: Sequence[Mapping[str, Any]]) -> Figure:
    shares = [{name: times["share"] for name, times in p.get("phases", {}).items()} for p in profiles]
    names = list(dict.fromkeys(name for run in shares for name, share in run.items() if share >= 0.005))
    figure = Figure((3.6, 2.2), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(shares)
    for index, run in enumerate(shares):
        places = np.arange(len(names)) - 0.4 + height * (index + 0.5)
        axes.barh(places, [100 * run.get(name, 0) for name in names], height, color=colour(index))
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlabel("%")
    return figure


def _svg(figure: Figure, name: str) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": name}):  # ids that repeat from one drawing to the next
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
