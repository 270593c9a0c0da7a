"""Replaying a decoding step as a CUDA graph. Launching its kernels one by one takes longer than running them."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_lora._models.structure import device_of
from lightning_lora._models.trial import Failure, agree, attempt
from lightning_lora._system.logging import notice

Step = Callable[..., Tensor]  # running it twice on the same tensors must do no more than running it once

_TOLERANCE = 0.02  # a replay runs the same kernels, but some of them add in any order

_is_exact = WeakKeyDictionary[nn.Module, bool]()  # once a model has been tried


def may_replay(model: nn.Module) -> bool:
    return has_graphs(device_of(model)) and _is_exact.get(model, True)


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class Replayer:
    """Holds one graph. A step is recorded the second time in a row that it has the same key."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._key: Hashable = None
        self._inputs: Sequence[Tensor] = ()
        self._replay: Callable[[], Tensor] | None = None

    def run(self, key: Hashable, step: Step, inputs: Sequence[Tensor]) -> Tensor:
        """`key` must change with the inputs' shapes, and whenever a tensor that the step reads is replaced."""
        if key != self._key or not may_replay(self._model):
            self._key = key
            self._replay = None
            return step(*inputs)
        if self._replay is not None:
            for recorded, given in zip(self._inputs, inputs, strict=True):
                recorded.copy_(given)
            return self._replay().clone()
        self._inputs = inputs
        if self._model not in _is_exact:
            return self._try(step)
        self._replay = record(lambda: step(*inputs), inputs[0].device)
        return self._replay().clone()

    def _try(self, step: Step) -> Tensor:
        """A step that reads a result on the host, as a loop over experts does, cannot be recorded."""
        device = self._inputs[0].device
        _is_exact[self._model] = False
        with refusing_to_wait():
            expected = attempt(step, *self._inputs)
        if isinstance(expected, Failure):
            return step(*self._inputs)
        replay = attempt(record, lambda: step(*self._inputs), device)
        if isinstance(replay, Failure):
            notice(f"Decoding runs without a CUDA graph, which is slower: {replay.reason('one')}.")
        elif not agree(replay().nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0), _TOLERANCE):
            notice("Decoding runs without a CUDA graph, which is slower: one changed the model's logits in a trial.")
        else:
            _is_exact[self._model] = True
            self._replay = replay
        return expected


def record(run: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Nothing runs yet. Each replay overwrites the result of the one before."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@contextmanager
def refusing_to_wait() -> Iterator[None]:
    """An operation that would wait for the GPU raises an error."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
