"""The scores and samples "before training". So that training starts at once, they are taken with the adapter off."""

from collections.abc import Mapping
from typing import cast

from lightning import Callback, LightningModule, Trainer

from lightning_lora._adapters.parts import without_adapters
from lightning_lora._display.progress import StepProgressBar
from lightning_lora._objectives.cross_entropy import CrossEntropy
from lightning_lora._system.lightning_internals import callbacks_of
from lightning_lora._system.types import Checkpoint
from lightning_lora._training.engine import Engine
from lightning_lora._training.evaluation import Evaluation
from lightning_lora.callbacks import SampleGenerations
from lightning_lora.callbacks._task_metrics import DefaultTaskMetrics
from lightning_lora.commands._run_log import RunLog


def starts_as_its_base(engine: Engine) -> bool:
    """Whether the validation of the untrained model is that of the model with its adapter off."""
    return type(engine.objective) is CrossEntropy and engine.builder.config.start is None


class Baseline(Callback):
    """Runs each batch of the run's first validation through the base too, and records that as step 0."""

    def __init__(self, engine: Engine, record: RunLog, *, is_due: bool) -> None:
        self._engine = engine
        self._record = record
        self._is_due = is_due
        self._evaluation = Evaluation(engine.objective)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        if checkpoint["global_step"]:
            self._is_due = self.state_key in checkpoint.get("callbacks", {})

    def state_dict(self) -> Checkpoint:
        return {"is_due": True} if self._is_due else {}

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not self._is_due:
            return
        engine = self._engine
        self._evaluation.loader = dataloader_idx
        with without_adapters(engine.model), trainer.precision_plugin.val_step_context():
            self._evaluation.add_batch(engine.step(), engine.read(cast(Mapping[str, object], batch)))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_due:
            return
        metrics = {name: float(value) for name, value in self._evaluation.metrics(trainer).items()}
        scores: dict[str, float] = {}
        with without_adapters(self._engine.model):
            for task in callbacks_of(trainer, DefaultTaskMetrics):
                scores |= task.score_unlogged(trainer)
        self._record.add_before(metrics | {f"val/{name}": value for name, value in scores.items()})
        self._is_due = False
        for bar in callbacks_of(trainer, StepProgressBar):
            bar.print_validation(0, metrics, scores)


class SamplesWithBaseline(SampleGenerations):
    """The base answers just before the trained model first does."""

    _has_base = False

    def _sample(self, trainer: Trainer, step: int) -> None:
        if not step and trainer.training and trainer.estimated_stepping_batches:
            return
        if not self._has_base:
            self._has_base = True
            with without_adapters(trainer.lightning_module.get_submodule("model")):
                super()._sample(trainer, 0)
        super()._sample(trainer, step)
