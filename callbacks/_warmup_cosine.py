"""A linear warmup and a cosine decay of the learning rate."""

import math
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from lightning_lora._system.pace import pace_of, planned_steps
from lightning_lora.errors import UserError, check_number


def warmup_cosine(step: int, warmup: float, decay: float, floor: float) -> float:
    """Share of the peak rate after `step` applied updates."""
    if step < warmup:
        return step / warmup
    if step >= decay:
        return floor
    remaining = (1 + math.cos(math.pi * (step - warmup) / (decay - warmup))) / 2
    return floor + (1 - floor) * remaining


class WarmupCosine(Callback):
    """Linear from 0 to the optimizer's rate, a cosine down to `min_lr`, then flat. Skipped updates do not count.

    Args:
        warmup_steps: Updates until the peak. Default: a tenth of the run.
        decay_steps: The update, counted from the start, at which `min_lr` is reached. Default: the run's last.
        min_lr: The final rate. Default: a tenth of the peak.
    """

    def __init__(
        self, warmup_steps: int | None = None, *, decay_steps: int | None = None, min_lr: float | None = None
    ) -> None:
        for name, value in (("warmup_steps", warmup_steps), ("decay_steps", decay_steps), ("min_lr", min_lr)):
            if value is not None:
                check_number(name, value, at_least=0, whole=name != "min_lr")
        self.warmup_steps, self.decay_steps, self.min_lr = warmup_steps, decay_steps, min_lr
        self._updates = 0
        self._applied = False
        self._span = (0.0, 0.0)
        self._hooks: list[Any] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:
            self._updates = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.lr_scheduler_configs or sum(isinstance(other, WarmupCosine) for other in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise UserError("WarmupCosine cannot share the learning rate with a second scheduler. Remove one of them.")
        # After a resume with other batches, the curve is that of a run which had had them from its start.
        pace = pace_of(trainer)
        run = planned_steps(trainer) - pace.step_offset  # read any earlier, this discards a checkpoint's loader state
        if self.decay_steps is None and not 0 <= run < math.inf:
            raise UserError(
                "This run's length is unknown. Set max_steps on the Trainer, or decay_steps on WarmupCosine."
            )
        decay = int(run) if self.decay_steps is None else self.decay_steps * pace.stretch
        length = int(run) if 0 <= run < math.inf else decay
        self._span = (length // 10 if self.warmup_steps is None else self.warmup_steps * pace.stretch, decay)
        peak = max(group.setdefault("initial_lr", group["lr"]) for group in _groups(trainer))
        if self.min_lr is not None and self.min_lr > peak:
            raise UserError(f"min_lr ({self.min_lr:g}) is above the learning rate ({peak:g}).")
        self._hooks = [optimizer.register_step_post_hook(self._note_update) for optimizer in trainer.optimizers]
        self._set_rates(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._set_rates(trainer)  # the peak may have moved since the last batch

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._applied = False
        self._set_rates(trainer)

    def on_train_end(self, *_: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._updates = state_dict["updates"]

    def _note_update(self, optimizer: Optimizer, *_: Any) -> None:
        # LossScaling skips by dropping the gradients. torch's scaler makes no step, or tells a fused optimizer.
        has_gradients = any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
        if has_gradients and not getattr(optimizer, "found_inf", False) and not self._applied:
            self._applied = True
            self._updates += 1

    def _set_rates(self, trainer: Trainer) -> None:
        step = max(0, self._updates - pace_of(trainer).step_offset)
        for group in _groups(trainer):
            peak = group.setdefault("initial_lr", group["lr"])
            floor = 0.1 if self.min_lr is None or not peak else min(1.0, self.min_lr / peak)
            group["lr"] = peak * warmup_cosine(step, *self._span, floor)


def _groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
