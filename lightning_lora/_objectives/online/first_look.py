"""Whether GRPO has anything to learn, from a small sample before training."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

import numpy as np

from lightning_lora._config import RunConfig
from lightning_lora._evaluation.metric_rewards import wanted_reference
from lightning_lora._evaluation.names import choice_for
from lightning_lora._evaluation.rewards import Scored
from lightning_lora._generation.complete import Completion
from lightning_lora._objectives.base import Forward
from lightning_lora._objectives.online.ranks import failing_together, gathered, world_size_of
from lightning_lora._objectives.online.sampling import Group, prompter_of
from lightning_lora._system.activity import activity
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora.errors import RewardError, UserError

_FEWEST_PROMPTS = 8
_MOST_PROMPTS = 32  # that are tried in search of one whose answers differ
_MOSTLY = 0.5


@dataclass
class _Found:
    """Of one prompt."""

    rewards: list[float]  # of the answers that have one
    functions: list[str]  # that gave any
    cut_off: float  # the share of its answers
    is_one_text: bool
    example: str


@dataclass
class FirstLook:
    score: Callable[[Sequence[Group]], Scored]
    forward: Forward
    config: RunConfig
    _groups: list[Group] = field(default_factory=list)  # this rank's
    _found: list[_Found] = field(default_factory=list)  # all ranks'

    @activity("Sampling, to see whether there is anything to learn")
    def at(self, batches: Iterable[Sequence[Group]]) -> list[str]:
        ranks = world_size_of(self.forward)
        for groups in batches:
            scored = failing_together(partial(self.score, groups), ranks)
            own = [_found_in(group, number, scored) for number, group in enumerate(groups)]
            self._found += [one for rank in gathered(own, ranks) for one in rank]
            self._groups += groups
            is_settled = self._equal_groups < 1 and not self._silent_metrics
            if len(self._found) >= (_FEWEST_PROMPTS if is_settled else _MOST_PROMPTS):
                break
        self._refuse_unscored()

        mean = fmean(reward for one in self._found for reward in one.rewards)
        empty, swapped = self._probe(self._empty_answers()), self._probe(self._swapped_answers())
        lines = [
            f"{'Sample':<10}{len(self._found)} prompts, {self.config.num_generations} answers each: "
            f"mean reward {mean:.4g}, {self._equal_groups:.0%} of groups with equal rewards, "
            f"{self._cut_off:.0%} of answers cut off",
            f"{'Controls':<10}an empty answer {_outcome(empty)}; another prompt's answer {_outcome(swapped)}",
        ]
        if self._equal_groups == 1:
            cause = (
                "There is nothing to learn: GRPO compares the answers to one prompt, and in no group do they differ."
            )
            raise UserError("\n".join([cause, *lines, self._advice()]))
        if isinstance(empty, float) and empty > mean:
            notice("An empty answer scores better than the model's own, so the model may learn to say nothing.")
        if isinstance(empty, str):
            notice(f"The run will stop if the model ever gives an empty answer. {empty}")
        return lines

    @property
    def _equal_groups(self) -> float:
        return fmean(len(set(one.rewards)) < 2 for one in self._found)

    @property
    def _cut_off(self) -> float:
        return fmean(one.cut_off for one in self._found)

    @property
    def _silent_metrics(self) -> list[str]:
        names = [str(name) for name in self.config.rewards or ()]  # type: ignore[union-attr]
        return [name for name in names if choice_for(name) and not any(name in one.functions for one in self._found)]

    def _refuse_unscored(self) -> None:
        rows = f"the first {len(self._found)} rows"
        has_rewards = any(one.rewards for one in self._found)
        for name in self._silent_metrics:
            problem = (
                f"The reward {name} needs a reference answer that is {wanted_reference(name)}, and {rows} have none."
            )
            if has_rewards:  # it may be for a few rows of a mix
                notice(problem)
                continue
            columns = setting("data.columns", {"prompt": "COLUMN", "response": "COLUMN"})
            raise UserError(f"{problem} Name its column, as in {columns}, or give a function as the reward.")
        if not has_rewards:
            raise UserError(f"Every reward returned None for every answer to {rows}, so there is nothing to learn.")

    def _empty_answers(self) -> list[Group]:
        stops = prompter_of(self.forward).format.stop_token_ids[:1]
        return [Group(group.case, [Completion("", True, stops)]) for group in self._groups]

    def _swapped_answers(self) -> list[Group]:
        pairs = zip(self._groups, self._groups[1:] + self._groups[:1], strict=True)
        return [Group(group.case, other.answers) for group, other in pairs if other.case.ids != group.case.ids]

    def _probe(self, groups: Sequence[Group]) -> float | str | None:
        """The mean reward, or how a function has failed. These answers are not the model's, so that stops nothing."""
        ranks = world_size_of(self.forward)
        try:
            total = failing_together(partial(self.score, groups), ranks).total
        except RewardError as error:
            return str(error)
        rewards = [reward for rank in gathered(total[~np.isnan(total)].tolist(), ranks) for reward in rank]
        return fmean(rewards) if rewards else None

    def _advice(self) -> str:
        if self._cut_off > _MOSTLY:
            longer = setting("model.max_new_tokens", 2 * self.config.max_new_tokens)
            return f"Most answers were cut off. Pass {longer} or more, or ask for short answers. {self._harder()}"
        if all(one.is_one_text for one in self._found):
            return f"The model always gives a prompt the same answer. Raise {setting('model.temperature')}."
        return self._harder()

    def _harder(self) -> str:
        first = next(one for one in self._found if one.rewards)
        return (
            f"Check the reward, which gave {first.rewards[0]:.4g} to {first.example!r:.200}. "
            "If the model always fails, run supervised fine-tuning on examples first and start from that "
            f"{setting('model.adapter')}, give partial credit, or "
            f"raise {setting('model.num_generations')}. If it always succeeds, use harder prompts."
        )


def _found_in(group: Group, number: int, scored: Scored) -> _Found:
    own = slice(number * len(group.answers), (number + 1) * len(group.answers))
    total = scored.total[own]
    return _Found(
        rewards=total[~np.isnan(total)].tolist(),
        functions=[name for name, rewards in scored.by_function.items() if not np.isnan(rewards[own]).all()],
        cut_off=fmean(not answer.finished for answer in group.answers),
        is_one_text=len({answer.text for answer in group.answers}) == 1,
        example=group.answers[int(np.isnan(total).argmin())].text,
    )


def _outcome(reward: float | str | None) -> str:
    if isinstance(reward, str):
        return "makes a reward fail"
    return "gets no score" if reward is None else f"scores {reward:.4g}"
