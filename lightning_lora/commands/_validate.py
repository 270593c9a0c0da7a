"""Measuring a model, an adapter or a checkpoint on validation data."""

from collections.abc import Mapping, Sequence

from lightning import Callback

from lightning_lora._training.checkpoint import open_checkpoint
from lightning_lora.commands._run_settings import RunSettings, make_trainer
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError
from lightning_lora.module import LoRAModule


def validate(settings: RunSettings, callbacks: Sequence[Callback]) -> Mapping[str, float] | None:
    """The metrics by their logged names, on rank 0 only."""
    module = LoRAModule(**settings.model)
    data = InstructionDataModule(**settings.data)
    checkpoint = open_checkpoint(settings.ckpt_path)[0] if settings.ckpt_path else None
    arguments = settings.trainer()
    arguments |= {"logger": arguments["logger"] or False, "enable_checkpointing": False}
    trainer = make_trainer(arguments, callbacks)
    results = trainer.validate(module, data, ckpt_path=checkpoint, verbose=False)
    if not results:
        raise UserError("There is no data to validate on. Pass --data.val.")
    return results[0] if trainer.is_global_zero else None
