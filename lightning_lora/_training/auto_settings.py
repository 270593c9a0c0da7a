"""A module's memory footprint, and the settings that follow from it."""

from typing import Any

import torch

from lightning_lora._forward.microbatches import Splitter
from lightning_lora._memory.activations import measure_needs
from lightning_lora._memory.estimate import Footprint, enough_tokens
from lightning_lora._memory.parameter_count import base_size
from lightning_lora._models.structure import blocks, text_decoder
from lightning_lora._system.devices import free_memory
from lightning_lora._training.strategies import shards
from lightning_lora.data import InstructionDataModule

MEMORY_KEYS = ("activation_checkpointing", "micro_batch_tokens")
_ASSUMED_LENGTH = 2048


def footprint(module: Any) -> Footprint:
    """Of one rank of a LoRAModule. Loads no weights."""
    model, device, dtype = module._base.skeleton, module._planned_device, module._planned_dtype
    arguments, nf4, trainer = module._arguments, module._is_nf4, module._attached
    ranks = {path: rank for path, (rank, _) in module._sizes.items()}
    packed = module._runner.layout == "packed" if module._is_loaded else None
    student = measure_needs(model, ranks, arguments["dropout"], dtype, device, nf4=nf4, packed=packed)
    weights = {"base": base_size(model, dtype, to_quantize=nf4)[1]}
    ranks_in_all = 1 if trainer is None else trainer.num_devices * trainer.num_nodes
    if trainer is not None and shards(trainer.strategy):
        whole = sum(
            p.numel() for p in {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
        )
        spread = weights["base"] - whole * dtype.itemsize
        weights["base"] += spread // ranks_in_all + 2 * spread // len(blocks(text_decoder(model))) - spread
    trained = module._adapter_parameters + (0 if module.projection is None else module.projection.numel())
    weights["adapters"] = 4 * trained
    # Several ranks sum their gradients in a flat copy, and DDP has buckets of its own.
    state = {"gradients": 4 * trained * (1 if ranks_in_all == 1 else 3)}
    state["optimizer"] = trained * (8 if arguments["optimizer"] == "adamw" else 2)
    if module._teaching is None:
        return Footprint(device, weights, state, student)
    frozen, mix = module._teaching.teacher, module._teaching.mix
    teacher = measure_needs(frozen.skeleton, {}, 0, dtype, device, nf4=bool(frozen.quantize))
    layers = min(student.layers, teacher.layers) * (bool(mix.hidden_weight) + 1.5 * bool(mix.attention_weight))
    weights["teacher"] = frozen.weight_bytes(dtype)
    return Footprint(device, weights, state, student, teacher, layers * (student.state + teacher.state))


def free_for_one_rank(device: torch.device, trainer: Any) -> int:
    return free_memory(device) // (trainer.num_devices if trainer is not None and device.type == "cpu" else 1)


def choose_settings(module: Any) -> dict[str, Any]:
    """With the weights loaded."""
    asked = {name: module._arguments[name] for name in MEMORY_KEYS}
    if "auto" not in asked.values():
        return asked
    data: Any = getattr(module._attached, "datamodule", None)
    known = isinstance(data, InstructionDataModule)
    longest = data.describe()["longest"] if known else min(_ASSUMED_LENGTH, module.max_positions or _ASSUMED_LENGTH)
    return footprint(module).choose(free_for_one_rank(module._planned_device, module._attached), longest, **asked)


def splitter_for(module: Any, tokens: int, may_share: bool) -> Splitter:
    """A size that the user gave is used to the full."""
    auto = module._arguments["micro_batch_tokens"] == "auto"
    enough = min(tokens, enough_tokens(module._planned_device)) if auto else tokens
    return Splitter(tokens, enough, may_share and module._arguments["share_prefixes"])
