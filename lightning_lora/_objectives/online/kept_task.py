"""Which files of a repair's data hold the task that the adapter was trained on."""

import numpy as np

from lightning_lora._context import context_of
from lightning_lora._objectives.base import Forward
from lightning_lora._system.lightning_internals import datamodule_of, trainer_of
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._module import corpus_of

_LEAST_SHARE = 0.02  # of a file's prompts. The adapter may have seen only a sample of it


def sources_by_task(forward: Forward) -> dict[str, bool]:
    """For each file of the training data, whether the starting adapter was trained on it. Empty for another loader."""
    data = datamodule_of(trainer_of(forward.module))
    if not isinstance(data, InstructionDataModule) or (part := corpus_of(data).parts.get("train")) is None:
        return {}
    earlier = context_of(forward.module).history.started_from.run
    keys = part.store.prompt_keys()
    is_known = np.zeros(len(keys), bool)
    trained = None if earlier is None else earlier.trained_prompts
    if trained is not None:
        is_known = trained.contains(keys["plain"]) | trained.contains(keys["with_system"])
    was_trained = np.isin(part.store.column("row"), keys["row"][is_known])
    sources = part.store.column("source")
    shares = {part.sources.found[index].name: was_trained[sources == index].mean() for index in np.unique(sources)}
    return {name: bool(share >= _LEAST_SHARE) for name, share in shares.items()}
