"""Printing what the model would learn."""

import json
import sys
from typing import Any

from rich.console import Console
from rich.text import Text

from lightning_lora.cli._console import printable, say
from lightning_lora.commands._preview import Preview, PreviewExample
from lightning_lora.data._tokens.tokenized import EVENTS

_STRETCH = 1500  # characters shown of one stretch
_BAR = 40


def print_preview(result: Preview, *, as_json: bool, examples: int = 3, console: Console | None = None) -> None:
    """With `as_json`, every example as a line of JSON. Otherwise the first `examples`, and what befell the rest."""
    if as_json:
        for example in result:
            fields = {"row": example.row, "input_ids": example.input_ids, "labels": example.labels}
            sys.stdout.write(json.dumps(fields) + "\n")
        return
    console = console or Console()
    coloured = console.color_system is not None and not console.no_color
    say(console, f"The loss is on the text {'in green' if coloured else 'between [[ and ]]'}.")
    for index in range(min(examples, len(result))):
        _print_example(result, result[index], console, coloured)

    say(console, "\nTokens in an example", "bold")
    histogram = result.histogram()
    tallest = max(count for _, _, count in histogram)
    for least, greatest, count in histogram:
        say(console, f"{least:>7} to {greatest:<7}{count:>9,} {'#' * -(-count * _BAR // tallest)}")
    console.print()
    print_data_summary(result.description, console)
    for event, listed in result.affected.items():
        say(console, f"\nRows {EVENTS[event]}", "bold")
        shown = listed if event == "skipped" else listed[:10]
        for place, reason in shown:
            say(console, f"  {place}: {reason}." if reason else f"  {place}")
        if result.description[event] > len(shown):
            say(console, f"  and {result.description[event] - len(shown):,} more")


def print_data_summary(description: dict[str, Any], console: Console) -> None:
    """The short form, from `InstructionDataModule.describe()`."""
    files, tokens = description["files"], description["tokens"]
    names = ", ".join(f"{file['name']} ({file['kind']})" for file in files[:3])
    template = [description["chat_template"], *(f"{k}={v!r}" for k, v in description["chat_template_kwargs"].items())]
    rows = [f"{description['rows']:,} read"]
    rows += [
        f"{description[event]:,} {event.replace('_', ' ')}"
        for event in EVENTS
        if description[event] or event in ("cut", "dropped", "repeated")
    ]
    lines = {
        "Data": names + (f" and {len(files) - 3:,} more" if len(files) > 3 else ""),
        "Format": description["format"],
        "Not read": ", ".join(description["unused_columns"]),
        "Template": "" if description["format"] == "text" else ", ".join(template),
        "Rows": ", ".join(rows),
        "Examples": f"{description['train_examples']:,} to train on, {description['val_examples']:,} to validate",
        "Tokens": (
            f"{tokens:,}, {description['supervised_tokens'] / tokens:.0%} with loss; an example has "
            f"{description['median_length']:,} at the median and {description['longest']:,} at most"
        ),
    }
    for label, value in lines.items():
        if value:
            console.print(Text.assemble((f"{label:<10}", "bold"), printable(value, console)), soft_wrap=True)


def _print_example(result: Preview, example: PreviewExample, console: Console, coloured: bool) -> None:
    learned = sum(label >= 0 for label in example.labels)
    say(console, f"\n{example.place}: {len(example.input_ids):,} tokens, {learned:,} with loss", "bold")
    text = Text()
    for stretch, is_learned in result.segments(example):
        if len(stretch) > _STRETCH + 100:
            half = _STRETCH // 2
            stretch = f"{stretch[:half]} ... ({len(stretch) - _STRETCH:,} characters) ... {stretch[-half:]}"
        stretch = printable(stretch, console)
        if is_learned and not coloured:
            text.append(f"[[{stretch}]]")
        else:
            text.append(stretch, "green" if is_learned else "dim")
    console.print(text, soft_wrap=True)
