"""A run's task metrics as tables: those that were logged in training, and those that `evaluate` has left."""

from collections.abc import Iterator, Mapping
from enum import IntEnum, auto
from pathlib import PurePath
from typing import NamedTuple

from lightning_lora._evaluation import formatting
from lightning_lora._evaluation.names import REWARD, REWARDS_PREFIX, lead_metric
from lightning_lora._runs.folder import Metrics, RunFolder
from lightning_lora._runs.report.confusion import confusion_grid
from lightning_lora._system.files import exists, read_json
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

_WRONG_SHOWN, _LONGEST_TEXT = 5, 600
_NEED_A_SHORT_ANSWER = {"exact_match", "macro_f1"}  # a longer one is wrong, however it would have ended
_KEEP_THE_MODEL = {"rows_of", "max_rows", "columns", "turns", "include_seen"}  # options that only choose the rows


class _Order(IntEnum):
    OWN_TASK = auto()
    VALIDATION = auto()
    UNKNOWN_TASK = auto()
    IN_TRAINING = auto()
    ASIDE = auto()
    OTHER_TASK = auto()


class Standing(NamedTuple):
    """A score by which runs can be ranked, if they have it for the same rows."""

    rows: str
    title: str
    metric: str
    score: float


def task_tables(folder: RunFolder, summary: Json, metrics: Metrics, *, with_answers: bool) -> list[Json]:
    """The exported adapter on its own task comes first. Without `with_answers`, they hold none of the user's rows."""
    exported = summary.get("best_step") or summary.get("steps")
    tables = [*_evaluations(folder, exported, with_answers=with_answers), *during_training(summary, metrics)]
    tables += _held_out_rewards(summary, metrics)
    return sorted(tables, key=lambda table: table["order"])


def during_training(summary: Json, metrics: Metrics) -> list[Json]:
    """Before training, at the step that was exported as the best, and at the last one that was scored."""
    task = summary.get("task") or {}
    names = task.get("metrics", [])
    scored = sorted(step for step, row in metrics.items() if names and all(f"val/{name}" in row for name in names))
    if not (steps := [step for step in scored if step in (0, summary.get("best_step"), scored[-1])]):
        return []
    headings = [
        f"Step {step:,}{', exported' * (step == summary.get('best_step'))}" if step else "Before" for step in steps
    ]
    rows = {name: [formatting.score_text(name, metrics[step][f"val/{name}"]) for step in steps] for name in names}
    if steps[0] == 0 and metrics[0].get("val/stopped", 1) < 1:  # answers in training get only the references' length
        for name in rows.keys() - _NEED_A_SHORT_ANSWER:
            rows[name][0] = "cut short"
    title = f"{task['rows']:,} validation prompt{'s' * (task['rows'] != 1)}"
    table = {"title": title, "headings": headings, "rows": rows, "order": (_Order.IN_TRAINING, 0)}
    if (exported := summary.get("best_step") or summary["steps"]) in scored:
        lead = lead_metric(names)
        score = metrics[exported][f"val/{lead}"]
        table["standing"] = Standing(validation_rows(summary), f"{title}, in training", lead, score)
    return [table]


def _held_out_rewards(summary: Json, metrics: Metrics) -> list[Json]:
    """As a table of task metrics, which for GRPO they are."""
    if not (own := (summary.get("model") or {}).get("rewards")):
        return []
    names = [REWARD, *(REWARDS_PREFIX + name for name in own if len(own) > 1), "length", "cut_off", "kl"]
    logged = [name for name in names if any(f"val/{name}" in row for row in metrics.values())]
    task = {"rows": summary["data"]["val_examples"], "metrics": logged}
    same_task = repr([validation_rows(summary), own])  # runs with other rewards are not ranked together
    return during_training(summary | {"task": task, "validation_digest": same_task}, metrics)


def validation_rows(summary: Json) -> str:
    """Differs between two runs that have other validation rows. An older summary has only the names of its files."""
    data = summary.get("data", {})
    return summary.get("validation_digest") or repr([data.get("files"), data.get("val_examples")])


def _evaluations(folder: RunFolder, exported: int | None, *, with_answers: bool) -> Iterator[Json]:
    names = [file.name for file in folder.evaluations.iterdir()] if exists(folder.evaluations) else []
    for name in sorted(name for name in names if name.endswith(".json")):
        try:
            result = read_json(folder.evaluations / name)
        except UserError:
            continue
        if "identity" not in result:  # the user's own file
            continue
        headings, rows = formatting.score_table(result)
        source = f" of {PurePath(result['data']).name}" if result["split"] == "given" else ""
        step = "" if result["step"] is None else f", at step {result['step']:,}"
        wrong = [
            [formatting.last_turn(row["prompt"]), row["answer"], row["references"][0]]
            for row in result["wrong_answers"][: _WRONG_SHOWN * with_answers]
        ]
        title = formatting.rows_text(result) + source + step
        warnings = [formatting.leak_warning(result), _options_text(result["options"])]
        if result["in_training"] is None:
            warnings.append("These prompts were not checked against those of training.")
        if is_other_step := result["step"] not in (None, exported):
            warnings.append("This is not the step that the run's adapter holds now.")
        if result.get("is_own_task") is False:
            warnings.append("These rows are of another task than that of training.")
        lead = result.get("lead") or lead_metric(result["tuned"])
        same_rows = result.get("rows_digest") or repr([result["data"], result["split"], result["rows"]])
        can_rank = not is_other_step and result["options"].keys() <= _KEEP_THE_MODEL
        standing = Standing(same_rows, formatting.rows_text(result) + source, lead, result["tuned"][lead])
        yield {
            "title": title,
            "order": (_order(result, is_other_step=is_other_step), -result["rows"]),
            "standing": standing if can_rank and result.get("is_own_task") is not False else None,
            "confusion": confusion_grid(result["confusion"]) if with_answers else None,
            "coverage": formatting.coverage_table(result),
            "headings": headings,
            "rows": rows,
            "warning": " ".join(filter(None, warnings)),
            "remarks": formatting.remarks(result if with_answers else result | {"label_errors": None}),
            "wrong_title": f"{title}: {formatting.wrong_title(result)}",
            "wrong": [[formatting.shortened(text, _LONGEST_TEXT) for text in texts] for texts in wrong],
            "wrong_thumbnails": [row.get("thumbnails", []) for row in result["wrong_answers"][: len(wrong)]],
        }


def _order(result: Json, *, is_other_step: bool) -> "_Order":
    is_own = result.get("is_own_task", result["split"] != "given" or None)
    if is_own is False:
        return _Order.OTHER_TASK
    if is_other_step or result["options"]:
        return _Order.ASIDE
    if is_own is None:
        return _Order.UNKNOWN_TASK
    return _Order.VALIDATION if result["split"] == "validation" else _Order.OWN_TASK


def _options_text(options: Mapping[str, str]) -> str:
    phrases = {"rows_of": "the rows of", "gguf": "llama.cpp on"}  # of the options that are no flags
    flags = [f"--{name} {formatting.shortened(value, 60)}" for name, value in options.items() if name not in phrases]
    flags += [f"{phrase} {options[name]}" for name, phrase in phrases.items() if name in options]
    return f"Evaluated with {', '.join(flags)}." if flags else ""
