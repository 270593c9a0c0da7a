"""The objective interface. The step, accumulation and validation ask it, and know no loss by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar

import torch
from lightning import LightningModule
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from lightning_lora._config import RunConfig
from lightning_lora._context import ExampleNeeds
from lightning_lora._forward.batch import Batch, Row, next_tokens, supervised_tokens
from lightning_lora._forward.microbatches import Splitter
from lightning_lora._forward.runner import Capture, Runner
from lightning_lora._memory.estimate import Footprint
from lightning_lora._models.base import Base
from lightning_lora._objectives.chunked import TokenScores, token_scores
from lightning_lora._objectives.custom import CustomLoss
from lightning_lora._system.lightning_internals import phase, trainer_of
from lightning_lora._system.types import Checkpoint, Json

Sums = dict[str, Tensor]  # scalars, each summed over the units of some rows


@dataclass
class Forward:
    """The model in training, as an objective calls it."""

    module: LightningModule
    runner: Runner
    splitter: Splitter
    may_share_prefixes: bool
    has_dropout: bool  # that is in use
    custom_loss: CustomLoss | None  # takes the place of the cross-entropy
    router_losses: list[Tensor] | None = None  # a list in a pass whose loss includes the routers'

    @property
    def model(self) -> nn.Module:
        return self.module.get_submodule("model")

    @property
    def device(self) -> torch.device:
        return self.module.device

    @property
    def shares_prefixes(self) -> bool:
        uses_dropout = self.has_dropout and self.module.training
        # Shared tokens would share one dropout mask, and count only once in the routers' loss.
        return self.may_share_prefixes and not uses_dropout and self.router_losses is None

    def hidden_states(self, rows: Sequence[Row], capture: Capture | None = None) -> Tensor:
        """(supervised tokens, hidden), in the rows' order. These are the logits where `runner.head` is None."""
        share = self.shares_prefixes
        return self.runner.run(self.model, rows, share=share, capture=capture, router_losses=self.router_losses)

    def scores(self, rows: Sequence[Row]) -> TokenScores:
        """Any function of these log-probabilities has the right gradient, and no full logits are made."""
        states = self.hidden_states(rows)
        with self.phase("loss"):
            return token_scores(states, self.runner.head, next_tokens(rows, self.device), self.runner.compiler)

    def phase(self, name: str) -> AbstractContextManager[object]:
        return phase(trainer_of(self.module), name)


@dataclass(frozen=True)
class Student:
    """The model that is to be trained, before its weights load."""

    base: Base
    load_tokenizer: Callable[[], PreTrainedTokenizerBase | None]
    largest_alpha: Callable[[], float]
    seed: int
    has_own_loss: bool  # a subclass's `compute_loss`
    quantizes: bool = False

    @property
    def is_nf4(self) -> bool:
        return self.quantizes or self.base.is_nf4


class Objective(ABC):
    """The loss is a mean over the objective's units, taken over all passes, accumulated batches and ranks."""

    needs: ClassVar[ExampleNeeds] = ExampleNeeds()
    settings: ClassVar[tuple[str, ...]] = ()  # those of RunConfig that are for some objectives only
    default_lr: float = 2e-4
    is_supervised: ClassVar[bool] = False  # `fit` then chooses the rate and the epochs
    uses_dropout: ClassVar[bool] = True
    takes_own_loss: ClassVar[bool] = False
    has_reference: ClassVar[bool] = False  # it compares the model with the one that the run began with
    # The validation metrics that a run prints, with their titles.
    leading_metrics: Mapping[str, str] = MappingProxyType({"loss": "validation loss"})
    progress_metrics: Mapping[str, str] = MappingProxyType({"loss": "loss"})  # the same for the progress bar

    added_tokens = 0  # the most by which `prepare` makes a row longer

    def __init__(self, config: RunConfig, student: Student) -> None:
        """A subclass replaces `config` with one that has its own defaults filled in."""
        self.config = config
        self.parameters: dict[str, nn.Parameter] = {}  # trained beside the adapter, and kept only in checkpoints

    def prepare(self, batch: Batch, forward: Forward) -> Batch:
        """Before the batch's units are counted and its passes run. It may make new rows."""
        return batch

    @abstractmethod
    def __call__(self, forward: Forward, rows: Sequence[Row]) -> Sums:
        """Sums over one pass. "loss" is minimised. The metrics are made from their means.

        A pass may have no unit at all. It must still call the model, so that other ranks do not wait for it.
        """

    def count(self, rows: Sequence[Row]) -> int:
        """The units in these rows: tokens here, and pairs or rows for other objectives."""
        return supervised_tokens(rows)

    def needs_pass(self, row: Row) -> bool:
        """A row whose gradient is known to be zero need not go through the model. Its units still count."""
        return True

    def tally(self, rows: Sequence[Row], device: torch.device) -> Sums:
        """Sums over a whole batch that take no pass, for the metrics. Every rank must give the same names."""
        return {}

    def training_metrics(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What is logged as `train/<name>`."""
        return dict(means)

    def validation_metrics(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What is logged as `val/<name>` or `test/<name>`, "loss" among it."""
        return dict(means)

    def check_batch_size(self, examples: int | None) -> None:  # noqa: B027
        """Over all ranks. It is None for a loader that is not ours."""

    def begin_run(self) -> None:  # noqa: B027
        """Before the weights load for a fit, a validation or a test."""

    def first_look(self, batches: Callable[[], Iterable[Batch]], forward: Forward) -> list[str]:
        """Before a new run trains: lines for its user. Raises UserError, on every rank, if it could learn nothing."""
        return []

    def describe(self) -> Json:
        """For the module's summary and the model card."""
        return {}

    # The rest is for an objective that brings a model of its own.

    @property
    def max_positions(self) -> int | None:
        return None

    def load(self, runner: Runner, device: torch.device, dtype: torch.dtype) -> None:  # noqa: B027
        """`runner` is the trained model's. It is called before the first pass, and again before each run."""

    def start_from(self, model: nn.Module) -> None:  # noqa: B027
        """Once the model is built, and again as a new run begins."""

    def synchronize(self, world_size: int) -> None:  # noqa: B027
        """On every rank, after each optimizer step and each validation."""

    def restrict(self, splitter: Splitter) -> Splitter:
        return splitter

    def add_memory(self, footprint: Footprint, dtype: torch.dtype) -> Footprint:
        return footprint

    def largest_rows(self, rows: Sequence[Row], splitter: Splitter, *, share: bool) -> list[Row]:
        """For a plan: rows as many and as long as any that `prepare` may make of these."""
        return list(rows)

    def memory_to_prepare(
        self, examples: int, longest: int, device: torch.device, dtype: torch.dtype
    ) -> dict[str, int]:
        """For a plan: the bytes, by part, that `prepare` takes for a batch."""
        return {}

    def checkpoint_entry(self) -> Json:
        return {}

    def take_settings(self, saved: Json, *, resuming: bool) -> None:  # noqa: B027
        """Before `load`, with the entry of a checkpoint that is being loaded."""

    def state_dict(self) -> Checkpoint:
        """Tensors for a checkpoint."""
        return {}

    def load_state_dict(self, state: Checkpoint, *, resuming: bool) -> None:  # noqa: B027
        """`state` is empty if the checkpoint has none."""

    def hyperparameters(self) -> Json:
        """The module's arguments that a checkpoint must store otherwise than they were given."""
        return {}
