"""Validation metrics that add up over batches and ranks."""

import torch
from torch import Tensor
from torchmetrics import Metric


class TokenMetrics(Metric):
    """Loss, perplexity and accuracy as means over supervised tokens, from sums, since no full logits exist."""

    full_state_update = False
    loss: Tensor
    correct: Tensor
    tokens: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("loss", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("correct", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("tokens", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, loss: Tensor, correct: Tensor, tokens: int) -> None:
        self.loss, self.correct, self.tokens = self.loss + loss, self.correct + correct, self.tokens + tokens

    def compute(self) -> dict[str, Tensor]:
        loss = self.loss / self.tokens
        return {"loss": loss, "perplexity": loss.exp(), "accuracy": self.correct / self.tokens}
