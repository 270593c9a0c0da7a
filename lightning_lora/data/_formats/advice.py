"""The `columns` that an error about a row suggests."""

from lightning_lora._system.spelling import setting


def columns_setting(**columns: str | list[str] | None) -> str:
    return setting("data.columns", columns)
