"""The commands, as functions that return data."""

from importlib import import_module
from typing import Any

__all__ = ["audit", "evaluate", "export", "generate", "inspect", "merge", "plan", "preview", "report", "verify"]


def __getattr__(name: str) -> Any:
    """Import a command on first use, so that none waits for another's imports."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}._{name}"), name)
