"""Whether GRPO has anything to learn, from a small sample before training."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import TypeVar

import numpy as np

from lightning_lora._evaluation.cases import Case
from lightning_lora._evaluation.metric_rewards import applies_to_any, wanted_reference
from lightning_lora._evaluation.names import choice_for
from lightning_lora._evaluation.rewards import Scored
from lightning_lora._forward.batch import Batch
from lightning_lora._generation.complete import Completion
from lightning_lora._objectives.base import Forward
from lightning_lora._objectives.online.ranks import failing_together, gathered, world_size_of
from lightning_lora._objectives.online.sampling import Group, cases_of, prompter_of
from lightning_lora._system.activity import activity
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora.errors import RewardError, UserError

_Value = TypeVar("_Value")

_FEWEST_PROMPTS = 8
_MOST_PROMPTS = 32  # that are tried in search of one whose answers differ
_MOSTLY = 0.5
_OFTEN = 0.25
_MOST = 0.8
_FAR_LONGER = 4  # times
_SHORT_LENGTHS = (1, 4, 16)  # in tokens


@dataclass
class _Found:
    """Of one prompt."""

    lengths: list[int]  # of its answers, in tokens
    rewards: list[float]  # of the answers that have one
    cut_off: float  # the share of its answers
    is_one_text: bool
    example: str


@dataclass
class FirstLook:
    sample: Callable[[Sequence[Case]], Sequence[Group]]
    score: Callable[[Sequence[Group]], Scored]
    forward: Forward
    reward_names: Sequence[str]
    max_new_tokens: int
    has_own_length: bool  # the user has set `max_new_tokens`
    _groups: list[Group] = field(default_factory=list)  # this rank's
    _totals: list[np.ndarray] = field(default_factory=list)  # their answers' rewards
    _found: list[_Found] = field(default_factory=list)  # all ranks'

    @activity("Sampling, to see whether there is anything to learn")
    def at(self, batches: Callable[[], Iterable[Batch]]) -> list[str]:
        self._refuse_metrics_without_rows(batches())
        is_settled = False
        for batch in batches():
            self._add(self.sample(cases_of(batch, self.forward)))
            if len(self._found) >= _MOST_PROMPTS:
                break
            is_settled = len(self._found) >= _FEWEST_PROMPTS and self._equal_groups < 1 and not self._is_silence_best()
            if is_settled:
                break
        if not any(one.rewards for one in self._found):
            raise UserError(
                f"Every reward returned None for every answer to the first {len(self._found)} rows, "
                "so there is nothing to learn."
            )

        empty = self._mean_reward(self._cut_to(0))
        swapped = self._mean_reward(self._swapped_answers())
        lines = [
            f"{'Sample':<10}{len(self._found)} prompts, {len(self._found[0].lengths)} answers each: "
            f"mean reward {self._mean:.4g}, {self._equal_groups:.0%} of groups with equal rewards, "
            f"{self._cut_off:.0%} of answers cut off",
            f"{'Controls':<10}an empty answer {_outcome(empty)}; another prompt's answer {_outcome(swapped)}",
        ]
        anyway = f"To train all the same, pass {setting('model.sanity_check', False)}."
        if self._equal_groups == 1:
            cause = (
                "There is nothing to learn: GRPO compares the answers to one prompt, and in no group do they differ."
            )
            raise UserError("\n".join([cause, *lines, f"{self._advice()} {anyway}"]))
        if self._cut_off > _OFTEN and not self.has_own_length:
            cause = f"Many answers do not end within {self.max_new_tokens} tokens, so the rewards would favour brevity."
            longer, same = (setting("model.max_new_tokens", times * self.max_new_tokens) for times in (2, 1))
            way_out = f"Pass {longer} or more, or {same} if answers should be that short."
            raise UserError("\n".join([cause, *lines, way_out]))
        if not is_settled and self._is_silence_best():
            cause = "The model would learn to say nothing: no answer in the sample scores more than an empty one."
            way_out = "Add a reward for what an answer says, or give an empty answer the lowest score."
            raise UserError("\n".join([cause, *lines, f"{way_out} {anyway}"]))
        if isinstance(empty, str):
            notice(f"The run will stop if the model ever gives an empty answer. {empty}")
        return lines + self._on_length()

    def _on_length(self) -> list[str]:
        lengths = [length for one in self._found for length in one.lengths]
        usual = int(np.quantile(lengths, _MOST))
        if self.has_own_length or max(lengths) < _FAR_LONGER * usual:
            return []
        return [
            f"{'Length':<10}{_MOST:.0%} of the answers have at most {usual} tokens, but a step waits for its longest, "
            f"here {max(lengths)}. If short answers will do, {setting('model.max_new_tokens', 2 * usual)} is faster"
        ]

    def _add(self, groups: Sequence[Group]) -> None:
        totals = self._rewards_of(groups)
        self._groups += groups
        self._totals += totals
        self._found += self._of_all_ranks(map(_found_in, groups, totals))

    def _rewards_of(self, groups: Sequence[Group]) -> list[np.ndarray]:
        """For each group, (answers,). Raises RewardError on every rank."""
        total = failing_together(partial(self.score, groups), world_size_of(self.forward)).total
        return np.split(total, len(groups)) if groups else []

    def _of_all_ranks(self, own: Iterable[_Value]) -> list[_Value]:
        return [one for rank in gathered(list(own), world_size_of(self.forward)) for one in rank]

    @property
    def _mean(self) -> float:
        return fmean(reward for one in self._found for reward in one.rewards)

    @property
    def _equal_groups(self) -> float:
        return fmean(len(set(one.rewards)) < 2 for one in self._found)

    @property
    def _cut_off(self) -> float:
        return fmean(one.cut_off for one in self._found)

    def _refuse_metrics_without_rows(self, batches: Iterable[Batch]) -> None:
        """It reads as far as it must, since a metric may be for a few rows of a mix."""
        unused = list(filter(choice_for, self.reward_names))
        for batch in batches:
            cases = cases_of(batch, self.forward)
            unused = [name for name in unused if not applies_to_any(name, cases)]
            if not unused:
                break
        on_each_rank = gathered(unused, world_size_of(self.forward))
        for name in unused:
            if all(name in own for own in on_each_rank):
                columns = setting("data.columns", {"prompt": "COLUMN", "response": "COLUMN"})
                raise UserError(
                    f"The reward {name} needs a reference answer that is {wanted_reference(name)}, and no row has one. "
                    f"Name its column, as in {columns}, or use another reward."
                )

    def _is_silence_best(self) -> bool:
        """A reward for a short answer also prefers an empty one to a long one, so short ones are tried too."""
        try:
            empty = self._rewards_of(self._cut_to(0))
            known = self._of_all_ranks(reward for own in empty for reward in own if not np.isnan(reward))
            if not known or fmean(known) <= self._mean:
                return False
            rivals = [self._totals, *(self._rewards_of(self._cut_to(length)) for length in _SHORT_LENGTHS)]
        except RewardError:
            return False
        wins = [(own > floor.item()).any() for each in rivals for own, floor in zip(each, empty, strict=True)]
        return not any(self._of_all_ranks(wins))

    def _cut_to(self, length: int) -> list[Group]:
        """For each prompt, its first answer as if it had stopped after so many tokens."""
        prompter = prompter_of(self.forward)
        groups = []
        for case, answers in self._groups:
            tokens = prompter.before_stop(answers[0].tokens)[:length]
            text = prompter.decode(tokens, after=case.ids)
            groups.append(Group(case, [Completion(text, True, [*tokens, *prompter.format.stop_token_ids[:1]])]))
        return groups

    def _swapped_answers(self) -> list[Group]:
        pairs = zip(self._groups, self._groups[1:] + self._groups[:1], strict=True)
        return [Group(group.case, other.answers) for group, other in pairs if other.case.ids != group.case.ids]

    def _mean_reward(self, groups: Sequence[Group]) -> float | str | None:
        """Or how a function has failed. These answers are not the model's, so that stops nothing."""
        try:
            totals = self._rewards_of(groups)
        except RewardError as error:
            return str(error)
        rewards = self._of_all_ranks(float(reward) for own in totals for reward in own if not np.isnan(reward))
        return fmean(rewards) if rewards else None

    def _advice(self) -> str:
        if self._cut_off > _MOSTLY:
            longer = setting("model.max_new_tokens", 2 * self.max_new_tokens)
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


def _found_in(group: Group, total: np.ndarray) -> _Found:
    return _Found(
        lengths=[len(answer.tokens) for answer in group.answers],
        rewards=total[~np.isnan(total)].tolist(),
        cut_off=fmean(not answer.finished for answer in group.answers),
        is_one_text=len({answer.text for answer in group.answers}) == 1,
        example=group.answers[int(np.isnan(total).argmin())].text,
    )


def _outcome(reward: float | str | None) -> str:
    if isinstance(reward, str):
        return "makes a reward fail"
    return "gets no score" if reward is None else f"scores {reward:.4g}"
