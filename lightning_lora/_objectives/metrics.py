"""Validation metrics that add up over batches and ranks."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torchmetrics import Metric


class TokenMetrics(Metric):
    """Loss, perplexity and accuracy as means over supervised tokens, from sums, since no full logits exist."""

    full_state_update = False
    loss: Tensor
    kl: Tensor
    correct: Tensor
    tokens: Tensor

    def __init__(self, *, with_kl: bool) -> None:
        super().__init__()
        self.with_kl = with_kl
        for name, zero in {"loss": 0.0, "kl": 0.0, "correct": 0, "tokens": 0}.items():
            self.add_state(name, torch.tensor(zero), dist_reduce_fx="sum")

    def update(self, sums: Mapping[str, Tensor], tokens: int) -> None:
        """The loss is the cross-entropy, whatever is minimised."""
        self.loss, self.kl = self.loss + sums.get("cross_entropy", sums["loss"]), self.kl + sums.get("kl", 0)
        self.correct, self.tokens = self.correct + sums["correct"], self.tokens + tokens

    def compute(self) -> dict[str, Tensor]:
        loss = self.loss / self.tokens
        divergence = {"kl": self.kl / self.tokens} if self.with_kl else {}
        return {"loss": loss, "perplexity": loss.exp(), "accuracy": self.correct / self.tokens, **divergence}
