"""Backward passes that run early, to free their activations, and count only once the step's loss gets its own."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lightning_lora._system.types import AutogradContext


class DeferredGradient:
    """Keeps the gradient of a sum of losses apart from the parameters' `.grad`."""

    def __init__(self, parameters: Sequence[nn.Parameter], scale: float) -> None:
        """`scale` is about the gradient that the losses will get. In fp16, it keeps theirs within range."""
        self.parameters, self.scale = parameters, scale
        self.grads: list[Tensor | None] = [None] * len(parameters)

    def add(self, loss: Tensor) -> None:
        is_first = all(grad is None for grad in self.grads)
        self._swap()
        try:
            (loss * self.scale).backward()
        finally:
            self._swap()
        if is_first and self.parameters[0].is_cpu:
            self._join()

    def as_loss(self) -> Tensor:
        """A zero that has the gradient of the losses added so far."""
        return _HandOver.apply(self.grads, self.scale, *self.parameters)

    def _join(self) -> None:
        """They were made among the activations. Left there, they would cut the heap into gaps too small to use."""
        places = [index for index, grad in enumerate(self.grads) if grad is not None and grad.dtype == torch.float32]
        grads = [cast(Tensor, self.grads[index]) for index in places]
        if grads:
            parts = torch.cat([grad.flatten() for grad in grads]).split([grad.numel() for grad in grads])
            for index, part in zip(places, parts, strict=True):
                self.grads[index] = part.view_as(self.parameters[index])

    def _swap(self) -> None:
        for index, parameter in enumerate(self.parameters):
            parameter.grad, self.grads[index] = self.grads[index], parameter.grad


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, grads: list[Tensor | None], scale: float, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        ctx.scale = scale
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    @once_differentiable
    def backward(ctx: AutogradContext, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad_loss / ctx.scale
        return None, None, *(None if grad is None else grad * factor for grad in ctx.saved_tensors)
