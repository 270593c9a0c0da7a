"""`lightning-lora generate`"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lightning_lora import commands
from lightning_lora._display.console import answering_progress, plural, printable, say
from lightning_lora._system.activity import IMPORTING, activity
from lightning_lora._system.quiet import quiet_libraries
from lightning_lora._system.types import Json
from lightning_lora.cli._signatures import parser_for
from lightning_lora.errors import UserError


def run_generate(args: list[str]) -> None:
    options, as_json = parser_for(commands.generate).parse_options(args)
    with quiet_libraries():
        _generate(options, as_json=as_json)


def _generate(options: Json, *, as_json: bool) -> None:
    with activity(IMPORTING):
        from lightning_lora._inference.answers_file import json_line

    if all(options[name] is None for name in ("prompt", "prompts", "image")):
        if as_json or any(options[name] is not None for name in ("out", "column", "encoding")):
            raise UserError("--json, --out, --column and --encoding need --prompt or --prompts.")
        _chat(options)
    elif options["out"] is not None:
        _answer_to_file(options)
    elif as_json or options["prompts"] is not None:
        commands.generate(**options, on_row=lambda row, _: print(json_line(row), end="", flush=True))
    else:
        finish_answer(commands.generate(**options, on_text=None if options["compare"] else stream)[0])


def stream(piece: str) -> None:
    print(printable(piece, Console()), end="", flush=True)


def finish_answer(row: Json) -> None:
    """End an answer that was streamed, or show one beside the base model's."""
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
        say(f"Base:\n{row['base_answer']}\n\nTuned:\n{row['answer']}")
    if "confidence" in row:
        of_base = f"; the base's is {row['base_confidence']:.4f}" if "base_confidence" in row else ""
        say(f"(Confidence {row['confidence']:.4f}{of_base})", "dim", stderr=True)
    if not (row["finished"] and row.get("base_finished", True)):
        whose = "The base's answer" if row["finished"] else "The answer"
        say(f"({whose} was cut short. See --max_new_tokens.)", "dim", stderr=True)


def _answer_to_file(options: Json) -> None:
    done = count(1)
    with answering_progress() as on_progress:
        rows = commands.generate(**options, on_row=lambda _, total: on_progress(next(done), total))
    cut = sum(not row["finished"] for row in rows)
    note = f"; {cut:,} cut short, see --max_new_tokens" if cut else ""
    say(f"{options['out']}: {plural(len(rows), 'answer')}{note}.", stderr=True)


def _chat(options: Json) -> None:
    from lightning_lora.commands._generating import Dialogue

    chat = Dialogue.of(options)
    for line in _input_lines():
        if line == "/new":
            chat.history = []
            continue
        try:
            finish_answer(chat.answer(line, None if options["compare"] else stream))
        except UserError as error:
            if not (chat.history and sys.stdin.isatty()):
                raise
            say(f"{error} /new starts over.", stderr=True)


def _input_lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` its editing keys and history
        say("Type a message. /new starts over, and Ctrl-D ends the chat.", "dim", stderr=True)
    try:
        while True:
            if line := input("> " if interactive else "").strip():
                yield line
    except EOFError:
        if interactive:
            print()
    except UnicodeError:
        raise UserError("The input holds bytes that are not text in the terminal's encoding.") from None
