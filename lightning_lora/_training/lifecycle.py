"""What a LoRAModule does at each point of a Trainer's run. As a callback, no subclass can override it by mistake."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor
from torch.optim import Optimizer

from lightning_lora._export.peft_check import say_if_merge_is_needed
from lightning_lora._forward.image_inputs import features_of
from lightning_lora._models.hybrid_kernels import allow_kernel_warnings
from lightning_lora._models.sharding import is_sharded
from lightning_lora._system import lightning_internals as internals
from lightning_lora._system.checkpoint_io import use_atomic_checkpoints
from lightning_lora._system.logging import notice
from lightning_lora._system.products import using_onednn
from lightning_lora._training import lightning_output
from lightning_lora._training.accumulation import Accumulator
from lightning_lora._training.engine import Engine
from lightning_lora._training.evaluation import Evaluation
from lightning_lora._training.gradient_check import check_gradients
from lightning_lora._training.optimizers import restore_ratios
from lightning_lora._training.prediction import Answers, check_loaders, gather_answers
from lightning_lora._training.strategies import accept_strategy, shards
from lightning_lora.callbacks import AdapterExport, LossScaling
from lightning_lora.callbacks._task_metrics import latest_validation
from lightning_lora.errors import UserError, escape_controls


class Lifecycle(internals.LeadingCallback):
    """Its hooks are in the order of a run. It comes before the other callbacks, which rely on what it does."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._while_training = ExitStack()
        self._step_lr: float | None = None  # from an optimizer step until its batch ends
        self._paused_at: float | None = None
        self._answers: list[Answers] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._engine,)

    def join(self, trainer: Trainer) -> None:
        internals.remove_callbacks(trainer, Lifecycle)
        internals.run_first(trainer, self)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if pl_module is not self._engine.module:  # the Trainer has gone on to another module
            internals.remove_callbacks(trainer, Lifecycle)
            return
        accept_strategy(trainer.strategy)
        use_atomic_checkpoints(trainer)
        lightning_output.correct_model_summary(trainer)
        if shards(trainer.strategy):
            internals.turn_off_inference_mode(trainer)
            if stage == "predict":
                raise UserError(
                    "predict cannot run under FSDP2. Save the adapter, and predict on one device or with DDP."
                )
            if self._engine.objective.needs.prompts:
                raise UserError("grpo and on_policy cannot sample under FSDP2. Use DDP, with NF4 if memory is short.")
        self._engine.begin_run(trainer)
        if stage == "fit":
            self._engine.begin_fit(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        engine = self._engine
        pl_module.train()  # Lightning does not, and from_pretrained leaves a model in eval mode
        runner = engine.load_with_objective()
        engine.builder.tokens.begin_training(engine.model)
        if not is_sharded(engine.model):  # which was checked before
            check_gradients(engine.model, runner, pl_module.device)
        if engine.begins_anew:
            engine.objective.start_from(engine.model)
        engine.agree_on_memory(trainer)
        engine.take_tuned_lr()
        engine.state.apply_changed_settings(trainer)
        if not internals.callbacks_of(trainer, AdapterExport):  # which says so itself
            say_if_merge_is_needed(engine.model)
        if not internals.callbacks_of(trainer, LossScaling):
            notice("configure_callbacks has left LossScaling out, so nothing skips a step whose gradients overflow.")
        for line in engine.first_look(trainer) if engine.begins_anew else ():
            rank_zero_only(print)(escape_controls(line), flush=True)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        engine = self._engine
        engine.state.begin_training(trainer)
        engine.accumulator = Accumulator()
        self._paused_at = None
        engine.optimizer.check_used_by(trainer)
        engine.explain_lr()
        allow_kernel_warnings(engine.model)
        self._while_training.enter_context(using_onednn(engine.memory_choice().get("onednn", False)))
        if isinstance(trainer.strategy, ParallelStrategy) and pl_module.automatic_optimization:
            self._while_training.enter_context(trainer.strategy.block_backward_sync())  # we sum over the ranks

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        if self._paused_at is not None:  # a validation is no training time, and neither is what is saved after it
            self._engine.accumulator.began += time.perf_counter() - self._paused_at
            self._paused_at = None
        self._engine.accumulator.begin_batch(batch_idx, trainer)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if pl_module.automatic_optimization:
            self._engine.accumulator.weigh(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Before any scaler looks at the gradients, so that all ranks find the same overflow."""
        if pl_module.automatic_optimization and self._engine.accumulator.is_at_last_batch(trainer):
            self._engine.accumulator.average(pl_module)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if pl_module.automatic_optimization:
            self._engine.accumulator.average(pl_module)  # a subclass may have skipped the last batch
            restore_ratios(trainer)
            self._step_lr = optimizer.param_groups[0]["lr"]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        engine = self._engine
        if not engine.accumulator.is_averaged:
            return
        window = engine.accumulator.close()
        engine.state.add_step(trainer, batch_idx, window.tokens, window.seconds)
        engine.objective.synchronize(trainer.world_size)
        if self._step_lr is not None:
            pl_module.log("lr", self._step_lr)
        if window.means:
            for name, mean in engine.objective.training_metrics(window.means).items():
                pl_module.log(f"train/{name}", mean, prog_bar=name in engine.objective.progress_metrics)
            pl_module.log("tokens_per_second", window.tokens / window.seconds, prog_bar=True)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._engine.evaluation = Evaluation(self._engine.objective)
        self._engine.load().buffers.release()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._engine.evaluation.loader = dataloader_idx

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        engine = self._engine
        metrics = engine.evaluation.metrics(trainer)
        pl_module.log_dict(metrics, sync_dist=True, add_dataloader_idx=False)
        engine.objective.synchronize(trainer.world_size)
        if _validates_training(trainer):
            engine.state.add_validation(_loss_in(metrics))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """By now the task metrics are known too."""
        engine = self._engine
        if _validates_training(trainer):
            self._paused_at = engine.evaluation.began
            engine.training = replace(engine.training, validation=latest_validation(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._while_training.close()
        lightning_output.log_a_short_run(trainer)
        self._engine.end_fit()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        features_of(self._engine.model).clear()

    def on_exception(self, *_: object) -> None:
        self._while_training.close()
        if (runner := self._engine.builder.runner) is not None:
            runner.release()
        if self._engine.is_loaded:
            features_of(self._engine.model).clear()

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._engine.overrides("predict_step"):
            check_loaders(trainer)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        gathers = trainer.world_size > 1 and internals.returns_predictions(trainer)
        if gathers and not self._engine.overrides("predict_step"):
            self._answers = internals.predictions_of(trainer)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Only now, as a prediction writer expects its own rank's answers."""
        if self._answers is not None:
            gather_answers(trainer, self._answers)
            self._answers = None


def _validates_training(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def _loss_in(metrics: Mapping[str, Tensor]) -> float:
    return float(metrics.get("val/loss", math.nan))
