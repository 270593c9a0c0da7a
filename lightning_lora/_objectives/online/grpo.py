"""GRPO: sample several answers to each prompt, score them, and make those that beat their group likelier.

The loss is TRL's default with one update for each generation, so no ratio is ever clipped. It is a mean over the
tokens of all answers.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerState

from lightning_lora._config import RunConfig
from lightning_lora._context import planned_steps
from lightning_lora._evaluation.names import REWARDS_PREFIX
from lightning_lora._evaluation.rewards import Rewards, Scored, finished_state
from lightning_lora._forward.batch import Batch, Row, next_tokens, to_device
from lightning_lora._models.structure import embedding_weight
from lightning_lora._objectives.base import Forward, Student, Sums
from lightning_lora._objectives.chunked import Values, chunked_loss, cross_entropy_
from lightning_lora._objectives.online.contrast import Contrast, widest_contrast
from lightning_lora._objectives.online.divergence import aside, logits_now, reverse_kl
from lightning_lora._objectives.online.first_look import FirstLook
from lightning_lora._objectives.online.ranks import failing_together, gathered, world_size_of
from lightning_lora._objectives.online.sampling import TALLY, Group, SamplingObjective, cases_of, prompter_of, rows_of
from lightning_lora._system.lightning_internals import batches_done_in_epoch, trainer_of
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError, check_number

_ADVANTAGE = "advantage"
_SCORED = "scored:"  # before a reward's name, the count of the answers that it has scored
_SQUARED = "squared_reward"
_RATE_TIMES_WIDTH = 0.18  # a large model then gets a tenth of its supervised rate
_HIGHEST_RATE = 3e-4
_USUAL_ALPHA = 32


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    """Of one group. An answer without a reward, which is NaN, has no part in it."""
    known = rewards[~np.isnan(rewards)]
    if len(set(known)) < 2:
        return np.zeros_like(rewards)
    return np.nan_to_num((rewards - known.mean()) / (known.std(ddof=1) + 1e-4))


def token_losses(log_probs: Tensor, advantages: Tensor, reference: Tensor | None, beta: float) -> Values:
    """All are (tokens,)."""
    ratio = (log_probs - log_probs.detach()).exp()  # 1, with the gradient of the log-probability
    if reference is None:
        return {"loss": -advantages * ratio}
    gap = reference - log_probs
    kl = gap.exp() - gap - 1
    return {"loss": (beta * kl - advantages) * ratio, "kl": kl.detach()}


def default_rate(width: int, alpha: float) -> float:
    """An update grows with `alpha`, so above the usual one the rate shrinks as much."""
    rate = min(_HIGHEST_RATE, _RATE_TIMES_WIDTH / width) * _USUAL_ALPHA / max(_USUAL_ALPHA, alpha)
    return float(f"{rate:.2g}")


class GRPO(SamplingObjective):
    settings = (*SamplingObjective.settings, "rewards", "beta")
    default_generations = 8
    default_length = 512

    def __init__(self, config: RunConfig, student: Student) -> None:
        self.beta = config.beta or 0.0
        check_number("beta", self.beta, at_least=0)
        self._has_own_length = config.max_new_tokens is not None
        self.rewards = Rewards(config.rewards)
        super().__init__(replace(config, beta=self.beta, rewards=self.rewards.names), student)
        check_number("num_generations", self.generations, at_least=2, whole=True)
        width = embedding_weight(student.base.skeleton).shape[1]
        self.default_lr = default_rate(width, student.largest_alpha() * config.lora_plus_ratio)
        self.contrast: Contrast | None = None  # of the last step
        self._contrasts: list[Contrast] = []
        self._logged: list[tuple[str, float]] = []  # by the functions, in this step
        self._logged_means: dict[str, float] = {}

        each = {REWARDS_PREFIX + name: name for name in self.rewards.names}
        self._reward_names = ["reward", *each]
        counts = [_SCORED + name for name in self._reward_names]
        self.tallied = (*self.tallied, "equal_groups", _SQUARED, *self._reward_names, *counts)
        shown = (each if len(each) > 1 else {}) | {"length": "length", "cut_off": "cut off"}
        self.leading_metrics = {"reward": "validation reward", **shown, "kl": "KL"}
        self.progress_metrics = {"reward": "reward", **shown, "equal_groups": "equal", "entropy": "entropy", "kl": "KL"}

    def begin_run(self) -> None:
        if not self.rewards.load():
            raise UserError(
                f"grpo needs a reward, such as {setting('model.rewards', 'final_number')} for rows with answers, or "
                f"{setting('model.rewards', 'checks.score')} for the function score in checks.py.",
                setting="rewards",
            )
        self._contrasts, self._logged = [], []

    def first_look(self, batches: Callable[[], Iterable[Batch]], forward: Forward) -> list[str]:
        for batch in islice(batches(), 1):
            check = partial(self.rewards.check_arguments, cases_of(batch, forward), prompter_of(forward))
            failing_together(check, world_size_of(forward))
        sample = partial(self.sample, forward=forward, training=True)
        score = partial(self._score, forward=forward)
        look = FirstLook(sample, score, forward, self.rewards.names, self.added_tokens, self._has_own_length)
        return look.at(batches)

    # A step

    def prepare(self, batch: Batch, forward: Forward) -> Batch:
        """From prompts to a row for each answer, with its advantage."""
        is_training = torch.is_grad_enabled()
        groups = self.sample(cases_of(batch, forward), forward, training=is_training)
        scored = failing_together(partial(self._score, groups, forward), world_size_of(forward))
        rewards = np.stack([scored.total, *scored.by_function.values()], axis=1)  # (answers, 1 + functions)

        extras = []
        for of_group in np.split(rewards, len(groups)) if groups else ():
            advantages = advantages_of(of_group[:, 0])
            for advantage, of_answer in zip(advantages, of_group, strict=True):
                tally = {"equal_groups": float(not advantages.any()), _SQUARED: np.nan_to_num(of_answer[0]) ** 2}
                for name, reward in zip(self._reward_names, of_answer, strict=True):
                    tally |= {} if np.isnan(reward) else {name: reward, _SCORED + name: 1}
                extras.append({_ADVANTAGE: advantage, TALLY: tally})
        if is_training:
            self._contrasts += widest_contrast(groups, scored)
            self._logged += scored.logged
        return batch.with_rows(rows_of(groups, extras, forward))

    def _score(self, groups: Sequence[Group], forward: Forward) -> Scored:
        cases = [group.case for group in groups for _ in group.answers]
        answers = [answer for group in groups for answer in group.answers]
        with forward.phase("rewards"):
            return self.rewards.score(cases, answers, prompter_of(forward), _trainer_state(forward))

    def needs_pass(self, row: Row) -> bool:
        return bool(row.extras[_ADVANTAGE] or self.beta) or not torch.is_grad_enabled()

    def __call__(self, forward: Forward, rows: Sequence[Row]) -> Sums:
        if not torch.is_grad_enabled():
            return self._validate(forward, rows)
        reference = None
        if self.beta:
            with forward.phase("reference"), torch.no_grad(), self.reference.in_use(forward.model):
                reference = self._log_probs(aside(forward), rows)
        log_probs = self._log_probs(forward, rows)
        by_row = np.array([row.extras.get(_ADVANTAGE, 0) for row in rows], np.float32)
        advantages = to_device(by_row.repeat([len(row.supervised) for row in rows]), forward.device)
        return {name: each.sum() for name, each in token_losses(log_probs, advantages, reference, self.beta).items()}

    def _log_probs(self, forward: Forward, rows: Sequence[Row]) -> Tensor:
        """At the temperature of sampling."""
        if self.temperature == 1:
            return forward.scores(rows).log_probs
        states = forward.hidden_states(rows)
        targets = next_tokens(rows, forward.device)

        def chunk_loss(chunk: slice, logits: Tensor, with_grad: bool) -> Values:
            values = cross_entropy_(logits.div_(self.temperature), targets[chunk], with_grad)
            logits.div_(self.temperature)
            return values

        with forward.phase("loss"):
            return -chunked_loss(states, forward.runner.head, chunk_loss)["loss"]

    def _validate(self, forward: Forward, rows: Sequence[Row]) -> Sums:
        """The rewards are tallied already. This is how far the model has moved, whatever beta is."""
        with self.reference.in_use(forward.model):
            reference = logits_now(forward, rows)
        kl = reverse_kl(forward, forward.hidden_states(rows), reference, self.temperature).sum()
        return {"loss": torch.zeros_like(kl), "kl": kl}

    # Metrics

    def synchronize(self, world_size: int) -> None:
        ranks = gathered((self._contrasts, self._logged), world_size)
        self._contrasts, self._logged = [], []
        self.contrast = max((one for own, _ in ranks for one in own), key=lambda one: one.gap, default=None)
        logged = defaultdict(list)
        for name, value in (pair for _, own in ranks for pair in own):
            logged[name].append(value)
        self._logged_means = {name: fmean(values) for name, values in logged.items()}

    def training_metrics(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        ours = self._reward_metrics(means) | self.answer_metrics(means)
        ours |= {"equal_groups": means["equal_groups"] / means["answers"], "entropy": means["surprisal"]}
        ours |= {name: mean for name, mean in means.items() if name not in self.tallied}
        return ours | {name: torch.tensor(mean) for name, mean in self._logged_means.items() if name not in ours}

    def validation_metrics(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The loss is minus the reward, so that whatever keeps the lowest `val/loss` keeps the best model."""
        rewards = {"reward": torch.tensor(math.nan)} | self._reward_metrics(means)
        variance = means[_SQUARED] / means[_SCORED + "reward"] - rewards["reward"] ** 2
        rewards["reward_std"] = variance.clamp(min=0).sqrt()
        return rewards | self.answer_metrics(means) | {"kl": means["kl"], "loss": -rewards["reward"]}

    def _reward_metrics(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: means[name] / means[_SCORED + name] for name in self._reward_names if means[_SCORED + name]}

    def describe(self) -> Json:
        return super().describe() | {"beta": self.beta, "rewards": self.rewards.names}


def _trainer_state(forward: Forward) -> TrainerState:
    """What a reward that changes over the run reads in TRL."""
    trainer = trainer_of(forward.module)
    if trainer is None or trainer.state.fn != "fit":
        return finished_state(forward.module.global_step)
    batches = trainer.num_training_batches if trainer.global_step else math.inf
    epoch = trainer.current_epoch + (batches_done_in_epoch(trainer) - 1) / batches
    state = TrainerState(epoch=epoch, global_step=trainer.global_step)
    state.is_world_process_zero = trainer.is_global_zero
    state.is_local_process_zero = trainer.local_rank == 0
    state.num_train_epochs = max(0, trainer.max_epochs or 0)
    steps = planned_steps(trainer) if trainer.train_dataloader is not None else trainer.max_steps
    state.max_steps = int(steps) if 0 < steps < math.inf else 2**31
    return state
