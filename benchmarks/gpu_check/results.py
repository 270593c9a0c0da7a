"""The results so far, as a JSON file and as a one-screen summary."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path

from benchmarks.memory import plan_error
from benchmarks.speed.job import ROWS_A_STEP, Measurement, Settings
from benchmarks.speed.roster import CONTENDERS
from lightning_lora._system.files import write_text
from lightning_lora._system.types import Json


class Status(StrEnum):
    PENDING = "pending"  # also the final status if the check is killed
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    OUT_OF_TIME = "out of time"


@dataclass(kw_only=True)
class Step:
    status: Status = Status.PENDING
    reason: str = ""
    output: list[str] = field(default_factory=list)  # the last lines, if the process did not succeed

    def end(self, status: Status, reason: str = "") -> None:
        self.status = status
        self.reason = reason


@dataclass
class Run(Step):
    model: str
    contender: str
    nf4: bool = False
    most_rows: int = ROWS_A_STEP  # in a peer's micro-batch
    settings: Settings = field(default_factory=dict)  # as requested; `measured` has those actually used
    plan: Json | None = None  # what `plan --json` prints
    measured: Measurement | None = None
    tokens_per_second: float = 0.0
    flops_per_second: float = 0.0

    @property
    def is_ours(self) -> bool:
        return CONTENDERS[self.contender].is_ours

    @property
    def setup(self) -> str:
        return self.model + " NF4" * self.nf4

    @property
    def name(self) -> str:
        name = f"{self.setup} {self.contender}"
        if self.most_rows < ROWS_A_STEP:
            name += f" (micro-batch {self.most_rows})"
        return name


@dataclass
class Results:
    runs: list[Run]
    machine: Json = field(default_factory=dict)
    tests: Step = field(default_factory=Step)
    preparation: Step = field(default_factory=Step)

    def failures(self) -> list[str]:
        """A peer's failure does not count."""
        steps = {"the tests": self.tests, "the preparation": self.preparation}
        steps |= {run.name: run for run in self.runs if run.is_ours}
        return [name for name, step in steps.items() if step.status == Status.FAILED]

    def write(self, folder: Path) -> None:
        write_text(folder / "results.json", json.dumps(asdict(self), indent=1) + "\n")
        write_text(folder / "summary.txt", self.summary() + "\n")

    def summary(self) -> str:
        lines = [f"{self.machine['device']}, {self.machine['dtype']}"] if self.machine else []
        for name, step in {"Tests": self.tests, "Preparation": self.preparation}.items():
            lines.append(f"{name} {step.status}: {step.reason}".removesuffix(": "))
        measured = defaultdict(list)
        unmeasured = defaultdict(list)
        for run in self.runs:
            if run.status == Status.PASSED:
                measured[run.setup].append(run)
            else:
                unmeasured[f"{run.status.capitalize()}: {run.reason}"].append(run.name)
        for setup, runs in measured.items():
            lines += ["", f"{setup:<22}{'tokens/s':>9}{'val loss':>10}{'peak GB':>9}{'planned GB':>12}{'error':>7}"]
            lines += [*map(_row, runs), *_comparison(runs)]
        for reason, names in unmeasured.items():
            lines += ["", reason, f"  {'; '.join(names)}"]
        if self.failures():
            lines += ["", f"FAILED: {'; '.join(self.failures())}."]
        return "\n".join(lines)


def _row(run: Run) -> str:
    measured = run.measured
    peak = measured.get("fit_peak_memory_bytes", measured["peak_memory_bytes"])
    row = f"  {run.contender:<20}{run.tokens_per_second:>9,.0f}{measured['val_loss']:>10.3f}{peak / 1e9:>9.2f}"
    if run.plan is not None:
        planned = run.plan["peak_memory_bytes"]
        row += f"{planned / 1e9:>12.2f}{plan_error(planned, peak):>+7.0%}"
    notes = []
    if measured["used"].get("activation_checkpointing"):
        notes.append("checkpointing")
    if "micro_batch" in run.settings:
        notes.append(f"micro-batch {run.settings['micro_batch']}")
    if measured.get("skipped_steps"):
        notes.append(f"{measured['skipped_steps']} steps skipped")
    for prompts, rate in measured.get("decoded_tokens_per_second", {}).items():
        notes.append(f"decodes {rate:,.0f} tokens/s in a batch of {prompts}")
    return f"{row}  {', '.join(notes)}".rstrip()


def _comparison(runs: list[Run]) -> list[str]:
    ours = next((run for run in runs if run.contender == "ours"), None)
    peers = [run for run in runs if not run.is_ours]
    if ours is None or not peers:
        return []
    fastest = max(peers, key=lambda run: run.tokens_per_second)
    speed = ours.tokens_per_second / fastest.tokens_per_second
    memory = ours.measured["peak_memory_bytes"] / fastest.measured["peak_memory_bytes"]
    return [f"  Speed {speed:.2f}x and memory {memory:.2f}x that of {fastest.contender}, the fastest peer that ran"]
