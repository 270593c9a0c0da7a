"""DPO, IPO, SimPO and ORPO: a loss for each pair of a chosen and a rejected answer."""

from collections import defaultdict
from collections.abc import Sequence

from lightning_lora._context import ExampleNeeds
from lightning_lora._forward.batch import Batch, Row
from lightning_lora._objectives.base import Forward, Sums
from lightning_lora._objectives.preference.losses import Answers, pair_losses, rewards
from lightning_lora._objectives.preference.objective import PreferenceObjective
from lightning_lora.errors import UserError


class Pairs(PreferenceObjective):
    needs = ExampleNeeds(preference="pairs")

    def prepare(self, batch: Batch, forward: Forward) -> Batch:
        groups: dict[int | None, list[Row]] = defaultdict(list)
        for row in batch.all_rows:
            groups[row.group].append(row)
        if None in groups or any(len(pair) != 2 for pair in groups.values()) or batch.rows != batch.all_rows:
            raise UserError(
                f"{self.config.objective} needs pairs. In the batch's `row_groups`, give the same number to a chosen "
                "row and to its rejected row after it. Each needs at least one label."
            )
        return super().prepare(batch, forward)

    def __call__(self, forward: Forward, rows: Sequence[Row]) -> Sums:
        _, answers = self._answers(forward, rows)
        chosen, rejected = (Answers(*(values[side::2] for values in answers)) for side in (0, 1))
        chosen_rewards, rejected_rewards = (rewards(self.weights, side).detach() for side in (chosen, rejected))
        values = {
            "loss": pair_losses(self.weights, chosen, rejected),
            "reward_accuracy": (chosen_rewards > rejected_rewards).float(),
            "reward_margin": chosen_rewards - rejected_rewards,
            "chosen_reward": chosen_rewards,
            "rejected_reward": rejected_rewards,
            "chosen_log_prob": chosen.log_probs.detach(),
            "rejected_log_prob": rejected.log_probs.detach(),
        }
        return {name: each.sum() for name, each in values.items()}

    def count(self, rows: Sequence[Row]) -> int:
        return len(rows) // 2


class DPO(Pairs):
    pass


class IPO(Pairs):
    pass


class SimPO(Pairs):
    settings = (*Pairs.settings, "simpo_gamma")
    default_beta = 2.0
    has_reference = False


class ORPO(Pairs):
    default_lr = 1e-4  # it does the supervised stage too
    has_reference = False
