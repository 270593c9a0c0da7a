"""A run's memory footprint, and what "auto" means for the memory settings."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Literal, NotRequired, TypedDict

import torch
from lightning import Trainer
from torch import nn

from lightning_lora._forward.kernels.tiling import TILE
from lightning_lora._forward.microbatches import Splitter
from lightning_lora._forward.select_path import why_never_packed
from lightning_lora._memory.activations import estimate_activations
from lightning_lora._memory.estimate import Footprint, Savings, fits, has_own_memory, largest_pass, target_tokens
from lightning_lora._memory.parameter_count import sharded_size
from lightning_lora._memory.tower import ImageTokens, TowerEstimate
from lightning_lora._models.experts.storage import expert_layers, other_experts
from lightning_lora._models.structure import embedding_weight, output_head, text_decoder
from lightning_lora._models.traits import find_mixers
from lightning_lora._models.vision import vision_parts
from lightning_lora._objectives.base import Objective
from lightning_lora._objectives.router import asks_for_router_loss
from lightning_lora._system.devices import free_memory
from lightning_lora._system.lightning_internals import datamodule_of
from lightning_lora._system.products import is_onednn_faster
from lightning_lora._training.model_builder import ModelBuilder
from lightning_lora._training.optimizers import OptimizerConfig
from lightning_lora._training.strategies import shards
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._corpus import Corpus
from lightning_lora.data._module import corpus_of
from lightning_lora.errors import UserError, check_choice, check_number

_ASSUMED_LENGTH = 2048  # of the longest row, where the data is not ours
_SMALLEST_PASS = 256
_WIDTH_TO_COMPILE = 1024  # the hidden size


class MemorySettings(TypedDict):
    activation_checkpointing: bool
    micro_batch_tokens: int
    tiled_mlp: NotRequired[bool]  # these two are there only when they are on
    offload_activations: NotRequired[bool]


class MemoryChoice(MemorySettings):
    """What a run keeps through a resume."""

    target_tokens: NotRequired[int]  # without it, a pass on a CPU has 2,048
    onednn: NotRequired[bool]  # whether it multiplies the frozen float32 weights, which rounds otherwise than MKL


def savings_of(settings: MemorySettings) -> Savings:
    tiled, offloading = settings.get("tiled_mlp", False), settings.get("offload_activations", False)
    return Savings(settings["activation_checkpointing"], tiled, offloading)


@dataclass(frozen=True)
class MemoryConfig:
    activation_checkpointing: bool | Literal["auto"]
    micro_batch_tokens: int | Literal["auto"]
    share_prefixes: bool
    tiled_mlp: bool | Literal["auto"]
    offload_activations: bool | Literal["auto"]
    compile_kernels: bool | Literal["auto"]

    def __post_init__(self) -> None:
        for name in ("activation_checkpointing", "tiled_mlp", "offload_activations", "compile_kernels"):
            check_choice(name, getattr(self, name), ("auto", True, False))
        if self.micro_batch_tokens != "auto":
            check_number("micro_batch_tokens", self.micro_batch_tokens, at_least=1, whole=True)
        if self.offload_activations is True and not self.activation_checkpointing:
            raise UserError(
                "offload_activations moves what activation checkpointing saves, so it needs that on. "
                "Set offload_activations to false, or activation_checkpointing to true."
            )

    def over(self, chosen: MemorySettings) -> MemorySettings:
        """What the caller gave, and `chosen` where that is "auto"."""
        given = self.activation_checkpointing, self.tiled_mlp, self.offload_activations
        checkpointing, tiled, offloading = (
            auto if own == "auto" else bool(own) for own, auto in zip(given, savings_of(chosen), strict=True)
        )
        tokens = chosen["micro_batch_tokens"] if self.micro_batch_tokens == "auto" else self.micro_batch_tokens
        checkpointing = checkpointing or self.offload_activations is True
        settings = MemorySettings(activation_checkpointing=checkpointing, micro_batch_tokens=int(tokens))
        if tiled:
            settings["tiled_mlp"] = True
        if offloading and checkpointing:
            settings["offload_activations"] = True
        return settings

    def splitter(self, chosen: MemoryChoice, device: torch.device) -> Splitter:
        """A size that the caller gave is used to the full."""
        tokens = self.over(chosen)["micro_batch_tokens"]
        target = chosen.get("target_tokens", tokens if device.type == "cuda" else 2048)
        return Splitter(tokens, min(tokens, target) if self.micro_batch_tokens == "auto" else tokens)

    def compiles(self, model: nn.Module, device: torch.device) -> bool:
        """On a CPU it gains too little, and a small model's step on a GPU waits for the host in any case."""
        if self.compile_kernels != "auto":
            return bool(self.compile_kernels)
        return device.type == "cuda" and embedding_weight(model).shape[1] >= _WIDTH_TO_COMPILE


@dataclass
class MemoryPlanner:
    """For one rank. Loads no weights."""

    config: MemoryConfig
    builder: ModelBuilder
    objective: Objective
    optimizer: OptimizerConfig
    device: torch.device
    dtype: torch.dtype
    trainer: Trainer | None

    @cached_property
    def footprint(self) -> Footprint:
        builder, trainer = self.builder, self.trainer
        trained = builder.adapter_parameters + sum(own.numel() for own in self.objective.parameters.values())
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

    def choose_now(self, max_positions: int | None) -> MemoryChoice:
        """With the weights loaded, for the Trainer's data."""
        choice = self._choose_for_data(max_positions)
        weight = embedding_weight(self.builder.base.skeleton)
        if self.device.type == "cpu" and self.dtype == torch.float32 and is_onednn_faster(weight.shape[1]):
            choice["onednn"] = True
        return choice

    def _choose_for_data(self, max_positions: int | None) -> MemoryChoice:
        if isinstance(data := datamodule_of(self.trainer), InstructionDataModule):
            self.add_images(corpus_of(data))
            return self.choose(self.free_bytes(), self.largest_example(corpus_of(data)))
        longest = min(_ASSUMED_LENGTH, max_positions or _ASSUMED_LENGTH)
        return self.choose(self.free_bytes(), self.objective.needs.rows_in_example * longest)

    def add_images(self, corpus: Corpus) -> None:
        stores = [part.store for part in corpus.parts.values()]
        if not (total := sum(store.report.image_tokens for store in stores)):
            return
        share = total / sum(int(store.column("tokens").sum()) for store in stores)
        tokens = ImageTokens(total, max(store.report.largest_image for store in stores), share)
        model = self.builder.base.skeleton
        inside = {layer for part in vision_parts(model) for layer in part.modules()}
        trained = {*self.builder.adapters, *self.builder.whole}
        is_trained = any(layer in inside for path, layer in model.named_modules() if path in trained)
        tower = TowerEstimate.of(model, tokens, self.dtype, is_trained=is_trained)
        cache = {} if has_own_memory(self.device) else {"image cache": tower.cache}
        self.footprint = replace(self.footprint, tower=tower, state=self.footprint.state | cache)

    def largest_example(self, corpus: Corpus) -> int:
        if self.objective.needs.rows_in_example == 1:
            return corpus.largest_example(shares_prefixes=False) + self.objective.added_tokens
        return corpus.largest_example(shares_prefixes=self.shares_prefixes and not self.has_mixers)

    @property
    def has_mixers(self) -> bool:
        return bool(find_mixers(text_decoder(self.builder.base.skeleton)))

    @property
    def is_packed(self) -> bool:
        runner = self.builder.runner
        return not why_never_packed(self.builder.base.skeleton) if runner is None else runner.layout == "packed"

    @property
    def shares_prefixes(self) -> bool:
        uses_dropout = self.builder.has_dropout and self.objective.uses_dropout
        has_router_loss = asks_for_router_loss(self.builder.base.skeleton)
        return self.config.share_prefixes and self.is_packed and not (uses_dropout or has_router_loss)

    def choose(self, free: float, longest: int) -> MemoryChoice:
        """The fastest settings that are safe for any batch, with `free` bytes beside the weights."""
        *faster, leanest = self._candidates(longest)
        others = (settings for settings in faster if settings != leanest)
        settings = next((settings for settings in others if self._fits(settings, free, longest)), leanest)
        model = self.builder.base.skeleton
        has_experts = bool(expert_layers(model) or other_experts(model))
        target = target_tokens(self.device, self.dtype, nf4=self.builder.is_nf4, experts=has_experts)
        return {**settings, "target_tokens": target}

    def _candidates(self, longest: int) -> Iterator[MemorySettings]:
        """From the fastest to the leanest."""
        largest = 4096 if self.device.type == "cpu" else 16384
        sizes = [largest >> halvings for halvings in range(7) if largest >> halvings >= _SMALLEST_PASS]
        for checkpointing, tokens in product((False, True), sizes):
            settings = MemorySettings(activation_checkpointing=checkpointing, micro_batch_tokens=tokens)
            yield self.config.over(settings)
        size = largest_pass(self.config.over(settings)["micro_batch_tokens"], longest)
        if size.tokens <= TILE:
            return
        settings["tiled_mlp"] = True
        yield self.config.over(settings)
        ranks = 1 if self.trainer is None else self.trainer.num_devices
        offloaded = ranks * self.footprint.student.block_inputs(size)
        if has_own_memory(self.device) and fits(offloaded, free_memory(torch.device("cpu"))):
            yield self.config.over({**settings, "offload_activations": True})

    def _fits(self, settings: MemorySettings, free: float, longest: int) -> bool:
        work = self.footprint.work(largest_pass(settings["micro_batch_tokens"], longest), savings_of(settings))
        return fits(sum(work.values()) + sum(self.footprint.state.values()), free)
