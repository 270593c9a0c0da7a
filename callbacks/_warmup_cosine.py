"""A linear warmup and a cosine decay of the learning rate."""

import math
from contextlib import ExitStack

from lightning import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from lightning_lora._context import context_of, planned_steps
from lightning_lora._system.lightning_internals import callbacks_of
from lightning_lora._system.types import Checkpoint
from lightning_lora.errors import UserError, check_number


def warmup_cosine(step: int, warmup: float, decay: float, floor: float) -> float:
    """The fraction of the peak rate after `step` updates."""
    if step < warmup:
        return step / warmup
    if step >= decay:
        return floor
    remaining = (1 + math.cos(math.pi * (step - warmup) / (decay - warmup))) / 2
    return floor + (1 - floor) * remaining


class WarmupCosine(Callback):
    """The learning rate schedule: a linear warmup, then a cosine decay to `min_lr`. Skipped updates do not count.

    Args:
        warmup_steps: Updates until the peak. Default: a tenth of the run.
        decay_steps: Updates until `min_lr`, warmup included. Default: the whole run.
        min_lr: The final rate. Default: a tenth of the peak. Several parameter groups keep their ratios.
    """

    def __init__(
        self, warmup_steps: int | None = None, *, decay_steps: int | None = None, min_lr: float | None = None
    ) -> None:
        for name, value in (("warmup_steps", warmup_steps), ("decay_steps", decay_steps), ("min_lr", min_lr)):
            if value is not None:
                check_number(name, value, at_least=0, whole=name != "min_lr")
        self.warmup_steps, self.decay_steps, self.min_lr = warmup_steps, decay_steps, min_lr
        self._updates = 0
        self._batch_counted = False
        self._hooks = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:
            self._updates = 0

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        if trainer.lr_scheduler_configs or len(callbacks_of(trainer, WarmupCosine)) > 1:
            raise UserError("WarmupCosine cannot share the learning rate with a second scheduler. Remove one of them.")
        # After a resume with another batch size, follow the curve of a run that always had that size.
        pace = context_of(trainer.lightning_module).pace
        steps = planned_steps(trainer) - pace.step_offset  # read any earlier, this discards the loader's saved state
        is_finite = 0 <= steps < math.inf
        if self.decay_steps is None and not is_finite:
            raise UserError("The run's length is unknown. Set the Trainer's max_steps, or WarmupCosine's decay_steps.")
        self._decay = int(steps) if self.decay_steps is None else self.decay_steps * pace.stretch
        length = int(steps) if is_finite else self._decay
        self._warmup = length // 10 if self.warmup_steps is None else self.warmup_steps * pace.stretch

        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        peak = max(group.get("initial_lr", group["lr"]) for group in groups)
        if self.min_lr is not None and self.min_lr > peak:
            raise UserError(f"min_lr ({self.min_lr:g}) is above the learning rate ({peak:g}).")
        for optimizer in trainer.optimizers:
            self._hooks.enter_context(optimizer.register_step_post_hook(self._count_update))
        self._set_rates(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        self._set_rates(trainer)  # the peak may have moved since the last batch

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self._batch_counted = False
        self._set_rates(trainer)

    def on_train_end(self, *_: object) -> None:
        self._hooks.close()

    def on_exception(self, *_: object) -> None:
        self._hooks.close()

    def state_dict(self) -> Checkpoint:
        return {"updates": self._updates}

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        self._updates = state_dict["updates"]

    def _count_update(self, optimizer: Optimizer, *_: object) -> None:
        # To skip, LossScaling drops the gradients. torch's scaler makes no step, or sets `found_inf`.
        has_gradients = any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
        if has_gradients and not getattr(optimizer, "found_inf", False) and not self._batch_counted:
            self._batch_counted = True
            self._updates += 1

    def _set_rates(self, trainer: Trainer) -> None:
        context = context_of(trainer.lightning_module)
        step = max(0, self._updates - context.pace.step_offset)
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        peaks = [group.setdefault("initial_lr", group["lr"]) for group in groups]
        own_rate = context.learning_rate
        reference = own_rate if own_rate in peaks else max(peaks)  # the peak of the group that ends at min_lr
        floor = 0.1 if self.min_lr is None or not reference else min(1.0, self.min_lr / reference)
        for group, peak in zip(groups, peaks, strict=True):
            group["lr"] = peak * warmup_cosine(step, self._warmup, self._decay, floor)
