"""The runs to perform, in order of priority."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from benchmarks.speed.job import ROWS_A_STEP
from benchmarks.speed.roster import CONTENDERS

_SMALL, _LARGE = ("random-tiny", "random-1b"), ("random-8b",)
# Each entry is the models, the contender, whether to use NF4, and a peer's maximum micro-batch size.
_ORDER = (
    # Our own runs, each of which gives both speed and memory.
    (_SMALL, "ours", False, ROWS_A_STEP),
    (_LARGE, "ours", True, ROWS_A_STEP),
    (_LARGE, "ours", False, ROWS_A_STEP),
    # Each peer's most promising settings. Both TRL variants run on the small model, where that is cheap.
    (_SMALL, "trl-best", False, ROWS_A_STEP),
    (_LARGE, "trl-best", False, ROWS_A_STEP),
    (_SMALL, "trl-padded", False, ROWS_A_STEP),
    (_SMALL, "peft-lightning", False, ROWS_A_STEP),
    (_LARGE, "trl-best", True, ROWS_A_STEP),
    # A step's rows are sorted by length, so two micro-batches need less padding than one.
    (_LARGE, "trl-padded", False, ROWS_A_STEP // 2),
    (_LARGE, "peft-lightning", False, ROWS_A_STEP // 2),
    (_SMALL, "ours-checkpointing", False, ROWS_A_STEP),
    (_LARGE, "peft-lightning", True, ROWS_A_STEP // 2),
    (_SMALL, "peft-lightning", False, ROWS_A_STEP // 2),
    (_SMALL, "trl-padded", False, ROWS_A_STEP // 2),
    (_LARGE, "trl-padded", True, ROWS_A_STEP // 2),
    (_SMALL, "ours", True, ROWS_A_STEP),
    (_SMALL, "trl-defaults", False, ROWS_A_STEP),
    (_SMALL, "litgpt", False, ROWS_A_STEP),  # it needs a copy of the weights in its own format
)
_PACKAGES = {"trl_peft": ("trl", "datasets", "peft"), "peft_lightning": ("peft",)}


@dataclass(frozen=True)
class Case:
    model: str
    contender: str
    nf4: bool = False
    most_rows: int = ROWS_A_STEP

    @property
    def is_ours(self) -> bool:
        return CONTENDERS[self.contender].is_ours

    @property
    def plan_name(self) -> str:
        """The plan that decides whether this case fits. If our run does not fit, a peer's will not either."""
        return (self.contender if self.is_ours else "ours") + " NF4" * self.nf4

    @property
    def setup(self) -> str:
        return self.model + " NF4" * self.nf4

    @property
    def variant(self) -> str:
        return self.contender + f" (micro-batch {self.most_rows})" * (self.most_rows < ROWS_A_STEP)

    def __str__(self) -> str:
        return f"{self.setup} {self.variant}"


def agenda(models: Sequence[str], contenders: Sequence[str]) -> list[Case]:
    return [
        Case(model, contender, nf4, most_rows)
        for sizes, contender, nf4, most_rows in _ORDER
        for model in models
        if model in sizes and contender in contenders
    ]


def what_is_missing(case: Case, litgpt_python: Path) -> str | None:
    if case.contender == "litgpt":
        return None if litgpt_python.exists() else "LitGPT is not installed (see --litgpt-python)"
    needed = [*_PACKAGES.get(CONTENDERS[case.contender].module, ()), *["bitsandbytes"] * case.nf4]
    return next((f"{name} is not installed" for name in needed if find_spec(name) is None), None)
