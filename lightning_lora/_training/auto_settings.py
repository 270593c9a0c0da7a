"""A run's memory footprint, and what "auto" means for the memory settings."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypedDict

import torch
from lightning import Trainer

from lightning_lora._forward.microbatches import Splitter
from lightning_lora._memory.activations import estimate_activations
from lightning_lora._memory.estimate import Footprint, fits, largest_pass, target_tokens
from lightning_lora._memory.parameter_count import sharded_size
from lightning_lora._models.structure import output_head
from lightning_lora._objectives.base import Objective
from lightning_lora._system.devices import free_memory
from lightning_lora._system.lightning_internals import datamodule_of
from lightning_lora._training.model_builder import ModelBuilder
from lightning_lora._training.optimizers import OptimizerConfig
from lightning_lora._training.strategies import shards
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import check_choice, check_number

_ASSUMED_LENGTH = 2048  # of the longest row, where the data is not ours
_SMALLEST_PASS = 256


class MemorySettings(TypedDict):
    activation_checkpointing: bool
    micro_batch_tokens: int


@dataclass(frozen=True)
class MemoryConfig:
    activation_checkpointing: bool | Literal["auto"]
    micro_batch_tokens: int | Literal["auto"]
    share_prefixes: bool

    def __post_init__(self) -> None:
        check_choice("activation_checkpointing", self.activation_checkpointing, ("auto", True, False))
        if self.micro_batch_tokens != "auto":
            check_number("micro_batch_tokens", self.micro_batch_tokens, at_least=1, whole=True)

    def over(self, chosen: MemorySettings) -> MemorySettings:
        """What the caller gave, and `chosen` where that is "auto"."""
        checkpointing, tokens = self.activation_checkpointing, self.micro_batch_tokens
        return MemorySettings(
            activation_checkpointing=chosen["activation_checkpointing"] if checkpointing == "auto" else checkpointing,
            micro_batch_tokens=chosen["micro_batch_tokens"] if tokens == "auto" else int(tokens),
        )

    def splitter(self, settings: MemorySettings, device: torch.device) -> Splitter:
        """A size that the caller gave is used to the full."""
        tokens = settings["micro_batch_tokens"]
        return Splitter(tokens, min(tokens, target_tokens(device)) if self.micro_batch_tokens == "auto" else tokens)


@dataclass
class MemoryPlanner:
    """For one rank. Loads no weights."""

    config: MemoryConfig
    builder: ModelBuilder
    objective: Objective
    optimizer: OptimizerConfig
    trained_parameters: int
    device: torch.device
    dtype: torch.dtype
    trainer: Trainer | None

    @cached_property
    def footprint(self) -> Footprint:
        builder, trainer, trained = self.builder, self.trainer, self.trained_parameters
        model, nf4 = builder.base.skeleton, builder.is_nf4
        packed = None if builder.runner is None else builder.runner.layout == "packed"
        activations = estimate_activations(model, builder.adapters, self.dtype, self.device, nf4=nf4, packed=packed)
        if any(model.get_submodule(path) is output_head(model) for path in builder.whole):
            activations = replace(activations, chunked=False)
        ranks = 1 if trainer is None else trainer.num_devices * trainer.num_nodes
        base = builder.base_size(model, self.dtype)[1]
        if trainer is not None and shards(trainer.strategy):
            base = sharded_size(model, self.dtype, base, ranks)
        # A batch's early passes keep theirs apart. Ranks sum theirs in a flat copy, and DDP has its buckets.
        gradient_copies = (1 if trainer is None or trainer.accumulate_grad_batches == 1 else 2) + 2 * (ranks > 1)
        state = {"gradients": 4 * trained * gradient_copies, "optimizer": trained * self.optimizer.state_bytes}
        footprint = Footprint(self.device, {"base": base, "adapters": 4 * trained}, state, activations)
        return self.objective.add_memory(footprint, self.dtype)

    def free_bytes(self) -> int:
        shared_by = self.trainer.num_devices if self.trainer is not None and self.device.type == "cpu" else 1
        return free_memory(self.device) // shared_by

    def choose_now(self, max_positions: int | None) -> MemorySettings:
        """With the weights loaded, for the Trainer's data."""
        if isinstance(data := datamodule_of(self.trainer), InstructionDataModule):
            return self.choose(self.free_bytes(), data.describe()["longest"])
        return self.choose(self.free_bytes(), min(_ASSUMED_LENGTH, max_positions or _ASSUMED_LENGTH))

    def choose(self, free: float, longest: int) -> MemorySettings:
        """The fastest settings that are safe for any batch, with `free` bytes beside the weights."""
        largest = 4096 if self.device.type == "cpu" else 16384
        sizes = [largest >> halvings for halvings in range(7) if largest >> halvings >= _SMALLEST_PASS]
        candidates = [
            self.config.over(MemorySettings(activation_checkpointing=checkpointing, micro_batch_tokens=tokens))
            for checkpointing in (False, True)
            for tokens in sizes
        ]
        if candidates[0] == candidates[-1]:  # nothing is left to "auto"
            return candidates[0]
        for settings in candidates:
            size = largest_pass(settings["micro_batch_tokens"], longest)
            work = self.footprint.work(size, checkpointing=settings["activation_checkpointing"])
            if fits(sum(work.values()) + sum(self.footprint.state.values()), free):
                return settings
        return candidates[-1]
