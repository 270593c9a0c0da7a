"""Replaying a decoding step as a CUDA graph. Launching its kernels one by one takes longer than running them."""

from collections.abc import Callable, Hashable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_lora._models.snapshot import runs_only_known_code
from lightning_lora._models.structure import device_of, embedding_weight
from lightning_lora._models.trial import Failure, agree, attempt
from lightning_lora._system import cuda_graphs
from lightning_lora._system.logging import notice

Step = Callable[..., Tensor]  # running it twice on the same tensors must do no more than running it once

_TOLERANCE = 0.02  # a replay runs the same kernels, but some of them add in any order

# For each model and dtype that has been tried.
_is_exact = WeakKeyDictionary[nn.Module, dict[torch.dtype, bool]]()


def may_replay(model: nn.Module) -> bool:
    return cuda_graphs.has_graphs(device_of(model)) and _verdict(model) is not False and runs_only_known_code(model)


def _verdict(model: nn.Module) -> bool | None:
    return _is_exact.get(model, {}).get(embedding_weight(model).dtype)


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
            self.is_on = self._graph is not None
            _is_exact.setdefault(self._model, {})[embedding_weight(self._model).dtype] = self.is_on
        return step(*inputs) if self._graph is None else self._graph(inputs)

    def _record(self, step: Step, inputs: Sequence[Tensor]) -> "_Graph | None":
        is_new = _verdict(self._model) is None
        graph = attempt(_Graph, step, inputs, is_new)
        if isinstance(graph, Failure):  # the step reads a result on the host, as a loop over experts does
            return None
        if not is_new:
            return graph
        found, expected = (logits.nan_to_num(0, 0, 0) for logits in (graph(inputs), step(*inputs)))
        if agree(found, expected, _TOLERANCE):
            return graph
        notice("Decoding runs without a CUDA graph, which is slower: one changed the model's logits in a trial.")
        return None


class _Graph:
    def __init__(self, step: Step, inputs: Sequence[Tensor], may_wait: bool) -> None:
        self._inputs = inputs
        outputs: list[Tensor] = []
        self._pool = cuda_graphs.GraphPool(inputs[0].device)
        self._replay = self._pool.record(lambda: outputs.append(step(*inputs)), may_wait=may_wait)
        (self._output,) = outputs

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        for recorded, given in zip(self._inputs, inputs, strict=True):
            recorded.copy_(given)
        self._replay()
        return self._output.clone()
