"""Printing a model's answer, which is text like a user's."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lightning_lora.cli._console import printable, say


def stream(piece: str) -> None:
    print(printable(piece, Console()), end="", flush=True)


def finish_answer(row: dict[str, Any]) -> None:
    """End an answer that was streamed, or show one beside the base's."""
    console = Console()
    if "base_answer" not in row:
        print()
    elif console.is_terminal:
        table = Table(expand=True)
        for title in ("Base", "Tuned"):
            table.add_column(title, ratio=1, overflow="fold")
        table.add_row(*(Text(printable(row[key], console)) for key in ("base_answer", "answer")))
        console.print(table)
    else:
        say(console, f"Base:\n{row['base_answer']}\n\nTuned:\n{row['answer']}")
    if not (row["finished"] and row.get("base_finished", True)):
        whose = "The base's answer" if row["finished"] else "The answer"
        say(Console(stderr=True), f"({whose} was cut short. See --max_new_tokens.)", "dim")
