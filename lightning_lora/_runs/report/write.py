"""`report.html`, from the records in one or more run folders."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import yaml

from lightning_lora._runs.folder import Metrics, RunFolder, series
from lightning_lora._runs.report.charts import charts, colour, columns, metric_title
from lightning_lora._runs.report.ranking import ranked
from lightning_lora._runs.report.rewards import read_contrasts
from lightning_lora._runs.report.task_scores import task_tables
from lightning_lora._system.files import AnyPath, atomic_file, exists, read_json
from lightning_lora._system.redaction import HIDDEN, is_secret, without_secrets
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.errors import MissingFileError, UserError

_OWN_TITLE = b" - lightning-lora</title>"
_JINJA = jinja2.Environment(
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: without_secrets(value) if type(value) is str and "<svg" not in value[:500] else value,
)
_PAGE = _JINJA.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
_LONGEST_TEXT = 4000


@dataclass
class _Run:
    name: str
    colour: str
    metrics: Metrics
    profile: Json
    samples: list[Json]
    task_columns: list[str]  # of metrics.csv
    summary: Json
    scores: list[Json]  # the tables of task metrics
    tables: dict[str, dict[str, str]]  # by their ids in the page
    contrasts: list[Json]  # the best and the worst answers of some steps


def write_report(folders: Sequence[RunFolder], out: AnyPath) -> None:
    if exists(out) and (page_there := out.read_bytes()) and _OWN_TITLE not in page_there:
        raise UserError(f"{out} exists, and is no report of lightning-lora. Move it, or give another {setting('out')}.")
    names = _names([folder.path for folder in folders])
    runs = [_read(folder, names[index], colour(index)) for index, folder in enumerate(folders)]
    tables = {
        name: {row: [run.tables[name].get(row, "") for run in runs] for one in runs for row in one.tables[name]}
        for name in runs[0].tables
    }
    tables["differences"] = {name: values for name, values in tables["settings"].items() if len(set(values)) > 1}
    task_columns = [column for run in runs for column in run.task_columns]
    drawn = charts([run.metrics for run in runs], [run.profile for run in runs], task_columns)
    ranking = ranked([run.summary for run in runs], [run.scores for run in runs], tables["differences"])
    shown = {"runs": runs, "ranking": ranking, "charts": drawn, "prompts": _prompts(runs)}
    page = _PAGE.render(title=", ".join(names) if len(runs) < 4 else f"{len(runs)} runs", **shown, **tables)
    with atomic_file(out) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace")


def _names(paths: list[AnyPath]) -> list[str]:
    """The folders' own names, or as much of their paths as tells them apart."""
    if len({path.name for path in paths}) == len(set(paths)):
        return [path.name for path in paths]
    names = [path if isinstance(path, Path) else f"/{path.protocol}/{path.path.lstrip('/')}" for path in paths]
    return [os.path.relpath(name, os.path.commonpath(names)) for name in names]


def _read(folder: RunFolder, name: str, own_colour: str) -> _Run:
    """A run that has not finished may lack any file but its config."""
    if not exists(folder.config):
        raise MissingFileError(f"{folder.path} is not a run's folder: it has no config.yaml. Give the folder of a fit.")
    metrics = folder.logged_metrics()
    summary = folder.read_summary()
    try:
        settings = dict(_flatten(dict(yaml.safe_load(folder.config.read_bytes()))))
        samples = [
            {"step": int(s["step"]), "finished": s["finished"], "thumbnails": s.get("thumbnails", [])}
            | {key: _shortened(s[key] or "") for key in ("prompt", "answer", "reference")}
            for s in (read_json(folder.samples)["samples"] if exists(folder.samples) else [])
        ]
        profile = summary.get("profile", {})
        data = {key.replace("_", " ").capitalize(): _text(v) for key, v in summary.get("data", {}).items() if v}
        for hidden in ("Arguments", "Split digest"):  # which older summaries have
            data.pop(hidden, None)
        if "Files" in data:
            data["Files"] = ", ".join(file["name"] for file in summary["data"]["files"])
        if "Sources" in data:
            data["Sources"] = ", ".join(f"{one['name']} ({one['per_epoch']:,})" for one in summary["data"]["sources"])
        task_columns = [f"val/{metric}" for metric in (summary.get("task") or {}).get("metrics", ())]
        scores = task_tables(folder, summary, metrics, with_answers=bool(samples))
        tables = {"results": _results(summary, metrics, task_columns), "data": data, "settings": settings}
        tables["profile"] = _phases(profile)
        contrasts = [entry | {"prompt": _shortened(entry["prompt"])} for entry in read_contrasts(folder)]
        return _Run(name, own_colour, metrics, profile, samples, task_columns, summary, scores, tables, contrasts)
    except UserError:
        raise
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise UserError(f"The records in {folder.path} are not as fit wrote them ({reason}).") from error


def _results(summary: Json, metrics: Metrics, task_columns: list[str]) -> dict[str, str]:
    steps = max([summary.get("steps", 0), *metrics])  # the metrics are written more often than the summary
    skipped = int(max([summary.get("skipped_steps", 0), *series(metrics, "skipped_steps")[1]]))
    finished = summary.get("finished") and steps == summary["steps"]
    rows = {"Steps": f"{steps:,}, {skipped:,} skipped" + ("" if finished else "; not finished")}
    if summary.get("failure"):
        rows["Failed"] = summary["failure"]
    if model := summary.get("model"):
        rows["Base"] = f"{model['base']}, in {'NF4 and ' if model['nf4'] else ''}{model['dtype']}"
        rows["Adapter"] = "rank {rank}, alpha {alpha:g}, {trainable_parameters:,} parameters".format_map(model)
        rows |= {"Objective": "{objective}, beta {beta:g}".format_map(model)} if "beta" in model else {}
    if path := summary.get("execution"):
        rows["Layout"] = path["layout"] + (f", because {path['slower_because']}" if path["slower_because"] else "")
        rows["Attention kernel"] = ", ".join(path["attention"])
        fused = [*path["fused"], "chunked loss"] if path["chunked_loss"] else path["fused"]
        rows["Fused operations"] = ", ".join(fused) or "none"
    for column in columns(metrics):
        stage, _, name = column.partition("/")
        # Perplexity only restates the loss, and GRPO's loss the reward.
        restates = name.startswith("perplexity") or (name.startswith("loss") and bool((model or {}).get("rewards")))
        if stage == "val" and not restates and column not in task_columns:
            _, values = series(metrics, column)
            del values[1:-1]
            form = "{:.1%}" if name.partition("/")[0].endswith("accuracy") else "{:.4f}"
            if values:
                rows[f"Validation {metric_title(name)}"] = " \u2192 ".join(map(form.format, values))
    if summary.get("best_step") is not None:
        rows["Exported"] = f"the best, from step {summary['best_step']:,}"
    if summary.get("tokens"):
        rows["Tokens"] = f"{summary['tokens']:,}, at {summary['tokens_per_second'] or 0:,.0f} per second"
        rows["Peak memory"] = f"{summary['peak_memory_bytes'] / 1e9:.2f} GB"
    return rows


def _phases(profile: Json) -> dict[str, str]:
    rows = {
        name: f"{times['share']:.1%}; {times['mean_ms']:,.1f} ms each, p95 {times['p95_ms']:,.1f}"
        for name, times in profile.get("phases", {}).items()
        if times["count"]
    }
    return rows | ({"slow layers": ", ".join(profile["slow_layers"])} if profile.get("slow_layers") else {})


def _prompts(runs: Sequence[_Run]) -> list[Json]:
    """For each prompt, each run's first and latest answer. A first answer that runs share is shown once."""
    prompts: dict[str, Json] = {}
    for run in runs:
        steps = [sample["step"] for sample in run.samples]
        for sample in (sample for sample in run.samples if sample["step"] in (min(steps), max(steps))):
            answers = prompts.setdefault(repr([sample["prompt"], sample["thumbnails"]]), {**sample, "answers": []})[
                "answers"
            ]
            if sample["step"] or not any(sample == shown for _, shown in answers):
                answers.append((run, sample))
    return list(prompts.values())


def _flatten(config: Json, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Dotted names and their values. A report gets shared, so secrets such as a logger's key are hidden."""
    for key, value in config.items():
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            yield from _flatten(dict(value), f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", HIDDEN if is_secret(f"{prefix}{key}") else _text(value)


def _text(value: object) -> str:
    if type(value) is int:
        return f"{value:,}"
    return _shortened(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def _shortened(text: str) -> str:
    text, half = without_secrets(text), _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[\u2026]\n{text[-half:]}"
