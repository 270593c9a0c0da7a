"""Next-token cross-entropy."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from lightning_lora._forward.batch import Row
from lightning_lora._objectives.base import Forward, Objective, Sums


class CrossEntropy(Objective):
    validation_sums: Sequence[str] = ("loss", "correct")

    def __call__(self, forward: Forward, rows: Sequence[Row]) -> Sums:
        scores = forward.scores(rows)
        sums = {"loss": -scores.log_probs.sum()}
        if scores.correct is not None:
            sums["correct"] = scores.correct.sum()
        return sums

    def validation_metrics(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return token_metrics(means["loss"], means["correct"])


def token_metrics(cross_entropy: Tensor, token_accuracy: Tensor) -> dict[str, Tensor]:
    return {"loss": cross_entropy, "perplexity": cross_entropy.exp(), "accuracy": token_accuracy}
