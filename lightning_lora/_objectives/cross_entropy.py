"""Next-token cross-entropy, or a subclass's own loss for each token."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from torch import Tensor

from lightning_lora._forward.batch import Row
from lightning_lora._objectives.base import Forward, Objective, Sums

# Sums of a validation pass, named so that no metric of a subclass takes their place.
CORRECT, CROSS_ENTROPY = "_correct", "_cross_entropy"


class CrossEntropy(Objective):
    is_supervised = True
    takes_own_loss = True
    leading_metrics = MappingProxyType(
        {"loss": "validation loss", "perplexity": "perplexity", "accuracy": "token accuracy"}
    )

    def __call__(self, forward: Forward, rows: Sequence[Row]) -> Sums:
        scores = forward.scores(rows)
        cross_entropy = -scores.log_probs.sum()
        sums = forward.custom_loss(scores.log_probs, rows) if forward.custom_loss else {"loss": cross_entropy}
        if scores.correct is not None:
            sums |= {CORRECT: scores.correct.sum(), CROSS_ENTROPY: cross_entropy}
        return sums

    def validation_metrics(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return token_metrics(means)


def token_metrics(means: Mapping[str, Tensor]) -> dict[str, Tensor]:
    usual = {"loss": means["loss"], "perplexity": means[CROSS_ENTROPY].exp(), "accuracy": means[CORRECT]}
    return usual | {name: mean for name, mean in means.items() if name not in (CORRECT, CROSS_ENTROPY)}
