"""What the preference objectives share: each answer's log-probability, under the model and under its reference."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import ClassVar

import numpy as np
import torch
from torch import nn

from lightning_lora._config import RunConfig
from lightning_lora._forward.batch import Batch, Row, to_device
from lightning_lora._forward.runner import Runner
from lightning_lora._memory.estimate import Footprint
from lightning_lora._objectives.base import Forward, Objective, Student
from lightning_lora._objectives.preference.config import PreferenceConfig
from lightning_lora._objectives.preference.losses import Answers
from lightning_lora._objectives.preference.reference import Reference, Score
from lightning_lora._objectives.preference.scoring import row_sums, score_rows
from lightning_lora._system.types import Checkpoint, Json

_SCORING_GROWTH = 4  # times the tokens of a training pass


class PreferenceObjective(Objective):
    settings: ClassVar[tuple[str, ...]] = ("beta", "label_smoothing", "sft_weight")
    default_lr = 2e-5
    default_beta: ClassVar[float] = 0.1
    uses_dropout = False  # its noise would pass for a reward
    has_reference = True
    leading_metrics = MappingProxyType(
        {"loss": "validation loss", "reward_accuracy": "reward accuracy", "reward_margin": "margin"}
    )

    def __init__(self, config: RunConfig, student: Student) -> None:
        if config.beta is None:
            config = replace(config, beta=self.default_beta)
        super().__init__(config, student)
        self.weights = config.section(PreferenceConfig, has_reference=self.has_reference)
        self.reference = Reference() if self.has_reference else None
        self._reference_log_probs: dict[int, float] | None = None  # of the batch; None until the model has changed

    def prepare(self, batch: Batch, forward: Forward) -> Batch:
        self._reference_log_probs = None
        if self.reference is not None and not self.reference.equals(forward.model):
            with forward.phase("reference"):
                self._reference_log_probs = self.reference.log_probs(forward.model, batch.rows, self._scorer(forward))
        return batch

    def _scorer(self, forward: Forward) -> Score:
        """A pass without a gradient keeps no activations, so it can be as large as the memory plan allows."""
        target = min(forward.splitter.max_tokens, _SCORING_GROWTH * forward.splitter.target_tokens)
        splitter = replace(forward.splitter, target_tokens=target)
        return partial(score_rows, forward.model, forward.runner, splitter, share=forward.shares_prefixes)

    def _answers(self, forward: Forward, rows: Sequence[Row]) -> tuple[list[Row], Answers]:
        """The rows of the pass that have an answer, and their values."""
        log_probs = row_sums(forward.scores(rows).log_probs, rows)
        if not all(len(row.supervised) for row in rows):  # only a pass with nothing to learn has such a row
            rows, log_probs = [], log_probs[:0]

        def send(values: list[float]) -> torch.Tensor:
            return to_device(np.array(values, np.float32), forward.device)

        if self.reference is None:
            reference = torch.zeros_like(log_probs)
        elif self._reference_log_probs is None:
            reference = log_probs.detach()
            self.reference.remember(rows, reference.tolist())
        else:
            reference = send([self._reference_log_probs[row.index] for row in rows])
        return list(rows), Answers(log_probs, reference, send([len(row.supervised) for row in rows]))

    def describe(self) -> Json:
        return {"objective": self.config.objective, "beta": self.config.beta}

    def load(self, runner: Runner, device: torch.device, dtype: torch.dtype) -> None:
        if self.reference is not None:
            self.reference.use_arithmetic(f"{device.type} {dtype}")

    def start_from(self, model: nn.Module) -> None:
        if self.reference is not None:
            self.reference.start_from(model)

    def synchronize(self, world_size: int) -> None:
        if self.reference is not None:
            self.reference.synchronize(world_size)

    def add_memory(self, footprint: Footprint, dtype: torch.dtype) -> Footprint:
        if self.reference is None:
            return footprint
        return replace(footprint, weights=footprint.weights | {"reference": footprint.weights["adapters"]})

    def state_dict(self) -> Checkpoint:
        return {} if self.reference is None else self.reference.state_dict()

    def load_state_dict(self, state: Checkpoint, *, resuming: bool) -> None:
        if self.reference is not None and state:
            self.reference.load_state_dict(state, resuming=resuming)
