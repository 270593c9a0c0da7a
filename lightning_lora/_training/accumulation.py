"""The batches between two optimizer steps, and the mean over all their supervised tokens on all ranks."""

from collections.abc import Mapping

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
        self.sums: dict[str, Tensor] = {}

    def add(self, sums: Mapping[str, Tensor], supervised: int, tokens: int) -> None:
        self.sums = added(self.sums, sums)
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
        counts = torch.tensor([self.supervised, self.tokens], dtype=torch.float32, device=grads[0].device)
        flat = torch.cat([*grads, torch.stack(list(self.sums.values())), counts])
        gradient, sums, counts = flat.split([len(flat) - len(self.sums) - 2, len(self.sums), 2])
        gradient.mul_(divisor)
        torch.distributed.all_reduce(flat)
        self.sums = dict(zip(self.sums, sums.clone(), strict=True))
        self.supervised, self.tokens = map(round, counts.tolist())
        means = gradient.div_(max(1, self.supervised)).split([p.numel() for p in parameters])
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.grad = mean.view_as(parameter).to(parameter.dtype)


def added(totals: Mapping[str, Tensor], sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: totals.get(name, 0) + value.detach() for name, value in sums.items()}
