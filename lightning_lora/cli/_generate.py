"""`lightning-lora generate`"""

import argparse
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from lightning_lora import commands
from lightning_lora.cli._answers import finish_answer, stream
from lightning_lora.cli._console import say
from lightning_lora.cli._export_flags import export_parser
from lightning_lora.cli._process import quiet_libraries
from lightning_lora.errors import UserError


def run(args: list[str]) -> None:
    options = vars(_parser().parse_args(args))
    as_json = options.pop("json")
    quiet_libraries()
    from lightning_lora.commands._generate import json_line

    if options["prompt"] is None and options["prompts"] is None:
        if as_json or any(options[name] is not None for name in ("out", "column", "encoding")):
            raise UserError("--json, --out, --column and --encoding need --prompt or --prompts.")
        from lightning_lora.cli._chat import chat

        chat(options)
    elif options["out"] is not None:
        _to_file(options)
    elif as_json or options["prompts"] is not None:
        commands.generate(**options, on_row=lambda row, _: print(json_line(row), end="", flush=True))
    else:
        finish_answer(commands.generate(**options, on_text=None if options["compare"] else stream)[0])


def _to_file(options: dict[str, Any]) -> None:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Answering", total=None)
        rows = commands.generate(**options, on_row=lambda _, total: progress.update(task, total=total, advance=1))
    cut = sum(not row["finished"] for row in rows)
    note = f"; {cut:,} cut short, which a larger --max_new_tokens may mend" * bool(cut)
    say(console, f"{options['out']}: {len(rows):,} answer{'s' * (len(rows) > 1)}{note}.")


def _parser() -> argparse.ArgumentParser:
    description = "Try an adapter or a model, with the template that it was trained with. With no prompt, chat."
    parser = export_parser("generate", description, "model", "ADAPTER_OR_MODEL")
    asked = parser.add_mutually_exclusive_group()
    asked.add_argument("--prompt", metavar="TEXT", help="One prompt, whose answer is streamed.")
    asked.add_argument(
        "--prompts", metavar="FILE", help="Rows as for fit, with or without answers, or a prompt a line."
    )
    add = parser.add_argument
    add("--out", metavar="FILE", help="A JSONL file for the answers. Default: standard output.")
    add("--column", help="The column of --prompts that holds the prompt, where its name does not tell.")
    add("--encoding", help="The encoding of --prompts, if not UTF-8, UTF-16 or Windows-1252.")
    add("--batch_size", type=int, default=8, help="Prompts answered together. Default: 8.")
    add("--system", metavar="TEXT", help="A system prompt.")
    add("--compare", action="store_true", help="Show the base's answer too.")
    add(
        "--raw",
        action=argparse.BooleanOptionalAction,
        help="Go on with the text, with no template. Default: as trained.",
    )
    add("--max_new_tokens", type=int, default=256, help="The longest answer. Default: 256.")
    add("--temperature", type=float, help="Sample at this temperature. Default: take the likeliest token.")
    add("--top_k", type=int, help="Sample from this many of the likeliest tokens.")
    add("--top_p", type=float, help="Sample from the likeliest tokens that make up this probability.")
    add("--seed", type=int, help="Makes sampling repeatable.")
    add("--quantize", default="auto", help="nf4 or none. Default: as trained.")
    add("--dtype", default="auto", help="float32, bfloat16 or float16. Default: by the training and the device.")
    add("--device", default="auto", help="cpu, mps, cuda or cuda:N. Default: the best here.")
    return parser
