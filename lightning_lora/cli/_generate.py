"""`lightning-lora generate`"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lightning_lora import commands
from lightning_lora._system.types import Json
from lightning_lora.cli._console import plural, printable, progress_bar, say
from lightning_lora.cli._parser import Parser, add_loading_flags, export_parser
from lightning_lora.errors import UserError


def run_generate(args: list[str]) -> None:
    options, as_json = _parser().parse_options(args)
    from lightning_lora._generation.answers_file import json_line

    if options["prompt"] is None and options["prompts"] is None:
        if as_json or any(options[name] is not None for name in ("out", "column", "encoding")):
            raise UserError("--json, --out, --column and --encoding need --prompt or --prompts.")
        _chat(options)
    elif options["out"] is not None:
        _answer_to_file(options)
    elif as_json or options["prompts"] is not None:
        commands.generate(**options, on_row=lambda row, _: print(json_line(row), end="", flush=True))
    else:
        finish_answer(commands.generate(**options, on_text=None if options["compare"] else stream)[0])


def _parser() -> Parser:
    parser = export_parser("generate", "model", "ADAPTER_OR_MODEL")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--prompt", metavar="TEXT", help="One prompt, whose answer is streamed.")
    add("--prompts", metavar="FILE", help="Rows as for fit, with or without answers, or one prompt on each line.")
    add = parser.add_argument
    add("--out", metavar="FILE", help="A JSONL file for the answers. Default: standard output.")
    add("--column", help="The column of --prompts that holds the prompt, if it has an unusual name.")
    add("--encoding", help="The encoding of --prompts, if not UTF-8 or UTF-16.")
    add("--batch_size", type=int, default=8, help="Prompts answered together. Default: 8.")
    add("--system", metavar="TEXT", help='A system prompt, or "" for none. Default: as in training.')
    add("--compare", action="store_true", help="Show the base model's answer too.")
    add("--raw", action=argparse.BooleanOptionalAction, help="Use no chat template. Default: as trained.")
    add("--max_new_tokens", type=int, default=256, help="The most tokens in an answer. Default: 256.")
    add("--temperature", type=float, help="Sample at this temperature. Default: greedy decoding.")
    add("--top_k", type=int, help="Sample from this many of the likeliest tokens.")
    add("--top_p", type=float, help="Sample from the likeliest tokens that make up this probability.")
    add("--seed", type=int, help="Makes sampling repeatable.")
    add_loading_flags(parser)
    return parser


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
    if not (row["finished"] and row.get("base_finished", True)):
        whose = "The base's answer" if row["finished"] else "The answer"
        say(f"({whose} was cut short. See --max_new_tokens.)", "dim", stderr=True)


def _answer_to_file(options: Json) -> None:
    with progress_bar() as progress:
        task = progress.add_task("Answering", total=None)
        rows = commands.generate(**options, on_row=lambda _, total: progress.update(task, total=total, advance=1))
    cut = sum(not row["finished"] for row in rows)
    note = f"; {cut:,} cut short, see --max_new_tokens" if cut else ""
    say(f"{options['out']}: {plural(len(rows), 'answer')}{note}.", stderr=True)


def _chat(options: Json) -> None:
    from lightning_lora.commands._generate import ChatSession

    chat = ChatSession(options)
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
