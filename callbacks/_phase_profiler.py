"""Where a training step's time goes."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from lightning_lora._models.structure import blocks
from lightning_lora._profiling.clocks import CudaClock, HostClock
from lightning_lora._profiling.layers import watch_layers
from lightning_lora._profiling.report import summarize, table, trace
from lightning_lora._profiling.tap import Tap
from lightning_lora._profiling.timeline import Timeline
from lightning_lora._system.devices import peak_memory
from lightning_lora._system.files import check_writable, to_path, write_text
from lightning_lora.errors import check_number


class PhaseProfiler(Callback):
    """Times each phase of a step, and each layer's forward and backward pass.

    Args:
        dirpath: A folder for `profile.json` and `trace.json`, which Perfetto opens. Default: write nothing.
        report_interval: Print a table every so many steps; 0 for never.
        layers: Whether to time each layer too.
        clock: A function that gives the time in seconds. Default: the host's clock, or events on CUDA.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        *,
        report_interval: int = 50,
        layers: bool = True,
        clock: Callable[[], float] | None = None,
    ) -> None:
        check_number("report_interval", report_interval, at_least=0, whole=True)
        self.dirpath = None if dirpath is None else to_path(dirpath)
        self.report_interval, self.layers, self._clock = report_interval, layers, clock
        self._timeline = Timeline(HostClock(clock) if clock else HostClock())
        self._tap: Tap | None = None
        self._hooks: list[Any] = []
        self._layer_names: list[str] = []
        self._device = torch.device("cpu")
        self._tokens = self._step_tokens = self._seen_step = 0

    def report(self) -> dict[str, Any]:
        """The steps that have ended on this rank, as JSON-ready data."""
        if self._tap is not None:
            self._timeline.cut(wait=True)
        return summarize(self._timeline, self._layer_names, self._tokens, peak_memory(self._device))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time your own code as a phase. Its time is taken out of the phase around it."""
        timeline = self._timeline
        timeline.enter(name)
        try:
            yield
        finally:
            timeline.leave()
            if self._tap is None:  # outside a fit, each use stands for a step
                timeline.cut(step_ends=True, wait=True)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.dirpath is not None and stage == "fit":
            check_writable(self.dirpath)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._device = trainer.strategy.root_device
        default = CudaClock(self._device) if self._device.type == "cuda" else HostClock()
        self._timeline = Timeline(HostClock(self._clock) if self._clock else default)
        self._tap = trainer.profiler = Tap(self._timeline, trainer.profiler)  # type: ignore[attr-defined]
        layers = blocks(pl_module) if self.layers else {}
        self._layer_names, self._hooks = list(layers), watch_layers(layers, self._timeline)
        self._tokens, self._step_tokens, self._seen_step = 0, 0, trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step_tokens += _count_tokens(batch)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == self._seen_step:
            return
        self._seen_step = trainer.global_step
        self._tokens, self._step_tokens = self._tokens + self._step_tokens, 0
        self._timeline.cut(step_ends=True)
        if self.report_interval and trainer.global_step % self.report_interval == 0:
            pl_module.print(table(self.report()))
            self._write(trainer)

    def on_validation_start(self, *_: Any) -> None:
        if self._tap is not None:
            self._tap.set_validating(True)

    def on_validation_end(self, *_: Any) -> None:
        if self._tap is not None:
            self._tap.set_validating(False)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        if self._tap is None:
            return
        self._timeline.finish()
        trainer.profiler, self._tap = self._tap.inner, None  # type: ignore[attr-defined]
        while self._hooks:
            self._hooks.pop().remove()
        self._write(trainer)

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self.on_train_end(trainer)

    def _write(self, trainer: Trainer) -> None:
        if self.dirpath is not None:
            suffix = f"-rank{trainer.global_rank}" if trainer.global_rank else ""
            write_text(self.dirpath / f"profile{suffix}.json", json.dumps(self.report(), indent=2))
            write_text(self.dirpath / f"trace{suffix}.json", json.dumps(trace(self._timeline, trainer.global_rank)))


def _count_tokens(batch: Any) -> int:
    """A padded batch's real tokens are counted only where that costs no wait for a GPU."""
    if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), torch.Tensor):
        return 0
    mask = batch.get("attention_mask")
    return int(mask.count_nonzero()) if isinstance(mask, torch.Tensor) and mask.is_cpu else ids.numel()
