"""`lightning-lora generate` with no prompt: a line in, an answer out."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from typing import Any

from rich.console import Console

from lightning_lora._export.saved import Saved
from lightning_lora._generation.generate import Sampling
from lightning_lora._generation.inference_model import InferenceModel
from lightning_lora.cli._answers import finish_answer, stream
from lightning_lora.cli._console import say
from lightning_lora.errors import UserError


def chat(options: dict[str, Any]) -> None:
    sampling = Sampling(**{field.name: options[field.name] for field in fields(Sampling)})
    saved = Saved(*(options[name] for name in ("model", "base", "revision", "trust_remote_code")))
    loading = ("compare", "raw", "quantize", "dtype", "device", "allow_pickle")
    responder = InferenceModel(saved, **{name: options[name] for name in loading})
    history: list[dict[str, str]] = []
    for line in _lines():
        if line == "/new":
            history = []
            continue
        turns = [*history, {"role": "user", "content": line}]
        try:
            ids = responder.prompter.encode(line if responder.prompter.raw else turns, system=options["system"])
            (row,) = responder.answer([ids], sampling, None if options["compare"] else stream)
        except UserError as error:
            if not (history and sys.stdin.isatty()):
                raise
            say(Console(stderr=True), f"{error} /new starts over.")
            continue
        finish_answer(row)
        history = [*turns, {"role": "assistant", "content": row["answer"]}]


def _lines() -> Iterator[str]:
    if typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` its editing keys and history
        say(Console(stderr=True), "Type a message. /new starts over, and Ctrl-D ends the chat.", "dim")
    try:
        while True:
            if line := input("> " * typed).strip():
                yield line
    except EOFError:
        print(end="\n" * typed)
    except UnicodeError:
        raise UserError("The input holds bytes that are not text in the terminal's encoding.") from None
