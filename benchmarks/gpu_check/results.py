"""The results so far, and their JSON file."""

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TypedDict

from benchmarks.gpu_check.agenda import Case
from benchmarks.speed.job import Measurement, Settings
from lightning_lora._system.files import write_text


class Status(StrEnum):
    PENDING = "pending"  # also the final status if the check is killed
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    OUT_OF_TIME = "out of time"


class Plan(TypedDict):
    """The part of `plan --json` that the check reads. The file has all of it."""

    peak_memory_bytes: int
    available_bytes: int
    fits: bool
    parts: dict[str, int]
    activation_checkpointing: bool
    micro_batch_tokens: int


class Outcome(TypedDict):
    """The outcome of one test."""

    status: str
    detail: str


@dataclass(kw_only=True)
class Step:
    status: Status = Status.PENDING
    reason: str = ""
    wall_seconds: float = 0.0
    output: list[str] = field(default_factory=list)  # the last lines of output, if the process failed

    def end(self, status: Status, reason: str = "") -> None:
        self.status, self.reason = status, reason


@dataclass(kw_only=True)
class Suite(Step):
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by the test's id

    def having(self, status: Status) -> list[str]:
        return [name for name, outcome in self.outcomes.items() if outcome["status"] == status]


@dataclass(kw_only=True)
class Run(Step):
    case: Case
    settings: Settings = field(default_factory=dict)  # as requested; `measured` has those actually used
    steps: int | None = None
    timed_tokens: int | None = None
    tokens_per_second: float | None = None
    flops_per_second: float | None = None
    plan: Plan | None = None
    plan_error: float | None = None
    measured: Measurement | None = None


@dataclass
class Results:
    arguments: dict[str, object]
    runs: list[Run]
    machine: dict[str, object] = field(default_factory=dict)
    tests: Suite = field(default_factory=Suite)
    preparation: Step = field(default_factory=Step)
    wall_seconds: float = 0.0
    finished: bool = False

    def failures(self) -> list[str]:
        """The steps of ours that failed. A peer's failure does not count."""
        steps = {"the tests": self.tests, "the preparation": self.preparation}
        steps |= {str(run.case): run for run in self.runs if run.case.is_ours}
        return [name for name, step in steps.items() if step.status == Status.FAILED]

    def write(self, path: Path) -> None:
        write_text(path, json.dumps(asdict(self), indent=1, default=str) + "\n")
