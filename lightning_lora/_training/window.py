"""The batches between two optimizer steps, and the mean over all their supervised tokens on all ranks."""

import torch
from torch import Tensor, nn

_SMALLEST_UNIT = 64


class Window:
    """Lightning would average the batches' means. Here each batch gives its summed loss over one constant, `unit`,
    and `close` puts the window's true token count in its place."""

    def __init__(self, first_supervised: int, batches: int) -> None:
        self.batches = batches
        # Near a batch's own count, so that fp16 gradients have the size of a mean's.
        self.unit = max(first_supervised, 1 if batches == 1 else _SMALLEST_UNIT)
        self.tokens = self.supervised = 0
        self.loss: Tensor | float = 0.0

    def add(self, loss: Tensor, supervised: int, tokens: int) -> None:
        self.loss = self.loss + loss
        self.supervised += supervised
        self.tokens += tokens

    def close(self, parameters: list[nn.Parameter], world_size: int) -> None:
        """Leave the gradient of the mean in `parameters`, the same on every rank."""
        divisor = self.unit * self.batches
        if world_size > 1:
            self._sum_over_ranks(parameters, divisor)
        for parameter in parameters:
            if not self.supervised:
                parameter.grad = None  # or momentum and weight decay would still move it
            elif parameter.grad is not None and world_size == 1 and divisor != self.supervised:
                parameter.grad.mul_(divisor / self.supervised)

    def _sum_over_ranks(self, parameters: list[nn.Parameter], divisor: int) -> None:
        """In one message, which every rank sends whatever it saw, and alike under DDP and FSDP2."""
        grads = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
        totals = torch.tensor([0, self.supervised, self.tokens], dtype=torch.float32, device=grads[0].device)
        totals[0] = self.loss
        flat = torch.cat([*grads, totals])
        flat[:-3].mul_(divisor)
        torch.distributed.all_reduce(flat)
        self.loss = flat[-3].clone()
        self.supervised, self.tokens = map(round, flat[-2:].tolist())
        means = flat[:-3].div_(max(1, self.supervised)).split([p.numel() for p in parameters])
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.grad = mean.view_as(parameter).to(parameter.dtype)
