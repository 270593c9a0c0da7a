"""Opening what a command is given by name."""

import os

from lightning_lora._export.saved import SavedModel
from lightning_lora._inference.model import KeptWeights
from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.files import exists
from lightning_lora._system.logging import notice
from lightning_lora.commands._options import Name, Opening


class NameWithWeights(os.PathLike[str]):
    """A name whose model stays loaded from one command to the next."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.weights = KeptWeights()

    def __fspath__(self) -> str:
        return self._name


def open_saved(name: Name, opening: Opening, *, with_probe: bool = False) -> SavedModel:
    trust, pickle = opening.trust_remote_code, opening.allow_pickle
    saved = SavedModel(name, opening.base, opening.revision, trust, pickle, with_probe=with_probe)
    if saved.source.is_folder and saved.record.step is not None:
        _say_if_run_went_on(RunFolder(os.path.expanduser(name)), saved.record.step)
    return saved


def _say_if_run_went_on(run: RunFolder, exported_step: int) -> None:
    summary = run.read_summary() if exists(run.config) else {}
    if summary and not summary.get("finished") and summary.get("steps", 0) > exported_step:
        notice(
            f"{run.path} has not finished. This is its adapter of step {exported_step:,}; "
            f"the latest step that was saved is in {run.last_checkpoint}."
        )


def weights_kept_by(name: Name) -> KeptWeights | None:
    return name.weights if isinstance(name, NameWithWeights) else None
