"""Measure time, peak memory and validation loss in the same way for every contender."""

import json
import os
import time
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from benchmarks.speed.job import NO_LOSS, Example, Job, Measurement, Settings, supervised
from lightning_lora._system.devices import peak_memory

_POSITIONS_AT_ONCE = 256  # small enough that validation does not raise the peak memory


class Meter:
    """Times each optimizer step of this process, and by default ends the process after the last."""

    model: nn.Module  # maps token ids to logits; the contender sets it

    def __init__(self, job: Job, *, ends_process: bool = True) -> None:
        self._job, self._device, self._ends_process = job, torch.device(job.device), ends_process
        self.used: Settings = dict(job.settings)  # a contender that resolves settings itself overwrites this
        self._labels: list[Tensor] = []
        self._ends: list[tuple[float, float]] = []
        self._first_step_seconds = 0.0
        register_optimizer_step_post_hook(self._step_ended)

    def saw(self, labels: Tensor) -> None:
        """Record a training batch's labels, to be checked after timing ends."""
        self._labels.append(labels)

    def _step_ended(self, optimizer: Optimizer, *_: object) -> None:
        step = len(self._ends) + 1
        is_timed, is_last = step > self._job.untimed_steps, step == self._job.steps
        if self._device.type != "cpu" and (is_last or not is_timed):  # no sync between timed steps
            torch.accelerator.synchronize()
        self._ends.append((time.perf_counter(), time.process_time()))
        if step == 1:
            self._first_step_seconds = time.time() - self._job.started
        if is_last:
            self._job.result_file.write_text(json.dumps(self._result(optimizer)))
            if self._ends_process:
                os._exit(0)

    def _result(self, optimizer: Optimizer) -> Measurement:
        peak = peak_memory(self._device)
        seen = [label for labels in self._labels for label in supervised(labels.flatten().tolist())]
        wanted = [label for example in self._job.examples["train"] for label in supervised(example["labels"])]
        in_order = sorted if self._job.pairs else list  # a tool may put a micro-batch's chosen rows first
        if in_order(seen) != in_order(wanted):
            raise RuntimeError("The contender did not train on the benchmark's tokens, in their order.")
        walls, cpus = zip(*self._ends[self._job.untimed_steps - 1 :], strict=True)
        self.model.eval()
        val = self._job.examples["val"]
        return {
            "seconds": walls[-1] - walls[0],
            "cpu_seconds": cpus[-1] - cpus[0],
            "step_seconds": [end - start for start, end in pairwise(walls)],
            "first_step_seconds": self._first_step_seconds,
            "peak_memory_bytes": peak,
            "peak_reserved_bytes": torch.cuda.max_memory_reserved() if self._device.type == "cuda" else peak,
            "val_loss": validation_loss(self.model, val, self._device) if self._job.validates else None,
            "trainable_parameters": sum(p.numel() for p in self.model.parameters() if p.requires_grad),
            "used": self.used | {"fused_optimizer": bool(optimizer.defaults.get("fused"))},
        }


@torch.no_grad()
def validation_loss(model: nn.Module, examples: list[Example], device: torch.device) -> float:
    """The mean over all supervised tokens, from the full logits of one row at a time."""
    total, count = 0.0, 0
    for example in examples:
        output = model(torch.tensor([example["input_ids"]], device=device))
        logits = getattr(output, "logits", output)[0, :-1]  # (length - 1, vocabulary)
        targets = torch.tensor(example["labels"][1:], device=device)
        for scores, wanted in zip(logits.split(_POSITIONS_AT_ONCE), targets.split(_POSITIONS_AT_ONCE), strict=True):
            total += nn.functional.cross_entropy(scores.float(), wanted, ignore_index=NO_LOSS, reduction="sum").item()
        count += int((targets != NO_LOSS).sum())
    return total / count
