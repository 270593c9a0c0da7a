"""Measuring where a training step's time goes."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning import Callback, LightningModule, Trainer
from torch.utils.hooks import RemovableHandle

from lightning_lora._models.structure import blocks
from lightning_lora._profiling.report import summarize, table, trace
from lightning_lora._profiling.timeline import CudaClock, HostClock, PhaseListener, Timeline, watch_layer
from lightning_lora._system.devices import peak_memory
from lightning_lora._system.files import check_writable, to_path, write_text
from lightning_lora._system.lightning_internals import profiler_of, set_profiler
from lightning_lora._system.logging import tolerating_failed_write
from lightning_lora._system.types import Json
from lightning_lora.errors import check_number


class PhaseProfiler(Callback):
    """Times each phase of a step, and each layer's forward and backward pass.

    Args:
        dirpath: A folder for `profile.json` and `trace.json`. Default: write nothing.
        report_interval: Print a table every this many steps; 0 for never.
        layers: Whether to time each layer too. Default: yes, except on CUDA, where that rules out CUDA graphs.
        clock: Gives the time in seconds. Default: the host's clock, or CUDA events.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        *,
        report_interval: int = 50,
        layers: bool | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        check_number("report_interval", report_interval, at_least=0, whole=True)
        self.dirpath = None if dirpath is None else to_path(dirpath)
        self.report_interval, self.layers, self._clock = report_interval, layers, clock
        self._timeline = Timeline(HostClock(clock))
        self._listener: PhaseListener | None = None  # only while training
        self._hooks: dict[str, list[RemovableHandle]] = {}  # by layer
        self._device = torch.device("cpu")
        self._tokens = self._step_tokens = self._last_step = 0

    def report(self) -> Json:
        """Statistics of this rank's finished steps."""
        if self._listener:
            self._timeline.flush(wait=True)
        return summarize(self._timeline, list(self._hooks), self._tokens, peak_memory(self._device))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time your own code. Its time is subtracted from the enclosing phase."""
        timeline = self._timeline
        timeline.enter(name)
        try:
            yield
        finally:
            timeline.leave()
            if not self._listener:  # outside a fit, each use counts as a step
                timeline.flush(step_ends=True, wait=True)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.dirpath is not None and stage == "fit":
            check_writable(self.dirpath)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._device = trainer.strategy.root_device
        uses_events = self._device.type == "cuda" and not self._clock
        self._timeline = Timeline(CudaClock(self._device) if uses_events else HostClock(self._clock))
        self._listener = PhaseListener(self._timeline, profiler_of(trainer))
        set_profiler(trainer, self._listener)
        times_layers = self._device.type != "cuda" if self.layers is None else self.layers
        layers = blocks(pl_module) if times_layers else {}
        self._hooks = {name: watch_layer(name, layer, self._timeline) for name, layer in layers.items()}
        self._tokens = self._step_tokens = 0
        self._last_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        self._step_tokens += _count_tokens(batch)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        if trainer.global_step == self._last_step:
            return
        self._last_step = trainer.global_step
        self._tokens += self._step_tokens
        self._step_tokens = 0
        self._timeline.flush(step_ends=True)
        if self.report_interval and trainer.global_step % self.report_interval == 0:
            pl_module.print(table(self.report()))
            self._write(trainer)

    def on_validation_start(self, *_: object) -> None:
        if self._listener:
            self._listener.set_validating(True)

    def on_validation_end(self, *_: object) -> None:
        if self._listener:
            self._listener.set_validating(False)

    def on_train_end(self, trainer: Trainer, *_: object) -> None:
        if not self._listener:
            return
        self._timeline.finish()
        set_profiler(trainer, self._listener.inner)
        self._listener = None
        for handles in self._hooks.values():
            while handles:
                handles.pop().remove()
        self._write(trainer)

    def on_exception(self, trainer: Trainer, *_: object) -> None:
        self.on_train_end(trainer)

    def _write(self, trainer: Trainer) -> None:
        if self.dirpath is not None:
            rank = trainer.global_rank
            suffix = f"-rank{rank}.json" if rank else ".json"
            with tolerating_failed_write(self.dirpath):
                write_text(self.dirpath / f"profile{suffix}", json.dumps(self.report(), indent=2))
                write_text(self.dirpath / f"trace{suffix}", json.dumps(trace(self._timeline, rank)))


def _count_tokens(batch: object) -> int:
    """Padding is left out only where counting it needs no wait for a GPU."""
    if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), torch.Tensor):
        return 0
    mask = batch.get("attention_mask")
    return int(mask.count_nonzero()) if isinstance(mask, torch.Tensor) and mask.is_cpu else ids.numel()
