"""One benchmark run. LitGPT's environment imports this too, so it may use only the standard library."""

import json
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NotRequired, Self, TypedDict

RANK, ALPHA, LR, ROWS_A_STEP, CLIP, NO_LOSS = 16, 32, 2e-4, 8, 1.0, -100
UNSLOTH = Path(sys.prefix, "unsloth")  # where `make bench` installs it, with the TRL that it needs

Settings = dict[str, object]


class Example(TypedDict):
    input_ids: list[int]
    labels: list[int]  # aligned with the ids


class Measurement(TypedDict):
    """The result of a run. Durations cover the timed steps, except `first_step_seconds`."""

    seconds: float
    cpu_seconds: float
    step_seconds: list[float]
    first_step_seconds: float
    peak_memory_bytes: int  # up to the last step
    peak_reserved_bytes: int  # on CUDA, with what torch's allocator and the CUDA graphs keep
    val_loss: float | None  # None in a repeat, which would find the same
    trainable_parameters: int
    used: Settings  # the settings that the contender actually used
    # Ours only, from summary.json:
    execution: NotRequired[dict[str, object]]
    skipped_steps: NotRequired[int]
    fit_peak_memory_bytes: NotRequired[int]
    decoded_tokens_per_second: NotRequired[dict[str, float]]  # by the number of prompts


@dataclass
class Job:
    model: str  # a folder
    rows_file: str  # the training rows in the dataset's own format, in order
    examples_file: str  # the same rows tokenized, and the validation rows
    chat_template: str | None
    steps: int
    untimed_steps: int  # the first steps, which are warmup
    nf4: bool
    device: str
    dtype: str
    settings: Settings  # specific to the contender
    scratch: str
    started: float  # `time.time()` just before the process started
    validates: bool = True
    pairs: bool = False  # for DPO: each chosen example is followed by its rejected one
    linear_layers: list[str] = field(default_factory=list)
    experts: list[str] = field(default_factory=list)  # the fused weights, which get LoRA too

    @classmethod
    def read(cls, path: str) -> Self:
        return cls(**json.loads(Path(path).read_text()))

    @cached_property
    def examples(self) -> dict[str, list[Example]]:
        """By split: train and val."""
        return json.loads(Path(self.examples_file).read_text())

    @property
    def warmup_steps(self) -> int:
        """Cosine decay to 0 follows. That is LitGPT's only schedule, and it needs at least one warmup step."""
        return max(1, self.steps // 10)

    @property
    def result_file(self) -> Path:
        return Path(self.scratch, "result.json")


def supervised(labels: list[int]) -> list[int]:
    return [label for label in labels if label != NO_LOSS]
