"""The time of each phase and each layer of a step."""

import random
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import torch
from lightning.pytorch.profilers import Profiler
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_lora._system.lightning_internals import PHASE_PREFIX

Layer: TypeAlias = tuple[str, str]  # its name, and "forward" or "backward"

OTHER = "other"
_SAMPLE_SIZE = 1024
_TRACED_SPANS = 20_000
# The last part of the names that Lightning gives its profiler.
PHASE_OF_ACTION = {
    "train_dataloader_next": "data_wait",
    **dict.fromkeys(("on_before_batch_transfer", "on_after_batch_transfer"), "transfer"),
    **dict.fromkeys(("transfer_batch_to_device", "batch_to_device"), "transfer"),
    "training_step": "forward",
    "backward": "backward",
    "configure_gradient_clipping": "unscale_clip",
    **dict.fromkeys(("optimizer_step", "optimizer_zero_grad"), "optimizer"),
    "save_checkpoint": "checkpoint",
}


class HostClock:
    def __init__(self, now: Callable[[], float] | None = None) -> None:
        self.now = now or time.perf_counter

    def has_passed(self, timestamp: float, *, wait: bool) -> bool:
        return True

    def seconds(self, start: float, end: float) -> float:
        return end - start


class CudaClock(NamedTuple):
    """Its events are read once the GPU has passed them, so the host need not wait."""

    device: torch.device

    def now(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def has_passed(self, timestamp: torch.cuda.Event, *, wait: bool) -> bool:
        if wait:
            timestamp.synchronize()
        return timestamp.query()

    def seconds(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        return start.elapsed_time(end) / 1000


class Durations:
    """Their count, their sum and a reservoir sample, in fixed memory."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0.0
        self.sample = array("d")
        self._random = random.Random(0)

    def add(self, seconds: float) -> None:
        self.count += 1
        self.total += seconds
        if len(self.sample) < _SAMPLE_SIZE:
            self.sample.append(seconds)
        elif (slot := self._random.randrange(self.count)) < _SAMPLE_SIZE:
            self.sample[slot] = seconds


class _Change(NamedTuple):
    at: Any  # seconds or a CUDA event, by the clock
    phase: str
    layer: Layer | None


class Timeline:
    """Phases nest. Time counts only for the innermost one, so the phases add up to the wall time."""

    def __init__(self, clock: HostClock | CudaClock) -> None:
        self.clock = clock
        self.steps = Durations()
        self.durations: defaultdict[str | Layer, Durations] = defaultdict(Durations)  # by phase or layer
        self.spans: deque[tuple[str, int, float, float]] = deque(maxlen=_TRACED_SPANS)  # name, track, start, end
        self.open_phases: list[str] = []
        self._layer: Layer | None = None
        self._changes = [_Change(clock.now(), OTHER, None)]
        self._unread: deque[tuple[list[_Change], bool]] = deque()
        self._step_seconds: defaultdict[str | Layer, float] = defaultdict(float)
        self._elapsed = 0.0

    def enter(self, phase: str) -> None:
        self.open_phases.append(phase)
        self._record()

    def leave(self) -> None:
        if self.open_phases and self.open_phases.pop() in ("forward", "backward"):
            self._layer = None
        self._record()

    def switch_layer(self, layer: Layer | None) -> None:
        if layer != self._layer:
            self._layer = layer
            self._record()

    def flush(self, *, step_ends: bool = False, wait: bool = False) -> None:
        """Add up the changes that the clock has passed."""
        self._record(always=True)
        self._unread.append((self._changes, step_ends))
        self._changes = self._changes[-1:]
        while self._unread and self.clock.has_passed(self._unread[0][0][-1].at, wait=wait):
            changes, ends_step = self._unread.popleft()
            self._read(changes)
            if ends_step:
                self.steps.add(self._end_step())

    def finish(self) -> None:
        """What follows the last step, such as a final validation, adds time but no step."""
        self.flush(wait=True)
        self.steps.total += self._end_step()
        self.open_phases.clear()

    def _record(self, *, always: bool = False) -> None:
        phase = self.open_phases[-1] if self.open_phases else OTHER
        if always or (phase, self._layer) != self._changes[-1][1:]:
            self._changes.append(_Change(self.clock.now(), phase, self._layer))

    def _read(self, changes: list[_Change]) -> None:
        phase_start = self._elapsed
        for change, following in pairwise(changes):
            seconds = self.clock.seconds(change.at, following.at)
            self._step_seconds[change.phase] += seconds
            if change.layer is not None:
                self._step_seconds[change.layer] += seconds
                self.spans.append((" ".join(change.layer), 2, self._elapsed, self._elapsed + seconds))
            self._elapsed += seconds
            if following.phase != change.phase or following is changes[-1]:
                self.spans.append((change.phase, 1, phase_start, self._elapsed))
                phase_start = self._elapsed

    def _end_step(self) -> float:
        """Returns the step's wall time."""
        step, self._step_seconds = self._step_seconds, defaultdict(float)
        for key, seconds in step.items():
            self.durations[key].add(seconds)
        return sum(seconds for key, seconds in step.items() if isinstance(key, str))


@cache
def _phase_of(action: str) -> str | None:
    if action.startswith(PHASE_PREFIX):
        return action.removeprefix(PHASE_PREFIX)
    if action == "[Callback]LossScaling.on_before_optimizer_step":
        return "unscale_clip"
    if action.startswith("[Callback]"):
        return "callbacks"
    return PHASE_OF_ACTION.get(action.rpartition(".")[2])


class PhaseListener(Profiler):
    """Wraps the Trainer's profiler. Unlike hooks, its actions enclose the work whatever the callbacks' order."""

    def __init__(self, timeline: Timeline, inner: Profiler) -> None:
        super().__init__()
        self.timeline, self.inner = timeline, inner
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
