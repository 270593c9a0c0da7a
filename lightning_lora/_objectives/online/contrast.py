"""The best and the worst answer to one prompt, which show a user what the rewards are teaching."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_lora._evaluation.formatting import last_turn
from lightning_lora._evaluation.rewards import Scored
from lightning_lora._objectives.online.sampling import Group


@dataclass(frozen=True)
class RewardedAnswer:
    text: str
    finished: bool
    reward: float
    notes: dict[str, str]  # each function's reward, and what the functions gave to `log_extra`


@dataclass(frozen=True)
class Contrast:
    prompt: str
    best: RewardedAnswer
    worst: RewardedAnswer

    @property
    def gap(self) -> float:
        return self.best.reward - self.worst.reward


def widest_contrast(groups: Sequence[Group], scored: Scored) -> list[Contrast]:
    """That of the group whose rewards differ most, or none if no answer has a reward."""
    answers = [answer for group in groups for answer in group.answers]
    total = scored.total
    notes: dict[str, Sequence[object]] = {
        name: [f"{reward:.4g}" for reward in rewards] for name, rewards in scored.by_function.items()
    }
    notes = (notes if len(notes) > 1 else {}) | {
        name: own for name, own in scored.notes.items() if len(own) == len(total)
    }

    def rewarded(index: int) -> RewardedAnswer:
        own = {name: str(values[index]) for name, values in notes.items()}
        return RewardedAnswer(answers[index].text, answers[index].finished, float(total[index]), own)

    contrasts = []
    for number, group in enumerate(groups):
        start = number * len(group.answers)
        rewards = total[start:][: len(group.answers)]
        if not np.isnan(rewards).all():
            best, worst = (rewarded(start + int(find(rewards))) for find in (np.nanargmax, np.nanargmin))
            contrasts.append(Contrast(last_turn(group.case.prompt), best, worst))  # type: ignore[arg-type]
    return sorted(contrasts, key=lambda contrast: contrast.gap)[-1:]
