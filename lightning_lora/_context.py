"""What the data module and the callbacks know of the module that a Trainer runs. That may be the user's own."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lightning import LightningModule, Trainer
from transformers import PreTrainedTokenizerBase

from lightning_lora._chat.image_format import ImageFormat
from lightning_lora._chat.prompter import Prompter
from lightning_lora._stored.adapter_record import PreferenceKind, Training
from lightning_lora._stored.run_record import EarlierStage, History
from lightning_lora._system.pace import Pace

DESIRABLE = "desirable"  # the extra value that a row of preference data has


@dataclass(frozen=True)
class ExampleNeeds:
    """The examples that an objective learns from. An example is a group of rows, such as a preference pair."""

    preference: PreferenceKind | None = None
    columns: tuple[str, ...] = ()  # of the data, whose values reach the objective in `Row.extras`
    token_columns: tuple[str, ...] = ()  # the same, with a number for each of a tokenized row's `input_ids`
    prompts: bool = False  # the model writes the answers itself, so a row needs none

    @property
    def rows_in_example(self) -> int:
        return 2 if self.preference == "pairs" else 1

    @property
    def row_extras(self) -> tuple[str, ...]:
        return (*self.columns, DESIRABLE) if self.preference == "labels" else self.columns


@dataclass(frozen=True)
class ModelFacts:
    """What decides the examples, besides the data's own settings."""

    load_tokenizer: Callable[[], PreTrainedTokenizerBase | None] = lambda: None
    train_on_bytes: bool = False
    max_positions: int | None = None
    vocab_size: int | None = None
    can_grow_for: Callable[[PreTrainedTokenizerBase], bool] = lambda _: False
    needs: ExampleNeeds = field(default_factory=ExampleNeeds)
    earlier: EarlierStage | None = None
    image_format: Callable[[], ImageFormat | None] = lambda: None  # None for a model that takes only text
    processor_template: Callable[[], str | None] = lambda: None
    load_vision: Callable[[], None] = lambda: None  # to be called where the data has images


class Context:
    """Of a module of the user's own, which may have any of the attributes that are read here."""

    def __init__(self, module: LightningModule) -> None:
        self.module = module
        self.history = History()

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return getattr(self.module, "tokenizer", None)

    @property
    def train_on_bytes(self) -> bool:
        return getattr(self.module, "train_on_bytes", False)

    @property
    def takes_host_batches(self) -> bool:
        return getattr(self.module, "takes_host_batches", False)

    @property
    def learning_rate(self) -> float | None:
        return getattr(self.module, "learning_rate", None)

    @property
    def named_base(self) -> tuple[str | None, str | None]:
        """With its revision."""
        return getattr(self.module, "base_path", None), getattr(self.module, "base_revision", None)

    def model_facts(self) -> ModelFacts:
        return ModelFacts(
            load_tokenizer=lambda: self.tokenizer,
            train_on_bytes=self.train_on_bytes,
            max_positions=getattr(self.module, "max_positions", None),
            vocab_size=getattr(self.module, "vocab_size", None),
            earlier=self.history.earlier_stage,
        )

    def prompter(self, *, raw: bool | None) -> Prompter:
        return Prompter(self.tokenizer, self.history.started_from.prompt, raw=raw)

    @property
    def seed(self) -> int:
        """Of the run: the same on every rank, and after a resume."""
        return 0

    @property
    def pace(self) -> Pace:
        return Pace()

    def training_record(self) -> Training | None:
        """For the model card."""
        return None

    def tight_pass_tokens(self) -> int | None:
        """The tokens in a training pass, where memory is so short that activations are recomputed."""
        return None

    def training_only_parameters(self) -> list[str]:
        """The names of those that no export is meant to hold."""
        return []


class ModuleWithContext(LightningModule):
    _context: Context


def context_of(module: LightningModule) -> Context:
    return module._context if isinstance(module, ModuleWithContext) else Context(module)


def planned_steps(trainer: Trainer) -> float:
    """The `global_step` at which the run ends."""
    return context_of(trainer.lightning_module).pace.planned_steps(trainer)
