"""llama.cpp's programs: finding them, and running llama-quantize."""

import shutil
import subprocess
from pathlib import Path

from lightning_lora.errors import UserError

_LINES_SHOWN = 3


def find_program(name: str, needed_for: str) -> str:
    if (program := shutil.which(name)) is None:
        raise UserError(
            f"{needed_for} needs llama.cpp's {name}, which is not on the PATH. Install it with one of:\n"
            "  conda install -c conda-forge llama.cpp\n  brew install llama.cpp\n  winget install llama.cpp"
        )
    return program


def find_server() -> str:
    return find_program("llama-server", "A GGUF file")


def quantize_file(program: str, source: Path, target: Path, kind: str) -> None:
    command = [program, str(source), str(target), kind.upper()]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode or not target.is_file():
        raise OSError(f"llama-quantize failed: {last_words(done.stdout)}")


def last_words(log: bytes) -> str:
    """A program's first errors or, if it named none, its last lines."""
    return " ".join(error_lines(log)[:_LINES_SHOWN] or _lines(log)[-_LINES_SHOWN:])[:600] or "it printed nothing"


def last_line(log: bytes) -> str:
    """Where a Python program says why it failed."""
    return "".join(_lines(log)[-1:])[:600] or "it printed nothing"


def error_lines(log: bytes) -> list[str]:
    return [line for line in _lines(log) if any(word in line.lower() for word in ("error", "failed"))]


def _lines(log: bytes) -> list[str]:
    return [line.strip() for line in log.decode(errors="replace").splitlines() if line.strip()]
