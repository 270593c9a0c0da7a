"""Listening to the actions that Lightning reports to its profiler."""

from functools import cache

from lightning.pytorch.profilers import Profiler

from lightning_lora._profiling.timeline import Timeline
from lightning_lora._system.phases import PREFIX

_PHASE_OF_ACTION = {
    "train_dataloader_next": "data_wait",
    "on_before_batch_transfer": "transfer",
    "transfer_batch_to_device": "transfer",
    "batch_to_device": "transfer",
    "on_after_batch_transfer": "transfer",
    "training_step": "forward",
    "backward": "backward",
    "configure_gradient_clipping": "unscale_clip",
    "optimizer_step": "optimizer",
    "optimizer_zero_grad": "optimizer",
    "save_checkpoint": "checkpoint",
}


@cache
def _phase_of(action: str) -> str | None:
    if action.startswith(PREFIX):
        return action.removeprefix(PREFIX)
    if action == "[Callback]LossScaling.on_before_optimizer_step":
        return "unscale_clip"
    if action.startswith("[Callback]"):
        return "callbacks"
    return _PHASE_OF_ACTION.get(action.rpartition(".")[2])


class Tap(Profiler):
    """Stands before the Trainer's own profiler. Unlike hooks, actions bracket the work in any order of callbacks."""

    def __init__(self, timeline: Timeline, inner: Profiler) -> None:
        super().__init__()
        self.timeline, self.inner = timeline, inner
        self.validating = False
        self._entered: list[str] = []

    def start(self, action_name: str) -> None:
        self.inner.start(action_name)
        phase = _phase_of(action_name)
        if phase == "checkpoint" or (phase and not self.validating and "checkpoint" not in self.timeline.open):
            self._entered.append(action_name)
            self.timeline.enter(phase)

    def stop(self, action_name: str) -> None:
        if self._entered and self._entered[-1] == action_name:
            self._entered.pop()
            self.timeline.leave()
        self.inner.stop(action_name)

    def set_validating(self, validating: bool) -> None:
        """Called inside a callback's own action, so the phase goes underneath the open ones."""
        self.validating = validating
        if validating:
            self.timeline.open.insert(0, "validation")
        else:
            self.timeline.open.remove("validation")
