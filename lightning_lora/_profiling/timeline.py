"""Turning moments into time per phase and per layer."""

from collections import defaultdict, deque
from itertools import pairwise
from typing import Any, NamedTuple

from lightning_lora._profiling.clocks import CudaClock, HostClock
from lightning_lora._profiling.series import Series

OTHER = "other"
_TRACED_SPANS = 20_000


class _Moment(NamedTuple):
    """From `mark` on, the time goes to this phase and layer."""

    mark: Any
    phase: str
    layer: tuple[str, str] | None  # its name, and "forward" or "backward"


class Timeline:
    """Phases nest, and each moment belongs to the innermost one alone, so that their times add up to the wall time."""

    def __init__(self, clock: HostClock | CudaClock) -> None:
        self.clock = clock
        self.phases: defaultdict[str, Series] = defaultdict(Series)
        self.layers: defaultdict[tuple[str, str], Series] = defaultdict(Series)
        self.steps = Series()
        self.wall = 0.0
        self.spans: deque[tuple[str, int, float, float]] = deque(maxlen=_TRACED_SPANS)  # name, track, start, seconds
        self.open: list[str] = []
        self._layer: tuple[str, str] | None = None
        self._moments = [_Moment(clock.mark(), OTHER, None)]
        self._unread: deque[tuple[list[_Moment], bool]] = deque()
        self._phase_seconds: defaultdict[str, float] = defaultdict(float)
        self._layer_seconds: defaultdict[tuple[str, str], float] = defaultdict(float)

    @property
    def phase(self) -> str:
        return self.open[-1] if self.open else OTHER

    def enter(self, phase: str) -> None:
        self.open.append(phase)
        self._mark()

    def leave(self) -> None:
        if self.open and self.open.pop() in ("forward", "backward"):
            self._layer = None
        self._mark()

    def switch_layer(self, layer: tuple[str, str] | None) -> None:
        if layer != self._layer:
            self._layer = layer
            self._mark()

    def cut(self, *, step_ends: bool = False, wait: bool = False) -> None:
        """Add up what the clock has passed."""
        self._moments.append(_Moment(self.clock.mark(), self.phase, self._layer))
        self._unread.append((self._moments, step_ends))
        self._moments = self._moments[-1:]
        while self._unread and self.clock.ready(self._unread[0][0][-1].mark, wait=wait):
            self._read(*self._unread.popleft())

    def finish(self) -> None:
        """What follows the last step, such as a final validation, counts for the phases but is no step."""
        self.cut(wait=True)
        self.steps.total += sum(self._phase_seconds.values())
        self._close_phases()
        self.open.clear()

    def _mark(self) -> None:
        if (self.phase, self._layer) != self._moments[-1][1:]:
            self._moments.append(_Moment(self.clock.mark(), self.phase, self._layer))

    def _read(self, moments: list[_Moment], step_ends: bool) -> None:
        phase_start = self.wall
        for moment, following in pairwise(moments):
            seconds = self.clock.between(moment.mark, following.mark)
            self._phase_seconds[moment.phase] += seconds
            if moment.layer is not None:
                self._layer_seconds[moment.layer] += seconds
                self.spans.append((" ".join(moment.layer), 2, self.wall, seconds))
            self.wall += seconds
            if following.phase != moment.phase or following is moments[-1]:
                self.spans.append((moment.phase, 1, phase_start, self.wall - phase_start))
                phase_start = self.wall
        if step_ends:
            self.steps.add(sum(self._phase_seconds.values()))
            self._close_phases()

    def _close_phases(self) -> None:
        for phase, seconds in self._phase_seconds.items():
            self.phases[phase].add(seconds)
        for layer, seconds in self._layer_seconds.items():
            self.layers[layer].add(seconds)
        self._phase_seconds.clear()
        self._layer_seconds.clear()
