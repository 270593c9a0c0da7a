"""The data module: from files to packed batches."""

from lightning_lora.data._module import InstructionDataModule

__all__ = ["InstructionDataModule"]
