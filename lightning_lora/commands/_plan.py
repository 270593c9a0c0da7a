"""The memory that a run would need, found without its weights."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any, NamedTuple, Self

import psutil
import torch
from lightning import Trainer

from lightning_lora._chat.image_turns import PHOTOS
from lightning_lora._forward.batch import Batch, supervised_tokens
from lightning_lora._forward.kernels.tiling import TILE
from lightning_lora._forward.microbatches import Splitter
from lightning_lora._forward.packing import shared_prefixes
from lightning_lora._forward.photo_rows import BatchPhotos
from lightning_lora._memory.estimate import PassSize, fits, largest_pass
from lightning_lora._objectives.router import asks_for_router_loss
from lightning_lora._system.devices import dtype_name
from lightning_lora._system.types import Json
from lightning_lora._training.auto_settings import MemoryPlanner, savings_of
from lightning_lora._training.engine import engine_of
from lightning_lora._training.serving import ways_of_serving
from lightning_lora._training.strategies import accept_strategy, shards
from lightning_lora.commands._run_settings import ModuleSettings, defaults_of, split_arguments
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._module import prepare_for
from lightning_lora.data._readers.entries import with_streams
from lightning_lora.errors import UserError, check_number
from lightning_lora.module import LoRAModule

_BATCHES_TRIED = 2000
_UNREAD: Any = [{"text": "."}]  # without data, the data module only checks and holds its settings
# What a process takes on beyond its imports and tensors: kernels, thread pools, the tokenizer and the report.
_RUNTIME = {"cpu": 70e6, "cuda": 70e6, "mps": 100e6}
_USUAL_LENGTH = 2048  # of the longest row, where there is no data to measure
_BITSANDBYTES = 60e6


def plan(
    base: str | None,
    train: Any = None,
    *,
    trainer: Trainer | None = None,
    memory_bytes: int | None = None,
    **arguments: Any,
) -> Json:
    """The peak memory of one rank, by part, and the ways of serving the run, as JSON-ready data.

    `arguments` are those of LoRAModule and InstructionDataModule. `trainer` gives the device, the precision, the
    strategy and the run's length. `memory_bytes` stands in for the memory that the device has free now.
    """
    if isinstance(base, torch.nn.Module):
        raise UserError("plan takes a hub id or a folder. A loaded model has taken its memory already.")
    model, data = split_arguments({"base": base, "train": train} | arguments, "plan")
    for split in data.keys() & {"train", "val", "test"}:
        data[split] = with_streams(data[split], {})  # each attempt reads the data again
    settings = ModuleSettings(model=defaults_of(LoRAModule) | model, data=defaults_of(InstructionDataModule) | data)
    return plan_run(settings, trainer, memory_bytes)


class _Process(NamedTuple):
    resident: int
    has_bitsandbytes: bool

    @classmethod
    def now(cls) -> Self:
        return cls(psutil.Process().memory_info().rss, "bitsandbytes" in sys.modules)


def _build(settings: ModuleSettings, changes: Json) -> tuple[LoRAModule, InstructionDataModule]:
    if changes.keys() - settings.model.keys() - settings.data.keys():
        raise UserError("The subclass does not take this argument.")
    model = settings.model | {name: value for name, value in changes.items() if name in settings.model}
    data = settings.data | {name: value for name, value in changes.items() if name in settings.data}
    if data.get("train", ...) is None and "val" in data:
        data["val"] = _UNREAD
    return settings.model_class(**model), settings.data_class(**data)


def plan_run(settings: ModuleSettings, trainer: Trainer | None, memory_bytes: int | None) -> Json:
    if memory_bytes is not None:
        check_number("memory_bytes", memory_bytes, above=0)
    if trainer is not None and not shards(trainer.strategy):
        accept_strategy(trainer.strategy)

    process = cache(_Process.now)  # each attempt makes this process grow, and the run would make only one

    def attempt(**changes: object) -> Json:
        with torch.random.fork_rng(devices=[]):
            module, data = _build(settings, changes)
        module.trainer = trainer
        return _estimate(module, data, memory_bytes, process, with_serving=not changes)

    found = attempt()
    found["advice"] = found["advice_peak_memory_bytes"] = None
    changes: Json = {}
    for name, value in [] if found["fits"] else _savings(found):
        try:
            trial = attempt(**changes | {name: value})
        except UserError:  # as where no row is that short
            continue
        changes[name] = value
        if trial["fits"]:
            return found | {"advice": changes, "advice_peak_memory_bytes": trial["peak_memory_bytes"]}
    return found


def _savings(found: Json) -> Iterator[tuple[str, object]]:
    """From those that cost only time to those that change what is learned."""
    if found["micro_batch_tokens"] > 512:
        yield "micro_batch_tokens", 512
    if not found["activation_checkpointing"]:
        yield "activation_checkpointing", True
    if found["longest"] > TILE and not found.get("tiled_mlp"):
        yield "tiled_mlp", True
    if "teacher" in found["parts"]:
        yield "teacher_quantize", "nf4"
    if not found["nf4"]:
        yield "quantize", "nf4"
    for length in (8192, 4096, 2048, 1024, 512, 256):
        if length < found["longest"]:
            yield "max_length", length


def _estimate(
    module: LoRAModule,
    data: InstructionDataModule,
    memory: int | None,
    process: Callable[[], _Process],
    *,
    with_serving: bool,
) -> Json:
    planner = engine_of(module).memory_planner()
    planner.objective.check_batch_size(data.batch_size)
    corpus = None
    if data.train is None:
        length = data.max_length or _USUAL_LENGTH
        longest_row = min(length, module.max_positions or length)
        longest = planner.objective.needs.rows_in_example * longest_row + planner.objective.added_tokens
    else:
        corpus = prepare_for(data, module)
        longest_row = corpus.describe()["longest"]
        longest = planner.largest_example(corpus)
        planner.add_images(corpus)
    serving = ways_of_serving(engine_of(module), corpus) if with_serving else None

    footprint, builder, device = planner.footprint, planner.builder, planner.device
    runtime, held = _RUNTIME.get(device.type, 0), 0
    if device.type == "cpu":
        held = process().resident
        uses_bitsandbytes = (
            builder.is_nf4 or module.hparams.get("teacher_quantize") or planner.optimizer.name != "adamw"
        )
        if uses_bitsandbytes and not process().has_bitsandbytes:
            runtime += _BITSANDBYTES
    available = memory or held + planner.free_bytes()
    fixed = footprint.weights | {"runtime": held + int(runtime)}
    free = available - sum(fixed.values())

    choice = planner.choose(free, longest)
    settings = planner.config.over(choice)
    trims = not asks_for_router_loss(builder.base.skeleton)
    splitter = replace(planner.config.splitter(choice, device), has_mixers=planner.has_mixers, trim=trims)
    if not planner.is_packed:
        splitter = replace(splitter, layout="padded")
    works = (
        footprint.work(size, savings_of(settings), training=training)
        for size, training in _passes(data, splitter, planner, longest)
    )
    work = max(works, key=lambda parts: sum(parts.values()))
    work |= planner.objective.memory_to_prepare(data.batch_size, longest_row, device, planner.dtype)
    parts = footprint.weights | footprint.state | work | fixed
    return {
        "peak_memory_bytes": sum(parts.values()),
        "available_bytes": available,
        "fits": fits(sum(work.values()) + sum(footprint.state.values()), free),
        "parts": parts,
        **settings,
        "target_tokens": splitter.target_tokens,
        "device": module.gpu_name or device.type,
        "dtype": dtype_name(planner.dtype),
        "nf4": builder.is_nf4,
        "longest": longest_row,
        "from_data": data.train is not None,
        "serving": serving,
    }


def _passes(
    data: InstructionDataModule, splitter: Splitter, planner: MemoryPlanner, longest: int
) -> Iterator[tuple[PassSize, bool]]:
    """Those that the run would make, each with whether it trains. Without data, every row is as long as it may be."""
    share, trainer = planner.shares_prefixes, planner.trainer
    if data.train is None:
        rows = min(data.batch_size, max(1, splitter.target_tokens // longest))
        yield largest_pass(rows * longest, longest), True
        return
    loader = data.train_dataloader()
    batches = len(loader)
    if trainer is not None and trainer.max_steps > 0:
        batches = min(batches, trainer.max_steps * trainer.accumulate_grad_batches * trainer.num_devices)
    for batch in islice(loader, min(batches, _BATCHES_TRIED)):
        packed = Batch(batch)
        if isinstance(photos := packed.inputs.get(PHOTOS), BatchPhotos):  # other images, no shared prefix
            packed = packed.with_rows(list(map(photos.keyed, packed.all_rows)))
        largest = planner.objective.largest_rows(packed.rows, splitter, share=share)
        for one_pass in splitter.split(largest, share=share):
            lengths = [len(row.ids) for row in one_pass]
            shared = sum(shared_prefixes(one_pass, share=share and not splitter.has_mixers))
            tokens = len(lengths) * max(lengths) if splitter.layout == "padded" else sum(lengths) - shared
            yield PassSize(tokens, shared, supervised_tokens(one_pass), max(lengths)), True
    if batches > _BATCHES_TRIED:  # the longest row may be in a batch that was not tried
        yield largest_pass(longest, longest), True
    else:  # a validation pass
        yield largest_pass(splitter.target_tokens, longest), False
