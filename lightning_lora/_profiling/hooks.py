"""Telling a timeline which phase and which layer are running."""

from functools import cache

from lightning.pytorch.profilers import Profiler
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_lora._profiling.timeline import Timeline
from lightning_lora._system.phases import PREFIX

# The last part of the names that Lightning gives its profiler.
PHASE_OF_ACTION = {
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
    return PHASE_OF_ACTION.get(action.rpartition(".")[2])


class PhaseListener(Profiler):
    """Wraps the Trainer's profiler. Unlike hooks, its actions enclose the work whatever the callbacks' order."""

    def __init__(self, timeline: Timeline, inner: Profiler) -> None:
        super().__init__()
        self.timeline = timeline
        self.inner = inner
        self.validating = False
        self._actions: list[str] = []

    def start(self, action_name: str) -> None:
        self.inner.start(action_name)
        phase = _phase_of(action_name)
        is_part_of_another = self.validating or "checkpoint" in self.timeline.open_phases
        if phase == "checkpoint" or (phase and not is_part_of_another):
            self._actions.append(action_name)
            self.timeline.enter(phase)

    def stop(self, action_name: str) -> None:
        if self._actions and self._actions[-1] == action_name:
            self._actions.pop()
            self.timeline.leave()
        self.inner.stop(action_name)

    def set_validating(self, validating: bool) -> None:
        """This is called inside a callback's action, so the phase goes below the open ones."""
        self.validating = validating
        if validating:
            self.timeline.open_phases.insert(0, "validation")
        else:
            self.timeline.open_phases.remove("validation")


def watch_layer(name: str, layer: nn.Module, timeline: Timeline) -> list[RemovableHandle]:
    """Recomputation under activation checkpointing counts as backward."""

    def direction() -> str | None:
        return next((phase for phase in reversed(timeline.open_phases) if phase in ("forward", "backward")), None)

    def enter(*_: object) -> None:
        if current := direction():
            timeline.switch_layer((name, current))

    def leave(_: nn.Module, __: object, output: object) -> None:
        if direction() != "forward":
            return
        timeline.switch_layer(None)
        # A module's own backward hook fires too early when its inputs are frozen.
        first = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(first, Tensor) and first.requires_grad:
            first.register_hook(lambda _: enter() if direction() == "backward" else None)

    return [layer.register_forward_pre_hook(enter, prepend=True), layer.register_forward_hook(leave)]
