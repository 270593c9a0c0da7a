"""The learning rate and the number of epochs that a fit chooses where the user gave none."""

import math

from lightning import Callback, LightningModule, Trainer

from lightning_lora._models.structure import embedding_weight
from lightning_lora._objectives.cross_entropy import CrossEntropy
from lightning_lora._system.lightning_internals import datamodule_of, set_max_epochs
from lightning_lora._system.types import Checkpoint
from lightning_lora._training.engine import Engine
from lightning_lora._training.resume import Batching
from lightning_lora.commands._run_settings import Arguments
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._module import corpus_of

_RATE_TIMES_ROOT_OF_WIDTH = 0.025
_HIGHEST_RATE = 1e-3
_USUAL_ALPHA = 32
_EXAMPLES_TO_SEE = 1600
_EXAMPLES_OF_A_LABEL = 80
_MOST_EPOCHS = 10
_EPOCHS_FOR_TEXT = 2
_FEWEST_EXAMPLES_TO_SEE = 320


def rate_for(hidden_size: int, alpha: float) -> float:
    """An update grows with `alpha`, so above the usual one the rate shrinks as much."""
    rate = min(_HIGHEST_RATE, _RATE_TIMES_ROOT_OF_WIDTH / math.sqrt(hidden_size))
    rate *= min(1, _USUAL_ALPHA / alpha)
    return float(f"{max(rate, CrossEntropy.default_lr):.2g}")


def epochs_for(examples: int, *, labels: int) -> int:
    """Free text, with 0 `labels`, is soon learned by heart. Labels take longer, and each must be seen often enough."""
    epochs = round(max(_EXAMPLES_TO_SEE, _EXAMPLES_OF_A_LABEL * labels) / examples)
    if not labels:
        epochs = min(epochs, max(_EPOCHS_FOR_TEXT, round(_FEWEST_EXAMPLES_TO_SEE / examples)))
    return max(1, min(epochs, _MOST_EPOCHS))


def epochs_for_prompts(prompts: int) -> int:
    """Each epoch samples new answers, so a small file is gone through again."""
    return max(1, min(round(_FEWEST_EXAMPLES_TO_SEE / prompts), _MOST_EPOCHS))


def choose_rate(engine: Engine) -> None:
    """For a new run with our AdamW on adapters alone. Any other keeps its objective's rate."""
    is_ours = engine.optimizer.create is None and not engine.overrides("configure_optimizers")
    is_default = engine.given.lr is None and engine.learning_rate == engine.objective.default_lr
    if not (is_ours and is_default and engine.objective.is_supervised) or engine.builder.whole:
        return
    hidden_size = embedding_weight(engine.builder.base.skeleton).shape[1]
    engine.begin_with_lr(rate_for(hidden_size, engine.builder.largest_alpha() * engine.given.lora_plus_ratio))


class ChosenEpochs(Callback):
    """Sets `max_epochs` once the data is known. A resumed run keeps its number."""

    def __init__(self, engine: Engine, trainer_arguments: Arguments, checkpoint: Checkpoint) -> None:
        """`checkpoint` is empty for a new run."""
        self.epochs: int | None = None  # None where the user has set the run's length
        self._engine = engine
        self._is_open = trainer_arguments["max_epochs"] is None and trainer_arguments["max_steps"] == -1
        is_trial = any(trainer_arguments[name] for name in ("fast_dev_run", "overfit_batches"))
        is_trial |= repr(trainer_arguments["limit_train_batches"]) not in ("None", "1.0")
        if not self._is_open:
            return
        if checkpoint:
            self.epochs = checkpoint.get("callbacks", {}).get(self.state_key, {}).get("epochs") or 1
        elif is_trial or not (engine.objective.is_supervised or engine.objective.needs.prompts):
            self.epochs = 1

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit" or not self._is_open:
            return
        if self.epochs is None:
            data = datamodule_of(trainer)
            assert isinstance(data, InstructionDataModule)
            examples = Batching.of(trainer).examples  # None for a subclass's own loader
            if examples is None:
                self.epochs = 1
            elif self._engine.objective.needs.prompts:
                self.epochs = epochs_for_prompts(examples)
            else:
                self.epochs = epochs_for(examples, labels=corpus_of(data).label_count)
        set_max_epochs(trainer, self.epochs)

    def state_dict(self) -> Checkpoint:
        return {"epochs": self.epochs} if self._is_open else {}
