"""Which of the Trainer's strategies and precisions a LoRAModule supports."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
    StrategyRegistry,
)
from torch.optim import Optimizer

from lightning_lora._system.devices import dtype_name
from lightning_lora._system.lightning_internals import change_class
from lightning_lora._system.types import Checkpoint
from lightning_lora.errors import UserError

_MIXED = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class FSDP2Strategy(ModelParallelStrategy):
    """For a base that is sharded over all ranks under adapters that are not.

    Checkpoints are then ordinary ones. The parent class would gather the whole base to save one.
    """

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> Checkpoint:
        return Strategy.lightning_module_state_dict(self)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        Strategy.load_model_state_dict(self, checkpoint, strict)

    def optimizer_state(self, optimizer: Optimizer) -> Checkpoint:
        return Strategy.optimizer_state(self, optimizer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        Strategy.load_optimizer_state_dict(self, checkpoint)

    def save_checkpoint(self, checkpoint: Checkpoint, filepath: str | Path, storage_options: object = None) -> None:
        Strategy.save_checkpoint(self, checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> Checkpoint:
        return Strategy.load_checkpoint(self, checkpoint_path, weights_only)


StrategyRegistry.register("fsdp2", FSDP2Strategy, description="FSDP2 for a LoRAModule's base", override=True)


def shards(strategy: Strategy) -> bool:
    return isinstance(strategy, ModelParallelStrategy)


def accept_strategy(strategy: Strategy) -> None:
    if type(strategy) is ModelParallelStrategy:
        if strategy.device_mesh["tensor_parallel"].size() > 1:
            raise UserError("Tensor parallelism is not supported. Use strategy 'fsdp2', or set tensor_parallel_size=1.")
        change_class(strategy, FSDP2Strategy)
    supported = isinstance(strategy, SingleDeviceStrategy | DDPStrategy | FSDP2Strategy)
    if not supported or isinstance(strategy, DeepSpeedStrategy) or strategy.root_device.type == "xla":
        raise UserError(f"{type(strategy).__name__} is not supported. Use one device, or strategy 'ddp' or 'fsdp2'.")


def trainer_dtype(trainer: Trainer | None, asked: torch.dtype | None) -> torch.dtype | None:
    """The dtype that the Trainer's precision and the module's own argument agree on. None leaves the choice open."""
    precision = "32-true" if trainer is None else trainer.precision
    if precision == "32-true":
        return asked
    if precision not in _MIXED:
        raise UserError(
            f"precision={precision!r} would cast the adapters, which must stay in fp32. "
            "Use 'bf16-mixed' or '16-mixed', or leave precision alone and set dtype or quantize on the module."
        )
    if asked not in (None, _MIXED[precision]):
        raise UserError(
            f"The Trainer's precision {precision!r} clashes with dtype {dtype_name(asked)!r}. Set only one."
        )
    return _MIXED[precision]
