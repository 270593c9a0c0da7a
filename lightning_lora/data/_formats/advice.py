"""Flags that an error about a row suggests."""

import json

from lightning_lora._system import shell


def columns_flag(**columns: str | list[str] | None) -> str:
    return shell.command("--data.columns", json.dumps(columns, ensure_ascii=False))
