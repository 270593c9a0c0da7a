"""What only a run's owner needs: where its data is, how that was split, and which prompts it has trained on.

It is kept in the run's folder, in its checkpoints and in the cache, and never in an export.
"""

import base64
import hashlib
import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal, Self
from uuid import uuid4

import numpy as np
from lightning import Trainer
from numpy.typing import ArrayLike

from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._stored.adapter_record import DataSummary, WeightsDigest
from lightning_lora._system.checkpoint_io import FORMAT_VERSION
from lightning_lora._system.types import Json

RUN_FILE = "run.json"
_HASH = np.dtype("<u8")


@dataclass(frozen=True)
class PromptSet:
    """Hashes of prompts."""

    encoded: str = ""  # the sorted hashes, in base64

    def __post_init__(self) -> None:
        _ = self.hashes  # raises for a damaged text

    @classmethod
    def of(cls, hashes: ArrayLike) -> Self:
        return cls(base64.b64encode(np.unique(np.asarray(hashes, _HASH)).tobytes()).decode())

    @cached_property
    def hashes(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.encoded), _HASH)

    def __or__(self, other: "PromptSet") -> "PromptSet":
        return PromptSet.of(np.concatenate([self.hashes, other.hashes]))

    def contains(self, hashes: ArrayLike) -> np.ndarray:
        """A mask of the same shape."""
        return np.isin(np.asarray(hashes, _HASH), self.hashes)


@dataclass(frozen=True)
class RowSettings:
    """The data module's arguments that decide which rows are trained on. Each split is as that takes it."""

    train: Any = None
    val: Any = None
    test: Any = None
    in_memory: list[str] = field(default_factory=list)  # the splits that were rows, and cannot be found again
    val_fraction: float | None = None
    max_val_rows: int = 1000
    seed: int = 0
    columns: Json | None = None
    system: str | None = None
    max_rows: int | None = None
    max_train_rows: int | None = None
    takes_first_rows: bool = False  # `max_rows` were not drawn from all of an entry
    on_bad_row: Literal["error", "skip"] = "error"
    encoding: str | None = None


@dataclass(frozen=True)
class Split:
    """The figures by which a split that is drawn again is known to be the same."""

    train_examples: int = 0
    val_examples: int = 0
    test_examples: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    digest: str | None = None  # of the set of prompts that are trained on


@dataclass(frozen=True)
class EarlierStage:
    """What a run's data takes over from the adapter that it starts from."""

    prompt: PromptFormat
    held_out: PromptSet = field(default_factory=PromptSet)


@dataclass(frozen=True)
class RunRecord:
    format_version: int = FORMAT_VERSION
    base: str | None = None  # its folder, for an export that does not name it
    rows: RowSettings | None = None
    split: Split = field(default_factory=Split)
    held_out: PromptSet = field(default_factory=PromptSet)
    trained_prompts: PromptSet | None = None  # in this and all earlier stages; None if only the files can tell
    earlier: EarlierStage | None = None
    earlier_adapter: str | None = None

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class DataRecords:
    """All that a run's data leaves in its checkpoints and exports. It is empty for the user's own loader."""

    prompt: PromptFormat | None = None
    summary: DataSummary | None = None
    run: RunRecord | None = None


@dataclass
class History:
    """What a module's weights had been through before the present fit."""

    started_from: DataRecords = field(default_factory=DataRecords)  # of an adapter, or of a loaded checkpoint
    adapter: str | None = None
    trained_prompts: PromptSet = field(default_factory=PromptSet)
    base_weights: WeightsDigest | None = None
    writer: str | None = field(default_factory=lambda: uuid4().hex)  # the id of the last fit, which its exports have

    @property
    def earlier_stage(self) -> EarlierStage | None:
        prompt, run = self.started_from.prompt, self.started_from.run
        return None if prompt is None else EarlierStage(prompt, (run or RunRecord()).held_out)

    def begin_fit(self, trainer: Trainer) -> None:
        """For a fit from step 0. A checkpoint then brings back the id that its fit had."""
        self.writer = trainer.strategy.broadcast(uuid4().hex)

    def add_prompts_of(self, run: RunRecord | None) -> None:
        if run is not None and run.trained_prompts is not None:
            self.trained_prompts |= run.trained_prompts
