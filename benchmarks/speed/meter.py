"""The one clock, memory gauge and validation loss for every contender."""

import json
import os
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.speed.job import NO_LOSS, Example, Job, supervised
from lightning_lora._devices import peak_memory


class Meter:
    """Times each optimizer step of this process, and ends the process after the last, before anything is saved."""

    model: nn.Module  # from ids to logits; the contender sets it

    def __init__(self, job: Job) -> None:
        self._job, self._device = job, torch.device(job.device)
        self._labels: list[Tensor] = []
        self._ends: list[tuple[float, float]] = []
        self._first_step_seconds = 0.0
        register_optimizer_step_post_hook(self._step_ended)

    def saw(self, labels: Tensor) -> None:
        """The labels of a training batch, to be checked once the clock has stopped."""
        self._labels.append(labels)

    def _step_ended(self, *_: Any) -> None:
        is_first, is_last = not self._ends, len(self._ends) + 1 == self._job.steps
        if self._device.type != "cpu" and (is_first or is_last):  # in between, the host may run ahead
            torch.accelerator.synchronize()
        self._ends.append((time.perf_counter(), time.process_time()))
        if is_first:
            self._first_step_seconds = time.time() - self._job.started
        if is_last:
            self._job.result_file.write_text(json.dumps(self._result()))
            os._exit(0)

    def _result(self) -> dict[str, Any]:
        peak = peak_memory(self._device)
        seen = [label for labels in self._labels for label in supervised(labels.flatten().tolist())]
        if seen != [label for example in self._job.examples["train"] for label in supervised(example["labels"])]:
            raise RuntimeError("The contender did not train on the benchmark's tokens, in their order.")
        walls, cpus = zip(*self._ends, strict=True)
        self.model.eval()
        return {
            "seconds": walls[-1] - walls[0],
            "cpu_seconds": cpus[-1] - cpus[0],
            "step_seconds": [end - start for start, end in pairwise(walls)],
            "first_step_seconds": self._first_step_seconds,
            "peak_memory_bytes": peak,
            "val_loss": validation_loss(self.model, self._job.examples["val"], self._device),
            "trainable_parameters": sum(p.numel() for p in self.model.parameters() if p.requires_grad),
        }


@torch.no_grad()
def validation_loss(model: Callable[[Tensor], Any], examples: list[Example], device: torch.device) -> float:
    """The mean over all supervised tokens, from the full logits of one row at a time."""
    total, count = 0.0, 0
    for example in examples:
        output = model(torch.tensor([example["input_ids"]], device=device))
        logits = getattr(output, "logits", output)[0, :-1].float()  # (length - 1, vocabulary)
        targets = torch.tensor(example["labels"][1:], device=device)
        total += nn.functional.cross_entropy(logits, targets, ignore_index=NO_LOSS, reduction="sum").item()
        count += int((targets != NO_LOSS).sum())
    return total / count
