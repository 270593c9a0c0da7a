"""Turning timestamps into the time of each phase and each layer."""

import random
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import torch

Layer: TypeAlias = tuple[str, str]  # its name, and "forward" or "backward"

OTHER = "other"
_SAMPLE_SIZE = 1024
_TRACED_SPANS = 20_000


class HostClock:
    def __init__(self, now: Callable[[], float] | None = None) -> None:
        self.now = now or time.perf_counter

    def has_passed(self, timestamp: float, *, wait: bool) -> bool:
        return True

    def seconds(self, start: float, end: float) -> float:
        return end - start


class CudaClock:
    """Its events are read once the GPU has passed them, so the host need not wait."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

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
