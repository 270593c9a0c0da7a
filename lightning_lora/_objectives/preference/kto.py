"""KTO: a loss for each answer that is labelled desirable or undesirable."""

from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest

import numpy as np
import torch
from torch import Tensor

from lightning_lora._context import DESIRABLE, ExampleNeeds
from lightning_lora._forward.batch import IGNORE_INDEX, Batch, Row, to_device
from lightning_lora._hub.source import max_positions
from lightning_lora._objectives.base import Forward, Sums
from lightning_lora._objectives.preference.losses import kto_losses, rewards
from lightning_lora._objectives.preference.objective import PreferenceObjective
from lightning_lora._system.lightning_internals import trainer_of
from lightning_lora.errors import UserError

_SIDES = ("chosen", "rejected")  # the desirable answers and the others are logged under the names that pairs have


class KTO(PreferenceObjective):
    needs = ExampleNeeds(preference="labels")
    settings = (*PreferenceObjective.settings, "desirable_weight", "undesirable_weight")
    _kl: float  # of the batch whose passes are running

    def check_batch_size(self, examples: int | None) -> None:
        if examples == 1:
            raise UserError(
                "kto compares each answer with others in its batch, so batch_size must be at least 2.",
                setting="batch_size",
            )

    def prepare(self, batch: Batch, forward: Forward) -> Batch:
        if batch.rows != batch.all_rows:
            raise UserError("kto needs at least one label in each row of the batch.")
        super().prepare(batch, forward)
        self._kl = 0.0
        if self._reference_log_probs is not None:
            with forward.phase("reference"):
                self._kl = self._estimate_kl(forward, batch.rows)
        return batch

    def __call__(self, forward: Forward, rows: Sequence[Row]) -> Sums:
        rows, answers = self._answers(forward, rows)
        desirable = to_device(np.array([row.extras[DESIRABLE] for row in rows], bool), forward.device)
        kl, earned = torch.full_like(answers.lengths, self._kl), rewards(self.weights, answers).detach()
        gain = answers.log_ratios.detach() - kl
        values = {
            "loss": kto_losses(self.weights, answers, desirable, kl),
            "reward_accuracy": torch.where(desirable, gain > 0, gain < 0).float(),
            "kl": kl,
        }
        for side, is_own in zip(_SIDES, (desirable, ~desirable), strict=True):
            values |= {f"{side}_reward": earned * is_own, f"{side}_log_prob": answers.log_probs.detach() * is_own}
            values[side] = is_own.float()
        return {name: each.sum() for name, each in values.items()}

    def count(self, rows: Sequence[Row]) -> int:
        return len(rows)

    def training_metrics(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each side's values are means over its own answers, and are left out where it has none."""
        metrics = {name: mean for name, mean in means.items() if not name.startswith(_SIDES)}
        for side in (side for side in _SIDES if means[side] > 0):
            metrics |= {f"{side}_{name}": means[f"{side}_{name}"] / means[side] for name in ("reward", "log_prob")}
        if all(f"{side}_reward" in metrics for side in _SIDES):
            metrics["reward_margin"] = metrics["chosen_reward"] - metrics["rejected_reward"]
        return metrics

    validation_metrics = training_metrics

    def _estimate_kl(self, forward: Forward, rows: Sequence[Row]) -> float:
        """Over the batch of all ranks together, so that it does not depend on their number."""
        assert self.reference is not None
        trainer = trainer_of(forward.module)
        rank, ranks = (0, 1) if trainer is None else (trainer.global_rank, trainer.world_size)
        shares = [list(rows)] * ranks
        if ranks > 1:
            torch.distributed.all_gather_object(shares, list(rows))
        together = [row for row in chain(*zip_longest(*shares)) if row is not None]  # ranks take turns at the rows
        everyone = mismatched(together, max_positions(forward.model.config))  # type: ignore[arg-type]
        own, score = everyone[rank::ranks], self._scorer(forward)
        now, before = score(own), self.reference.log_probs(forward.model, own, score)
        total = torch.tensor(sum(now[index] - before[index] for index in now), dtype=torch.float32)
        if ranks > 1:
            torch.distributed.all_reduce(total := total.to(forward.device))
        return max(0.0, float(total) / max(1, len(everyone)))


def mismatched(rows: Sequence[Row], limit: int | None) -> list[Row]:
    """Each prompt with the answer of the nearest earlier row that has another prompt. The first wraps around."""
    starts = [int(row.supervised[0]) + 1 for row in rows]
    prompts = [row.content[:start].tobytes() for row, start in zip(rows, starts, strict=True)]
    made = []
    for index, row in enumerate(rows):
        others = (other for other in range(index - 1, index - len(rows), -1) if prompts[other] != prompts[index])
        if (other := next(others, None)) is not None:
            start, answer = starts[index], slice(starts[other], None)
            ids = np.concatenate([row.ids[:start], rows[other].ids[answer]])
            labels = np.concatenate([np.full(start, IGNORE_INDEX), rows[other].labels[answer]])
            images = (*row.images_around(start)[0], *rows[other].images_around(starts[other])[1])
            made.append(Row(ids[:limit], labels[:limit], index=index, images=images))
    return made
