"""`activation(gate) * up`, the input of a gated MLP's down projection."""

from collections.abc import Callable

import torch
from torch import Tensor

Activation = Callable[[Tensor], Tensor]


class Gate:
    """For any activation. A subclass that knows its derivative is faster."""

    def __init__(self, activation: Activation, *, is_recomputed: bool = False) -> None:
        self.activation = activation
        self.is_recomputed = is_recomputed  # under activation checkpointing

    def __call__(self, gate: Tensor) -> Tensor:
        return self.activation(gate)

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.activation(gate) * up

    def backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The product again, and the gradients of `gate` and `up`."""
        with torch.enable_grad():
            activated = self.activation(gate := gate.detach().requires_grad_())
        (grad_gate,) = torch.autograd.grad(activated, gate, grad * up)
        return activated * up, grad_gate, grad * activated
