"""`lightning-lora evaluate`"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import yaml
from rich.cells import cell_len

from lightning_lora import commands
from lightning_lora._evaluation import formatting
from lightning_lora._system.types import Json
from lightning_lora.cli._console import progress_bar, say
from lightning_lora.cli._parser import Parser, add_loading_flags, export_parser

_SECONDS_BETWEEN_LINES = 15
_MODELS = {"this model": "tuned", "the base": "base"}
_MAX_LABELS_SHOWN, _WRONG_SHOWN, _LONGEST_TEXT = 12, 5, 300


def run_evaluate(args: list[str]) -> None:
    options, as_json = _parser().parse_options(args)
    options["min"] = dict(options["min"] or ())
    with _progress() as on_progress:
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


def _parser() -> Parser:
    parser = export_parser("evaluate", "runs", "RUN", nargs="+")
    add = parser.add_argument
    add("--data", metavar="FILE", help="Rows with answers, as for fit. Default: the run's test or validation rows.")
    add("--columns", type=_mapping, help="Which columns of --data to read. Default: as in training.")
    add("--system", metavar="TEXT", help="A system prompt for the rows that have none. Default: as in training.")
    add("--encoding", help="The encoding of --data, if not UTF-8 or UTF-16.")
    add("--on_bad_row", default="error", help="error, which is the default, or skip.")
    add("--max_rows", type=int, help="Draw this many of the prompts. Default: all.")
    add(
        "--turns",
        default="auto",
        help="Which answers to score: last or all. Default: the last, and each call.",
    )
    add("--include_seen", action="store_true", help="Also score the prompts that were trained on.")
    add("--metrics", nargs="+", action="extend", metavar="NAME", help="Names or import paths. Default: auto.")
    add("--min", nargs="+", action="extend", type=_minimum, metavar="NAME=VALUE", help="Exit with 1 below this score.")
    add("--out", metavar="FILE", help="A JSONL file for the answers. Default: one in RUN/evaluation.")
    add("--compare", action=argparse.BooleanOptionalAction, default=True, help="Score the base too. Default: yes.")
    add("--batch_size", type=int, default=32, help="The most prompts that are answered together. Default: 32.")
    add("--max_new_tokens", type=int, help="The most tokens in an answer. Default: 512, or more for long references.")
    add_loading_flags(parser)
    return parser


def _mapping(text: str) -> object:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        raise argparse.ArgumentTypeError('give a mapping, as in "{prompt: question, response: answer}"') from None


def _minimum(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name:
            return name, float(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"give a metric and a number, as in exact_match=0.9, not {text!r}")


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and otherwise a line now and then."""
    next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
    with progress_bar() as bar:
        task = bar.add_task("Answering", total=None)

        def show(done: int, total: int) -> None:
            nonlocal next_line_at
            bar.update(task, completed=done, total=total)
            if bar.disable and time.monotonic() >= next_line_at:
                next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
                say(f"{done:,}/{total:,} answers", stderr=True)

        yield show


def _print_results(runs: Sequence[Json]) -> None:
    first = runs[0]
    for run in runs:
        say(f"{run['model']}, on {formatting.rows_text(run)} of {run['data']}\n", "bold")
        _print_table(*formatting.score_table(run))
        if warning := formatting.leak_warning(run):
            say(f"{warning}\n", "yellow")
        if cut := [name for name, key in _MODELS.items() if run[key] and run[key]["stopped"] < 1]:
            limit = f"{run['max_new_tokens']:,} tokens"
            say(f"Some answers of {' and of '.join(cut)} were cut at {limit}. See --max_new_tokens.\n")
        if len(runs) == 1:
            _print_confusion(run["confusion"])
            _print_wrong(run)
    for run in runs[1:]:
        say(f"{run['model']} against {first['model']}\n", "bold")
        _print_table(*formatting.comparison_table(run, first["tuned"], run["against_first"], ("First", "This")))
    say("Every answer, with its scores: " + ", ".join(dict.fromkeys(run["answers"] for run in runs)))


def _print_table(headings: Sequence[str], rows: Mapping[str, Sequence[str]], corner: str = "") -> None:
    lines = [[corner, *headings], *([name, *cells] for name, cells in rows.items())]
    lines = [[" ".join(cell.split()) for cell in line] for line in lines]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        padded = (" " * (width - cell_len(cell)) + cell for cell, width in zip(cells, widths[1:], strict=True))
        say("  ".join([name + " " * (widths[0] - cell_len(name)), *padded]))
    say("")


def _print_confusion(confusion: Json | None) -> None:
    if confusion is None:
        return
    labels, counts = confusion["labels"], confusion["tuned"]
    if len(labels) > _MAX_LABELS_SHOWN:
        say(f"The confusion matrix has {len(labels)} labels. --json prints it.\n")
        return
    rows = {label: [f"{count:,}" for count in row] for label, row in zip(labels, counts, strict=True)}
    _print_table([*(label[:14] for label in labels), "(other)"], rows, "Reference \\ answer")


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
