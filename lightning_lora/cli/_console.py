"""Printing, where a user's text stays text."""

import re

from rich.console import Console
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(printable(text, console), style), soft_wrap=True)


def printable(text: str, console: Console) -> str:
    """Control characters, and those that the terminal's encoding lacks, as escapes."""
    escaped = _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)
    return escaped.encode(console.encoding, "backslashreplace").decode(console.encoding)


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
