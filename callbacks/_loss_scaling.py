"""Loss scaling for fp16, and a guard against non-finite gradients in any dtype."""

import warnings

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_lora._system.lightning_internals import callbacks_of, clips_gradients_itself, run_first, turn_off_scaler
from lightning_lora._system.types import Checkpoint
from lightning_lora.errors import DivergedError, UserError, check_number

_FP16_SCALE = 65536.0
_SKIPS_AT_THE_END = 5
_WAY_OUT = (
    "Lower the learning rate, use bfloat16 or float32 in place of float16, or look for NaN in the data and the base "
    "model."
)


class LossScaling(Callback):
    """Scales the loss, unscales the gradients, and skips updates that overflow.

    Args:
        init_scale: The first scale. Default: 65536 in fp16, and otherwise a fixed 1.
        enabled: Whether to scale and to skip at all.
        dynamic: Whether the scale shrinks and grows.
        growth_factor: Multiplies the scale when it grows.
        growth_interval: Steps without an overflow before the scale grows.
        backoff_factor: Multiplies the scale after an overflow.
        min_scale: The smallest scale.
        max_scale: The largest scale.
        max_consecutive_skips: The run stops after this many skipped updates in a row.
    """

    def __init__(
        self,
        init_scale: float | None = None,
        *,
        enabled: bool = True,
        dynamic: bool = True,
        growth_factor: float = 2,
        growth_interval: int = 2000,
        backoff_factor: float = 0.5,
        min_scale: float = 1,
        max_scale: float = 2**24,
        max_consecutive_skips: int = 50,
    ) -> None:
        check_number("growth_factor", growth_factor, at_least=1)
        check_number("growth_interval", growth_interval, at_least=1, whole=True)
        check_number("backoff_factor", backoff_factor, above=0, below=1)
        check_number("min_scale", min_scale, above=0)
        check_number("max_scale", max_scale, at_least=min_scale)
        check_number("max_consecutive_skips", max_consecutive_skips, at_least=1, whole=True)
        if init_scale is not None:
            check_number("init_scale", init_scale, above=0)
            if dynamic and not min_scale <= init_scale <= max_scale:
                raise UserError(f"init_scale ({init_scale:g}) must lie between min_scale and max_scale.")
        self.init_scale, self.enabled, self.dynamic = init_scale, enabled, dynamic
        self.growth_factor, self.growth_interval, self.backoff_factor = growth_factor, growth_interval, backoff_factor
        self.min_scale, self.max_scale, self.max_consecutive_skips = min_scale, max_scale, max_consecutive_skips
        self._scaling: bool
        self._last_loss: Tensor | None
        self._reset()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self.enabled or stage != "fit":
            return
        _check_setup(trainer, pl_module)
        turn_off_scaler(trainer)
        run_first(trainer, self)  # the other callbacks must see unscaled gradients
        if trainer.global_step == 0:
            self._reset()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.enabled:
            return
        _check_optimizers(trainer, pl_module)
        fp16 = trainer.precision == "16-mixed" or any(p.dtype == torch.float16 for p in pl_module.parameters())
        scaling = fp16 or self.init_scale is not None
        if scaling != self._scaling or not self.dynamic:  # otherwise keep the checkpoint's scale
            default = min(max(_FP16_SCALE, self.min_scale), self.max_scale) if fp16 else 1
            self.scale = float(self.init_scale or default)
            self._scaling = scaling

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._last_loss = loss.detach()
        if self.enabled and self.scale != 1:
            loss.register_hook(lambda grad: grad * self.scale)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not self.enabled:
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        grads = [p.grad for p in parameters if p.grad is not None]
        if self.scale != 1:
            for grad in grads:
                grad.mul_(1 / self.scale)
        if trainer.strategy.reduce_boolean_decision(not _finite(grads), all=False):
            for parameter in parameters:
                parameter.grad = None  # optimizers leave such a parameter and its state alone
            self._count_skip()
        elif grads:
            self._count_good_step()
        pl_module.log_dict({"loss_scale": self.scale, "skipped_steps": float(self.skipped_steps)})
        if self._skips_in_a_row >= self.max_consecutive_skips:
            raise DivergedError(
                f"The gradients were infinite or NaN in {self._skips_in_a_row} steps in a row, down to a loss scale "
                f"of {self.scale:g}. Those steps were skipped. {_WAY_OUT}"
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A short run may end before `max_consecutive_skips`. An overflow of the scale alone leaves the loss finite."""
        if not self.enabled or self._skips_in_a_row < _SKIPS_AT_THE_END or self._last_loss is None:
            return
        if trainer.strategy.reduce_boolean_decision(not bool(self._last_loss.isfinite().all()), all=False):
            raise DivergedError(
                f"The loss is infinite or NaN at the end of the run, and its last {self._skips_in_a_row} steps were "
                f"skipped. {_WAY_OUT}"
            )

    def state_dict(self) -> Checkpoint:
        streaks = {"good_steps": self._good_steps, "skips_in_a_row": self._skips_in_a_row}
        return {"scale": self.scale, "scaling": self._scaling, "skipped_steps": self.skipped_steps, **streaks}

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        if self.enabled:
            self.scale, self._scaling = state_dict["scale"], state_dict["scaling"]
        self.skipped_steps, self._good_steps = state_dict["skipped_steps"], state_dict["good_steps"]
        self._skips_in_a_row = state_dict["skips_in_a_row"]

    def _reset(self) -> None:
        self.scale = float(self.init_scale or 1) if self.enabled else 1.0
        self.skipped_steps = self._good_steps = self._skips_in_a_row = 0
        self._scaling = self.init_scale is not None
        self._last_loss = None

    def _count_skip(self) -> None:
        self._good_steps = 0
        self.skipped_steps += 1
        self._skips_in_a_row += 1
        if self.dynamic and self._scaling:
            self.scale = float(max(self.scale * self.backoff_factor, self.min_scale))

    def _count_good_step(self) -> None:
        self._skips_in_a_row = 0
        self._good_steps += 1
        if self.dynamic and self._scaling and self._good_steps >= self.growth_interval:
            self.scale = float(min(self.scale * self.growth_factor, self.max_scale))
            self._good_steps = 0


def _finite(grads: list[Tensor]) -> bool:
    dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    dense = [grad.to_local() if hasattr(grad, "to_local") else grad for grad in dense]  # the ranks agree afterwards
    return bool(torch.nn.utils.get_total_norm(dense).isfinite())


def _check_setup(trainer: Trainer, module: LightningModule) -> None:
    if not module.automatic_optimization:
        raise UserError(
            "LossScaling needs automatic optimization: it cannot tell which loss feeds which optimizer. "
            "Leave it out; in a LoRAModule, return [] from configure_callbacks."
        )
    if trainer.precision in ("16-true", "bf16-true"):
        mixed = trainer.precision.replace("true", "mixed")
        raise UserError(f"precision={trainer.precision!r} keeps no fp32 copy of the trained weights. Use {mixed!r}.")
    if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy):
        raise UserError(f"{type(trainer.strategy).__name__} handles gradients itself. Use strategy 'ddp' or 'fsdp2'.")
    if sum(scaling.enabled for scaling in callbacks_of(trainer, LossScaling)) > 1:
        raise UserError("The Trainer has two LossScaling callbacks. Keep one.")


def _check_optimizers(trainer: Trainer, module: LightningModule) -> None:
    stock_clipping = trainer.gradient_clip_val and not clips_gradients_itself(module)
    if stock_clipping and trainer.gradient_clip_algorithm == "value":
        raise UserError("Lightning's clipping by value fails on a skipped step. Clip by norm with LossScaling.")
    for optimizer in trainer.optimizers:
        if isinstance(optimizer, LBFGS):
            raise UserError("LossScaling cannot skip a step of LBFGS, which takes several gradients in one.")
        if stock_clipping and optimizer.defaults.get("fused") and isinstance(trainer.precision_plugin, MixedPrecision):
            raise UserError("Lightning cannot clip for a fused optimizer in mixed precision. Set fused=False.")
        if any(p.dtype == torch.float16 and p.requires_grad for g in optimizer.param_groups for p in g["params"]):
            raise UserError("Some trained weights are fp16, where small updates vanish. Keep them in fp32.")
    if trainer.lr_scheduler_configs:
        warnings.warn("The module's own scheduler also moves on skipped steps. WarmupCosine does not.", stacklevel=2)
