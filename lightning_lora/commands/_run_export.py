"""Which adapter a fit leaves: the last, the best where the last is clearly worse, or none if training has failed."""

import math
import shutil
from pathlib import Path

from lightning import Trainer

from lightning_lora._export.ownership import has_adapter
from lightning_lora._export.writer import exported_step, replace_adapter
from lightning_lora._runs.advice import negligible_rise
from lightning_lora._runs.folder import Metrics, MetricsFile, RunFolder, learns_from_rewards, series
from lightning_lora._runs.reward_noise import is_clearly_lower
from lightning_lora._system.files import AnyPath
from lightning_lora._system.lightning_internals import callbacks_of, datamodule_of
from lightning_lora._system.spelling import setting
from lightning_lora.callbacks import AdapterExport, LossScaling
from lightning_lora.commands._run_settings import Arguments
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import DivergedError, UserError

_CLEARLY_WORSE = 0.1  # a rise over the lowest validation loss, as a share of it
_GAIN_LOST = 0.05  # or as a share of what training had gained by then
_RUINED_SHARE = 0.5  # a rise over the loss before training, as a share of it
_RUINED_RISE = 0.5  # and in absolute terms
_WRECKING_RISE = 5.0  # at any step. What comes after that is learned from nothing
_LOSS = "val/loss"


class RunExport(AdapterExport):
    """Without a `monitor`, it also keeps the adapter with the lowest validation loss, in the run's `best` folder."""

    def __init__(self, folder: RunFolder, metrics: MetricsFile, arguments: Arguments) -> None:
        options = {name: value for name, value in arguments.items() if name != "dirpath"}
        super().__init__(arguments["dirpath"] or str(folder.adapter), **options)
        self._folder = folder
        self._metrics = metrics

    def refuse_to_replace(self) -> None:
        """For a run that begins anew."""
        if has_adapter(self.dirpath) and not self._is_in_run(self.dirpath):
            raise UserError(
                f"{self.dirpath} already holds an adapter. Give {setting('export.dirpath')} another folder."
            )

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        super().on_validation_end(trainer)
        if self.monitor is not None or trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        loss = float(trainer.callback_metrics.get(_LOSS, math.nan))
        kept = exported_step(self._folder.best) if trainer.is_global_zero else None
        to_beat = _loss_at(self._metrics.rows, kept) if kept and kept < trainer.global_step else math.nan
        if trainer.strategy.broadcast(math.isfinite(loss) and not loss > to_beat):
            self._write(trainer, self._folder.best)

    def on_train_end(self, trainer: Trainer, *_: object) -> None:
        self.check_outcome(trainer)
        super().on_train_end(trainer)

    def on_fit_end(self, trainer: Trainer, *_: object) -> None:
        self.check_outcome(trainer)
        super().on_fit_end(trainer)

    def check_outcome(self, trainer: Trainer) -> None:
        """Raises DivergedError, on every rank."""
        skipped = callbacks_of(trainer, LossScaling)[0].skipped_steps
        failure = failure_of(self._metrics.rows, trainer.global_step, skipped)
        data = datamodule_of(trainer)
        if learns_from_rewards(self._metrics.rows) and isinstance(data, InstructionDataModule):
            failure = failure or fallen_reward(self._metrics.rows, trainer.global_step, data.describe()["val_examples"])
        if failure := trainer.strategy.broadcast(failure):
            raise DivergedError(failure)

    def drop_useless_best(self) -> None:
        """For a run that has failed: its best adapter stays only if that is better than none."""
        before, best = (_loss_at(self._metrics.rows, step) for step in (0, exported_step(self._folder.best)))
        if best >= before:
            _remove(self._folder.best)

    def settle(self, last_step: int, validation_rows: int) -> int | None:
        """On rank 0, once the last step is validated. Returns the exported step, if it was chosen as the best."""
        if self.monitor is not None:
            return self.best_step
        best_step = exported_step(self._folder.best)
        before, best, last = (_loss_at(self._metrics.rows, step) for step in (0, best_step, last_step))
        is_worse = is_clearly_worse(before, best, last, validation_rows)
        if learns_from_rewards(self._metrics.rows):
            is_worse = is_clearly_lower(self._metrics.rows, last_step, best_step, validation_rows)
        if not is_worse:
            _remove(self._folder.last)  # of a time when the run was shorter
            return None
        replace_adapter(self.dirpath, self._folder.last)
        replace_adapter(self._folder.best, self.dirpath)
        return best_step

    def _is_own(self, folder: AnyPath) -> bool:
        return self._is_in_run(folder)

    def _is_in_run(self, folder: AnyPath) -> bool:
        path = RunFolder(folder).path
        return any(own in (path, *path.parents) for own in (self._folder.adapter, self._folder.best))


def is_clearly_worse(before: float, best: float, last: float, rows: int = 0) -> bool:
    """Whether the last step's validation loss is, against the best one's. Any that is unknown is NaN."""
    allowed = _CLEARLY_WORSE * abs(best)
    if before > best:
        allowed = min(allowed, _GAIN_LOST * (before - best))
    return last - best > max(allowed, negligible_rise(before, best, rows))


def failure_of(metrics: Metrics, steps: int, skipped: int) -> str | None:
    """Why a run that has come to its end has trained no usable model, and what to do."""
    way_out = f"Lower {setting('model.lr')}, and start a new run."
    if 2 * skipped > steps:
        return (
            f"{skipped:,} of the {steps:,} steps were skipped, as their gradients were infinite or NaN. Lower "
            f"{setting('model.lr')}, or use bfloat16 or float32 in place of float16, and start a new run."
        )
    losses = {step: row[_LOSS] for step, row in sorted(metrics.items()) if _LOSS in row}
    before = losses.pop(0, math.nan)
    if not losses or learns_from_rewards(metrics):  # which may have any scale
        return None
    if not math.isfinite(last := losses[max(losses)]):
        return f"Training has diverged: the validation loss is {last} at step {max(losses):,}. {way_out}"
    best = min(filter(math.isfinite, losses.values()))
    if max(losses) == steps and best - before > max(_RUINED_RISE, _RUINED_SHARE * abs(before)):
        return f"Training has made the model worse: the validation loss rose from {before:.4f} to {last:.4f}. {way_out}"
    peak = max(losses.values())
    if max(losses) == steps and peak - before > _WRECKING_RISE and best > before / 2:
        return (
            f"Training has wrecked the model: the validation loss rose from {before:.4f} to {peak:.4f}, and came back "
            f"only to {best:.4f}. {way_out}"
        )
    return None


def fallen_reward(metrics: Metrics, steps: int, rows: int) -> str | None:
    """The same, for a run whose every validation is clearly below that before training."""
    rewards = dict(zip(*series(metrics, "val/reward"), strict=True))
    if not steps or steps not in rewards:
        return None
    if not all(is_clearly_lower(metrics, step, 0, rows) for step in rewards if step):
        return None
    return (
        f"Training has made the model worse: the validation reward fell from {rewards[0]:.4g} to {rewards[steps]:.4g}. "
        f"Read the answers in the report, lower {setting('model.lr')}, and start a new run."
    )


def _loss_at(metrics: Metrics, step: int | None) -> float:
    return math.nan if step is None else metrics.get(step, {}).get(_LOSS, math.nan)


def _remove(folder: AnyPath) -> None:
    if exported_step(folder) is None:
        return
    if isinstance(folder, Path):
        shutil.rmtree(folder)
    else:
        folder.fs.rm(folder.path, recursive=True)
