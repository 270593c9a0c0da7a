"""The memory that a run would need, found without its weights."""

import inspect
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

import psutil
import torch
from lightning import Trainer

from lightning_lora._forward.batch import Rows
from lightning_lora._forward.microbatches import Splitter
from lightning_lora._memory.estimate import Pass, fits, fullest_pass
from lightning_lora._models.structure import is_stochastic
from lightning_lora._system.devices import dtype_name
from lightning_lora._training.auto_settings import MEMORY_KEYS, footprint, free_for_one_rank, splitter_for
from lightning_lora._training.strategies import accept_strategy, shards
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError, check_number
from lightning_lora.module import LoRAModule

_BATCHES_TRIED = 2000
_UNREAD: Any = [{"text": "."}]  # without data, the data module only checks and holds its settings
# What a process takes on beyond its imports and tensors: kernels, thread pools, the tokenizer and the report.
_RUNTIME = {"cpu": 70e6, "cuda": 70e6, "mps": 100e6}
_BITSANDBYTES = 60e6


def plan(
    base: str, train: Any = None, *, trainer: Trainer | None = None, memory_bytes: int | None = None, **arguments: Any
) -> dict[str, Any]:
    """The peak memory of one rank, by part, as JSON-ready data.

    `arguments` are those of LoRAModule and InstructionDataModule. `trainer` gives the device, the precision, the
    strategy and the run's length. `memory_bytes` stands in for the memory that the device has free now.
    """
    if isinstance(base, torch.nn.Module):
        raise UserError("plan takes a hub id or a folder. A loaded model has taken its memory already.")
    if memory_bytes is not None:
        check_number("memory_bytes", memory_bytes, above=0)
    for_data = set(inspect.signature(InstructionDataModule).parameters)
    if unknown := arguments.keys() - for_data - set(inspect.signature(LoRAModule).parameters):
        raise UserError(f"plan has no argument {', '.join(sorted(unknown))}.")
    if trainer is not None and not shards(trainer.strategy):
        accept_strategy(trainer.strategy)

    def attempt(**changes: Any) -> dict[str, Any]:
        given = arguments | changes
        with torch.random.fork_rng(devices=[]):
            module = LoRAModule(base, **{k: v for k, v in given.items() if k not in for_data or k == "tokenizer"})
        module.trainer = trainer
        options = {k: v for k, v in given.items() if k in for_data}
        data = InstructionDataModule(train, **options | ({"val": _UNREAD} if train is None else {}))
        return _estimate(module, data, trainer, memory_bytes)

    found = attempt()
    found["advice"] = found["advice_peak_memory_bytes"] = None
    changes: dict[str, Any] = {}
    for name, value in [] if found["fits"] else _savings(found):
        try:
            trial = attempt(**changes | {name: value})
        except UserError:  # as where no row is that short
            continue
        changes[name] = value
        if trial["fits"]:
            return found | {"advice": changes, "advice_peak_memory_bytes": trial["peak_memory_bytes"]}
    return found


def _savings(found: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """From those that cost only time to those that change what is learned."""
    if found["micro_batch_tokens"] > 512:
        yield "micro_batch_tokens", 512
    if not found["activation_checkpointing"]:
        yield "activation_checkpointing", True
    if "teacher" in found["parts"]:
        yield "teacher_quantize", "nf4"
    if not found["nf4"]:
        yield "quantize", "nf4"
    for length in (8192, 4096, 2048, 1024, 512, 256):
        if length < found["longest"]:
            yield "max_length", length


def _estimate(module: LoRAModule, data: InstructionDataModule, trainer: Any, memory: int | None) -> dict[str, Any]:
    needs, summary = footprint(module), module.summary()
    if data.train is None:
        longest = min(data.max_length, module.max_positions or data.max_length)
    else:
        longest = data.prepare_for(module).describe()["longest"]
    device = needs.device
    held = psutil.Process().memory_info().rss if device.type == "cpu" else 0
    available = memory or held + free_for_one_rank(device, trainer)
    quantizes = summary["nf4"] or module.hparams["teacher_quantize"] or module.hparams["optimizer"] != "adamw"
    imports = _BITSANDBYTES if held and quantizes and "bitsandbytes" not in sys.modules else 0
    fixed = needs.weights | {"runtime": held + int(_RUNTIME.get(device.type, 0) + imports)}
    free = available - sum(fixed.values())
    settings = needs.choose(free, longest, **{name: module.hparams[name] for name in MEMORY_KEYS})
    stochastic = module.hparams["dropout"] > 0 or is_stochastic(module._base.skeleton)
    splitter = splitter_for(module, settings["micro_batch_tokens"], not stochastic)
    work = max(
        (
            needs.work(part, checkpointing=settings["activation_checkpointing"], training=training)
            for part, training in _passes(data, splitter, longest, trainer)
        ),
        key=lambda parts: sum(parts.values()),
    )
    parts = needs.weights | needs.state | work | fixed
    return {
        "peak_memory_bytes": sum(parts.values()),
        "available_bytes": available,
        "fits": fits(sum(work.values()) + sum(needs.state.values()), free),
        "parts": parts,
        **settings,
        "device": module.gpu_name or device.type,
        "dtype": dtype_name(module._planned_dtype),
        "nf4": summary["nf4"],
        "longest": longest,
        "from_data": data.train is not None,
    }


def _passes(data: InstructionDataModule, splitter: Splitter, longest: int, trainer: Any) -> Iterator[tuple[Pass, bool]]:
    """Those that the run would make, each with whether it trains. Without data, every row is as long as it may be."""
    if data.train is None:
        yield fullest_pass(min(data.batch_size, max(1, splitter.enough // longest)) * longest, longest), True
        return
    loader, limited = data.train_dataloader(), trainer is not None and trainer.max_steps > 0
    batches = (
        min(len(loader), trainer.max_steps * trainer.accumulate_grad_batches * trainer.num_devices)
        if limited
        else len(loader)
    )
    for batch in islice(loader, min(batches, _BATCHES_TRIED)):
        for rows in splitter.split(Rows(batch).learnable):
            lengths, shared = [len(row.ids) for row in rows], sum(splitter.prefixes(rows))
            yield Pass(sum(lengths) - shared, shared, sum(len(row.scored) for row in rows), max(lengths)), True
    yield fullest_pass(longest if batches > _BATCHES_TRIED else splitter.enough, longest), batches > _BATCHES_TRIED
