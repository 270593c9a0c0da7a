"""Commands that are printed for the user to paste."""

import shlex
import sys

import mslex


def command(*words: object) -> str:
    """Each word is quoted for this system's shell: cmd.exe on Windows, and elsewhere a POSIX one."""
    quote = mslex.quote if sys.platform == "win32" else shlex.quote
    return " ".join(quote(str(word)) for word in words)
