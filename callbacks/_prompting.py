"""What the callbacks that generate need from a run: its language model, and how to prompt it."""

from typing import cast

from lightning import Trainer
from transformers import PreTrainedModel

from lightning_lora._chat.prompter import Prompter
from lightning_lora._system.lightning_internals import datamodule_of
from lightning_lora._system.types import Json
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError


def language_model(trainer: Trainer, callback: str) -> PreTrainedModel:
    model = getattr(trainer.lightning_module, "model", None)
    if not hasattr(model, "generate"):
        raise UserError(f"{callback} needs a module whose `model` is a transformers language model.")
    return cast(PreTrainedModel, model)


def prompting(trainer: Trainer, callback: str) -> tuple[Prompter, Json]:
    """Also the data's description, which is empty without an InstructionDataModule."""
    data, module = datamodule_of(trainer), trainer.lightning_module
    if isinstance(data, InstructionDataModule):
        described = data.describe()
        return Prompter(data.export_tokenizer(), described), described
    tokenizer = getattr(module, "tokenizer", None)
    if tokenizer is None and not getattr(module, "train_on_bytes", False):
        raise UserError(f"{callback} needs the module to have a `tokenizer`.")
    return Prompter(tokenizer), {}
