"""Printing results. A user's text never acts as markup or terminal codes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

from rich.cells import cell_len
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

from lightning_lora._system.activity import activity
from lightning_lora.errors import escape_controls


def say(text: str, style: str = "", *, stderr: bool = False, console: Console | None = None) -> None:
    console = console or Console(stderr=stderr, force_jupyter=False)
    console.print(Text(printable(text, console), style), soft_wrap=True)


def printable(text: str, console: Console) -> str:
    """Escape control characters, and those that the terminal's encoding lacks."""
    escaped = escape_controls(text)
    return escaped.encode(console.encoding, "backslashreplace").decode(console.encoding)


def progress_bar() -> Progress:
    """On standard error, if that is a terminal. A notebook's kernel only asks for colours, as if it were one."""
    console = Console(stderr=True, force_jupyter=False)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.file.isatty())


def table_text(headings: Sequence[str], rows: Mapping[str, Sequence[str]], corner: str = "") -> str:
    lines = [[corner, *headings], *([name, *cells] for name, cells in rows.items())]
    lines = [[" ".join(cell.split()) for cell in line] for line in lines]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    text = ""
    for name, *cells in lines:
        padded = (" " * (width - cell_len(cell)) + cell for cell, width in zip(cells, widths[1:], strict=True))
        text += "  ".join([name + " " * (widths[0] - cell_len(name)), *padded]) + "\n"
    return text


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


@contextmanager
def answering_progress() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and otherwise a line now and then."""
    with progress_bar() as bar, ExitStack() as started:
        task = bar.add_task("Answering", total=None)
        advance = cache(lambda: started.enter_context(activity("Answering", has_bar=not bar.disable)))

        def show(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            advance()(done, total)

        yield show
