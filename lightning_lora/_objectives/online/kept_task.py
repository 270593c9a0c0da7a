"""Which files of a repair's data hold the task that the adapter was trained on, and whether they will keep it."""

from collections.abc import Mapping

import numpy as np

from lightning_lora._context import context_of
from lightning_lora._objectives.base import Forward
from lightning_lora._stored.run_record import PromptSet
from lightning_lora._system.lightning_internals import datamodule_of, trainer_of
from lightning_lora._system.spelling import setting
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._module import corpus_of
from lightning_lora.errors import UserError

_LEAST_SHARE = 0.02  # of a file's prompts. The adapter may have seen only a sample of it


def trained_prompts_of(forward: Forward) -> PromptSet | None:
    """Those of the starting adapter, if it has a record of them."""
    earlier = context_of(forward.module).history.started_from.run
    return None if earlier is None else earlier.trained_prompts


def sources_by_task(forward: Forward) -> dict[str, bool]:
    """For each file of the training data, whether the starting adapter was trained on it. Empty for another loader."""
    data = datamodule_of(trainer_of(forward.module))
    if not isinstance(data, InstructionDataModule) or (part := corpus_of(data).parts.get("train")) is None:
        return {}
    keys = part.store.prompt_keys()
    is_known = np.zeros(len(keys), bool)
    trained = trained_prompts_of(forward)
    if trained is not None:
        is_known = trained.contains(keys["plain"]) | trained.contains(keys["with_system"])
    was_trained = np.isin(part.store.column("row"), keys["row"][is_known])
    sources = part.store.column("source")
    shares = {part.sources.found[index].name: was_trained[sources == index].mean() for index in np.unique(sources)}
    return {name: bool(share >= _LEAST_SHARE) for name, share in shares.items()}


def refuse_unfit_data(forward: Forward, is_task: Mapping[str, bool]) -> None:
    data = datamodule_of(trainer_of(forward.module))
    assert isinstance(data, InstructionDataModule)
    corpus = corpus_of(data)
    if "val" in corpus.parts:
        raise UserError(
            "A repair cannot tell whether the rows of a validation file are of the task, and so which teacher is "
            f"right for them. Without {setting('data.val')}, it holds out rows of the training files."
        )
    earlier = context_of(forward.module).history.started_from.prompt
    if earlier is not None and earlier.system and corpus.prompt_format.system == earlier.system:
        general = next(name for name, of_task in is_task.items() if not of_task)
        raise UserError(
            f"The prompts of {general} would have the task's system prompt, so nothing would be repaired without it. "
            f'Give that entry of {setting("data.train")} the system prompt "", as in {{path: FILE, system: ""}}. '
            f"If the model always has this one, pass {setting('model.sanity_check', False)}."
        )
