"""What callbacks need from a run: its language model, how to prompt it, and the records of its data."""

from typing import cast

from lightning import Trainer
from transformers import PreTrainedModel

from lightning_lora._chat.prompter import Prompter
from lightning_lora._context import context_of
from lightning_lora._stored.run_record import DataRecords
from lightning_lora._system.lightning_internals import datamodule_of
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._module import corpus_of
from lightning_lora.errors import UserError


def language_model(trainer: Trainer, callback: str) -> PreTrainedModel:
    model = getattr(trainer.lightning_module, "model", None)
    if not hasattr(model, "generate"):
        raise UserError(f"{callback} needs a module whose `model` is a transformers language model.")
    return cast(PreTrainedModel, model)


def data_records(trainer: Trainer) -> DataRecords:
    """With a loader of the user's own, all that is known is how the adapter that it started from was prompted."""
    data = datamodule_of(trainer)
    history = context_of(trainer.lightning_module).history
    if isinstance(data, InstructionDataModule):
        return corpus_of(data).records(history)
    return DataRecords(history.started_from.prompt)


def prompter_of(trainer: Trainer, callback: str) -> Prompter:
    if isinstance(data := datamodule_of(trainer), InstructionDataModule):
        return Prompter(corpus_of(data).tokenizer_view(), corpus_of(data).prompt_format)
    context = context_of(trainer.lightning_module)
    if context.tokenizer is None and not context.train_on_bytes:
        raise UserError(f"{callback} needs the module to have a `tokenizer`.")
    return Prompter(context.tokenizer, context.history.started_from.prompt)
