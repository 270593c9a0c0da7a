"""The report's charts, as SVG. The names of runs are not in them, but in the page's legend."""

import io
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_lora._runs.folder import Metrics, learns_from_rewards, series
from lightning_lora._system.types import Json

_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#8c564b")
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    **dict.fromkeys(("text.parse_math", "text.usetex"), False),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.formatter.useoffset"), False),
    **dict.fromkeys(("axes.axisbelow", "axes.grid"), True),
    "grid.color": "#e8e8e8",
}
_SMOOTHED_FROM = 40  # points
# Titles of what is logged as `train/NAME` or `val/NAME`. Any other name is its own title.
_TITLES = {
    "accuracy": "token accuracy",
    "cross_entropy": "cross-entropy",
    "kl": "KL divergence",
    "chosen_log_prob": "chosen log-probability",
    "rejected_log_prob": "rejected log-probability",
    "rewards": "reward",
    "length": "tokens in an answer",
    "cut_off": "share of answers cut off",
    "equal_groups": "share of groups with equal rewards",
    "router_aux_loss": "router's auxiliary loss",
}
_NOT_CHARTED = ("val/accuracy", "val/perplexity")


class _Chart(NamedTuple):
    name: str
    title: str
    line: str  # the column of metrics.csv that is drawn as a line
    dots: str = ""  # and the one that is drawn as dots


_LOSS = _Chart("loss", "Loss: training (line) and validation (dots)", "train/loss", "val/loss")
_REWARD = _Chart(
    "reward", "Reward: sampled in training (line), greedy in validation (dots)", "train/reward", "val/reward"
)
_STEP_TITLES = {
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "loss_scale": "Loss scale (a cross is a skipped step)",
    "tokens_per_second": "Tokens per second",
}


def colour(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def metric_title(name: str) -> str:
    metric, _, loader = name.partition("/")
    return _TITLES.get(metric, metric.replace("_", " ")) + (f" ({loader})" if loader else "")


def columns(*runs: Metrics) -> list[str]:
    return list(dict.fromkeys(column for metrics in runs for row in metrics.values() for column in row))


def charts(runs: Sequence[Metrics], profiles: Sequence[Json], task_columns: Collection[str]) -> list[dict[str, str]]:
    """The `name`, `title` and `svg` of each chart that has something to show."""
    drawn = []
    with matplotlib.rc_context(_STYLE):
        for chart in _charts_of(runs, task_columns):
            figure = Figure((7.2, 2.9) if chart in (_LOSS, _REWARD) else (3.6, 2.2), layout="constrained")
            axes = figure.subplots()
            for index, metrics in enumerate(runs):
                _draw(axes, chart, metrics, index)
            if axes.lines:
                axes.set_xlabel("step")
                axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
                drawn.append({"name": chart.name, "title": chart.title, "svg": _svg(figure, chart.name)})
        if any(profile.get("steps") for profile in profiles):
            drawn.append({"name": "profile", "title": "Share of the time", "svg": _svg(_profile(profiles), "profile")})
    return drawn


def _charts_of(runs: Sequence[Metrics], task_columns: Collection[str]) -> Iterator[_Chart]:
    """The reward or the loss, any other name under `train/` or `val/`, and the optimizer's figures."""
    have_rewards = list(map(learns_from_rewards, runs))
    if any(have_rewards):
        yield _REWARD
    if not all(have_rewards):  # GRPO's loss says nothing of how it goes
        yield _LOSS
    logged = [column for column in columns(*runs) if column.startswith(("train/", "val/"))]
    for column in set(task_columns).intersection(logged):  # the table has a first and a last value already
        if _is_flat(runs, column) or all(len(series(metrics, column)[0]) <= 2 for metrics in runs):
            logged.remove(column)
    names = dict.fromkeys(column.partition("/")[2] for column in logged if not column.startswith(_NOT_CHARTED))
    names.pop("loss", None)
    if any(have_rewards):
        names.pop("reward", None)
    for name in names:
        line, dots, title = f"train/{name}", f"val/{name}", metric_title(name)
        shown = {line: "training (line)", dots: "validation (dots)"}
        legend = " and ".join(words for column, words in shown.items() if column in logged)
        yield _Chart("metric-" + re.sub(r"\W", "-", name), f"{title[:1].upper()}{title[1:]}: {legend}", line, dots)
    has_skips = any(any(series(metrics, "skipped_steps")[1]) for metrics in runs)
    for name, title in _STEP_TITLES.items():
        if not _is_flat(runs, name) or (name == "loss_scale" and has_skips):
            yield _Chart(name, title, name)


def _is_flat(runs: Sequence[Metrics], column: str) -> bool:
    """As a constant learning rate is, or the loss scale in float32."""
    return all(len(set(series(metrics, column)[1])) <= 1 for metrics in runs)


def _draw(axes: Axes, chart: _Chart, metrics: Metrics, index: int) -> None:
    plot = partial(axes.plot, color=colour(index), linewidth=1.3)
    steps, values = series(metrics, chart.line)
    if chart.line.startswith("train/") and len(steps) >= _SMOOTHED_FROM:
        plot(steps, values, alpha=0.25)
        window = np.ones(len(steps) // _SMOOTHED_FROM * 2 + 1)
        values = list(np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same"))
    if steps:
        drawstyle = "steps-post" if chart.name == "loss_scale" else None
        plot(steps, values, gid=f"{chart.name}-{index}", marker="." if len(steps) == 1 else "", drawstyle=drawstyle)
    if (validations := series(metrics, chart.dots))[0]:
        gid = f"validation-{index}" if chart is _LOSS else f"{chart.name}-validation-{index}"
        plot(*validations, "o--", markeredgecolor="white", markersize=7, gid=gid)
    if chart.name == "loss_scale" and steps:
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:.8g}")
        scales = dict(zip(steps, values, strict=True))
        logged_at, counts = series(metrics, "skipped_steps")
        rises = zip(logged_at, np.diff([0, *counts]), strict=True)
        if skips := [step for step, rise in rises if rise > 0 and step in scales]:
            plot(skips, [scales[step] for step in skips], "x", gid=f"skips-{index}")


def _profile(profiles: Sequence[Json]) -> Figure:
    shares = [{name: times["share"] for name, times in p.get("phases", {}).items()} for p in profiles]
    names = list(dict.fromkeys(name for run in shares for name, share in run.items() if share >= 0.005))
    figure = Figure((3.6, 2.2), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(shares)
    for index, run in enumerate(shares):
        positions = np.arange(len(names)) - 0.4 + height * (index + 0.5)
        axes.barh(positions, [100 * run.get(name, 0) for name in names], height, color=colour(index))
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlabel("%")
    return figure


def _svg(figure: Figure, name: str) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": name}):  # the same ids each time it is drawn
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
