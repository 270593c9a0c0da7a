"""`lightning-lora evaluate`"""

import json
import sys
from collections.abc import Sequence

from lightning_lora import commands
from lightning_lora._display.console import answering_progress, say, table_text
from lightning_lora._evaluation import formatting
from lightning_lora._system.quiet import quiet_libraries
from lightning_lora._system.types import Json
from lightning_lora.cli._signatures import parser_for

_MODELS = {"this model": "tuned", "the base": "base"}
_MAX_LABELS_SHOWN, _WRONG_SHOWN, _LONGEST_TEXT = 12, 5, 300


def run_evaluate(args: list[str]) -> None:
    options, as_json = parser_for(commands.evaluate).parse_options(args)
    with quiet_libraries(), answering_progress() as on_progress:
        result = commands.evaluate(*options.pop("runs"), **options, on_progress=on_progress)
    if as_json:
        print(json.dumps(result))
    else:
        _print_results(result["runs"])
    for run in result["runs"]:
        for name, minimum in run["below_minimum"].items():
            say(
                f"{run['model']}: {name} is {run['tuned'][name]:.4g}, below the minimum of {minimum:g}.",
                "red",
                stderr=True,
            )
    if not result["passed"]:
        sys.exit(1)


def _print_results(runs: Sequence[Json]) -> None:
    first = runs[0]
    for run in runs:
        say(f"{run['model']}, on {formatting.rows_text(run)} of {run['data']}\n", "bold")
        say(table_text(*formatting.score_table(run)))
        if coverage := formatting.coverage_table(run):
            say(table_text(*coverage, "Least confidence (constrained)"))
        if warning := formatting.leak_warning(run):
            say(f"{warning}\n", "yellow")
        cut = [name for name, key in _MODELS.items() if run[key] and run[key]["stopped"] < 1]
        if cut and not (run["label_errors"] and "max_new_tokens" not in run["options"]):  # a label is never that long
            limit = f"{run['max_new_tokens']:,} tokens"
            say(f"Some answers of {' and of '.join(cut)} were cut at {limit}. See --max_new_tokens.\n")
        for line in formatting.remarks(run):
            say(f"{line}\n")
        if len(runs) == 1:
            _print_confusion(run["confusion"])
            _print_wrong(run)
    for run in runs[1:]:
        say(f"{run['model']} against {first['model']}\n", "bold")
        say(table_text(*formatting.comparison_table(run, first["tuned"], run["against_first"], ("First", "This"))))
    say("Every answer, with its scores: " + ", ".join(dict.fromkeys(run["answers"] for run in runs)))


def _print_confusion(confusion: Json | None) -> None:
    if confusion is None:
        return
    labels, counts = confusion["labels"], confusion["tuned"]
    if len(labels) > _MAX_LABELS_SHOWN:
        say(f"The confusion matrix has {len(labels)} labels. The report draws it, and --json prints it.\n")
        return
    rows = {label: [f"{count:,}" for count in row] for label, row in zip(labels, counts, strict=True)}
    say(table_text([*(label[:14] for label in labels), "(other)"], rows, "Reference \\ answer"))


def _print_wrong(run: Json) -> None:
    if not run["wrong"]:
        return
    say(formatting.wrong_title(run) + (f". The first {_WRONG_SHOWN}:" if run["wrong"] > _WRONG_SHOWN else ":"), "bold")
    for row in run["wrong_answers"][:_WRONG_SHOWN]:
        texts = {
            "Prompt": formatting.last_turn(row["prompt"]),
            "Reference": row["references"][0],
            "Answer": row["answer"],
        }
        if row.get("base_right"):
            texts["Base (right)"] = row["base_answer"]
        say(f"\n{row['place']}{' (also in training)' if row['in_training'] else ''}", "dim")
        for name, text in texts.items():
            say(f"  {name:<14}" + formatting.shortened(text, _LONGEST_TEXT).replace("\n", "\n" + " " * 16))
    say("")
