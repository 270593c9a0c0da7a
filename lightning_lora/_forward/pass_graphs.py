"""The CUDA graphs of a model's forward and backward pass, one pair for each shape, as an autograd function."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lightning_lora._forward.batch import to_device
from lightning_lora._forward.fixed_packing import FixedPacking, Shape
from lightning_lora._forward.packing import Packing
from lightning_lora._models.patching import attributes_set
from lightning_lora._models.structure import trained_parameters
from lightning_lora._models.trial import Unsupported
from lightning_lora._system import cuda_graphs
from lightning_lora._system.types import AutogradContext

States = Callable[[Packing], Tensor]  # runs the model, and returns (tokens, hidden)


class _Pair(NamedTuple):
    filled: Tensor  # the numbers of its `FixedPacking`
    forward: cuda_graphs.Replay
    backward: cuda_graphs.Replay
    is_reached: list[bool]  # for each trained parameter, whether it gets a gradient


class PassGraphs:
    """All share their memory, so it holds the activations of only the latest forward pass."""

    def __init__(self, model: nn.Module, states: Tensor) -> None:
        """`states` is (the most tokens, hidden). It takes each pass's output, and then its gradient."""
        self._trained = trained_parameters(model)
        self.pairs: dict[Shape, _Pair] = {}
        self._states = states
        self._gradient = states.new_zeros(sum(map(Tensor.numel, self._trained)), dtype=torch.float32)
        self._pool = cuda_graphs.GraphPool(states.device)
        self._in_memory: Tensor | None = None  # the numbers of the pass whose activations are

    def record(self, model: nn.Module, run: States, shape: Shape, packing: Packing, needed_bytes: int) -> None:
        self._pool.reserve(needed_bytes)
        filled = to_device(shape.fill(packing), self._states.device)
        states = self._states[: shape.tokens]
        outputs: list[Tensor] = []
        is_reached: list[bool] = []

        def forward() -> None:
            outputs.append(run(FixedPacking(shape, filled)))
            if not outputs[0].requires_grad:
                raise Unsupported("no gradient reaches its adapters")
            states.copy_(outputs[0].detach())

        def backward() -> None:
            gradients = torch.autograd.grad(outputs.pop(), twins, states, allow_unused=True)
            is_reached.extend(gradient is not None for gradient in gradients)
            parts = [gradient.flatten().float() for gradient in gradients if gradient is not None]
            torch.cat(parts, out=self._gradient[: sum(map(len, parts))])

        self._in_memory = None
        with _with_twins(model, self._trained) as twins:
            self.pairs[shape] = _Pair(filled, self._pool.record(forward), self._pool.record(backward), is_reached)

    def run(self, shape: Shape, packing: Packing) -> Tensor:
        """(tokens, hidden), with a gradient."""
        filled = to_device(shape.fill(packing), self._states.device)
        return _Replayed.apply(self, shape, filled, sum(packing.own), *self._trained)

    def forward(self, shape: Shape, filled: Tensor) -> Tensor:
        pair = self.pairs[shape]
        pair.filled.copy_(filled)
        pair.forward()
        self._in_memory = filled
        return self._states

    def backward(self, shape: Shape, filled: Tensor, grad: Tensor) -> list[Tensor | None]:
        if self._in_memory is not filled:  # another pass came between, or this is a second backward pass
            self.forward(shape, filled)
        pair = self.pairs[shape]
        self._states[: len(grad)] = grad
        self._states[len(grad) : shape.tokens].zero_()
        pair.backward()
        self._in_memory = None
        sizes = [parameter.numel() * reached for parameter, reached in zip(self._trained, pair.is_reached, strict=True)]
        parts = self._gradient[: sum(sizes)].clone().split_with_sizes(sizes)
        found = zip(self._trained, parts, pair.is_reached, strict=True)
        return [part.view(parameter.shape) if reached else None for parameter, part, reached in found]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext, graphs: PassGraphs, shape: Shape, filled: Tensor, tokens: int, *_trained: Tensor
    ) -> Tensor:
        ctx.graphs, ctx.shape, ctx.filled = graphs, shape, filled
        return graphs.forward(shape, filled)[:tokens].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *ctx.graphs.backward(ctx.shape, ctx.filled, grad)


@contextmanager
def _with_twins(model: nn.Module, trained: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """New parameters on the same memory. The real ones have hooks, and belong to another stream than the recording."""
    twins = {parameter: nn.Parameter(parameter.detach()) for parameter in trained}
    with ExitStack() as undo:
        for module in model.modules():
            own = module.named_parameters(recurse=False, remove_duplicate=False)
            if swapped := {name: twins[parameter] for name, parameter in own if parameter in twins}:
                undo.enter_context(attributes_set(module, **swapped))
        yield list(twins.values())
