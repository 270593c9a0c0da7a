"""Printing a user's text without letting it act as markup or terminal codes."""

import re

from rich.console import Console
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(text: str, style: str = "", *, stderr: bool = False, console: Console | None = None) -> None:
    console = console or Console(stderr=stderr)
    console.print(Text(printable(text, console), style), soft_wrap=True)


def printable(text: str, console: Console) -> str:
    """Escape control characters, and those that the terminal's encoding lacks."""
    escaped = _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)
    return escaped.encode(console.encoding, "backslashreplace").decode(console.encoding)


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
