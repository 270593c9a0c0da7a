"""Opening what a command is given by name."""

import os

from lightning_lora._export.saved import SavedModel
from lightning_lora._inference.model import KeptWeights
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
    return SavedModel(name, opening.base, opening.revision, trust, pickle, with_probe=with_probe)


def weights_kept_by(name: Name) -> KeptWeights | None:
    return name.weights if isinstance(name, NameWithWeights) else None
