"""Which of the Trainer's strategies and precisions a LoRAModule supports."""

from abc import ABC, abstractmethod

import torch
from lightning import Trainer
from lightning.pytorch import strategies
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy

from lightning_lora._context import context_of
from lightning_lora._system.devices import dtype_name
from lightning_lora._system.lightning_internals import change_class
from lightning_lora.errors import UserError

_MIXED = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class ShardsLate(ABC):
    @abstractmethod
    def shard(self) -> None:
        """Shard the base, unless that is done."""


class FSDP2Strategy(ModelParallelStrategy):
    """For a base that is sharded over all ranks under adapters that are not.

    Checkpoints are then ordinary ones. The parent class would gather the whole base to save one.
    """

    restore_checkpoint_after_setup = False
    lightning_restore_optimizer = True
    lightning_module_state_dict = Strategy.lightning_module_state_dict
    load_model_state_dict = Strategy.load_model_state_dict
    optimizer_state = Strategy.optimizer_state
    load_optimizer_state_dict = Strategy.load_optimizer_state_dict
    save_checkpoint = Strategy.save_checkpoint
    load_checkpoint = Strategy.load_checkpoint

    def setup(self, trainer: Trainer) -> None:
        """By now any checkpoint has been read, and the model has not yet been moved to its device."""
        if isinstance(context := context_of(trainer.lightning_module), ShardsLate):
            context.shard()
        super().setup(trainer)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}


strategies.StrategyRegistry.register("fsdp2", FSDP2Strategy, description="FSDP2 for a LoRAModule", override=True)


def shards(strategy: Strategy) -> bool:
    return isinstance(strategy, ModelParallelStrategy)


def accept_strategy(strategy: Strategy) -> None:
    if type(strategy) is ModelParallelStrategy:
        if strategy.device_mesh["tensor_parallel"].size() > 1:
            raise UserError("Tensor parallelism is not supported. Use strategy 'fsdp2', or set tensor_parallel_size=1.")
        change_class(strategy, FSDP2Strategy)
    supported = isinstance(strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy | FSDP2Strategy)
    if not supported or isinstance(strategy, strategies.DeepSpeedStrategy) or strategy.root_device.type == "xla":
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
        raise UserError(f"The Trainer's precision {precision!r} clashes with dtype {dtype_name(asked)!r}. Set one.")
    return _MIXED[precision]
