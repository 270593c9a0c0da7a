"""The report's parts for a run that learns from rewards."""

from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.files import exists, read_json
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError


def read_contrasts(folder: RunFolder) -> list[Json]:
    """For some steps: a prompt, and the best and the worst answer to it."""
    if not exists(folder.contrasts):
        return []
    try:
        return sorted(read_json(folder.contrasts)["steps"], key=lambda entry: int(entry["step"]))
    except (UserError, KeyError, TypeError, ValueError):
        notice(f"{folder.contrasts} is damaged, so the best and worst answers so far are left out.")
        return []
