"""Replaying a decoding step as a CUDA graph. Launching its kernels one by one takes longer than running them."""

from collections.abc import Callable, Hashable, Sequence
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from lightning_lora._models.snapshot import runs_only_known_code
from lightning_lora._models.structure import device_of
from lightning_lora._models.trial import Failure, agree, attempt
from lightning_lora._system import cuda_graphs
from lightning_lora._system.logging import notice

Step = Callable[..., Tensor]  # running it twice on the same tensors must do no more than running it once

_TOLERANCE = 0.02  # a replay runs the same kernels, but some of them add in any order

_is_exact = WeakKeyDictionary[nn.Module, bool]()  # once a model has been tried


def may_replay(model: nn.Module) -> bool:
    return cuda_graphs.has_graphs(device_of(model)) and _is_exact.get(model, True) and runs_only_known_code(model)


class Replayer:
    """Holds the graph of the latest step."""

    def __init__(self, model: nn.Module) -> None:
        self.is_on = may_replay(model)
        self._model = model
        self._key: Hashable = None
        self._graph: _Graph | None = None
        self._has_run = False

    def run(self, key: Hashable, step: Step, inputs: Sequence[Tensor]) -> Tensor:
        """`key` must change with the inputs' shapes, and whenever a tensor that the step reads is replaced."""
        is_first = not self._has_run  # for an answer of one word, a graph would not repay itself
        self._has_run = True
        if self.is_on and not is_first and key != self._key:
            self._key = key
            self._graph = None
            self._graph = self._record(step, inputs)
            self.is_on = _is_exact[self._model] = self._graph is not None
        return step(*inputs) if self._graph is None else self._graph(inputs)

    def _record(self, step: Step, inputs: Sequence[Tensor]) -> "_Graph | None":
        graph = attempt(_Graph, step, inputs)
        if isinstance(graph, Failure):  # the step reads a result on the host, as a loop over experts does
            return None
        if self._model in _is_exact:
            return graph
        found, expected = (logits.nan_to_num(0, 0, 0) for logits in (graph(inputs), step(*inputs)))
        if agree(found, expected, _TOLERANCE):
            return graph
        notice("Decoding runs without a CUDA graph, which is slower: one changed the model's logits in a trial.")
        return None


class _Graph:
    def __init__(self, step: Step, inputs: Sequence[Tensor]) -> None:
        self._inputs = inputs
        outputs: list[Tensor] = []
        self._pool = cuda_graphs.GraphPool(inputs[0].device)
        self._replay = self._pool.record(lambda: outputs.append(step(*inputs)))
        (self._output,) = outputs

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        for recorded, given in zip(self._inputs, inputs, strict=True):
            recorded.copy_(given)
        self._replay()
        return self._output.clone()
