"""The preference losses, as functions of each answer's summed log-probability."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_lora._objectives.preference.config import PreferenceConfig

_NEARLY_CERTAIN = -1e-6  # a mean log-probability; at 0 the odds are infinite


class Answers(NamedTuple):
    """Each tensor has one value for each answer."""

    log_probs: Tensor  # with a gradient
    reference: Tensor  # the same under the reference model; zeros for an objective that has none
    lengths: Tensor  # in tokens

    @property
    def log_ratios(self) -> Tensor:
        return self.log_probs - self.reference

    @property
    def per_token(self) -> Tensor:
        return self.log_probs / self.lengths


def rewards(config: PreferenceConfig, answers: Answers) -> Tensor:
    return config.beta * (answers.log_ratios if config.has_reference else answers.per_token)


def pair_losses(config: PreferenceConfig, chosen: Answers, rejected: Answers) -> Tensor:
    loss, smoothing = _PAIR_LOSSES[config.objective], config.label_smoothing
    losses = loss(config, chosen, rejected)
    if smoothing and config.objective == "simpo":  # its margin stays on the chosen answer's side
        losses = torch.lerp(losses, -F.logsigmoid(-_simpo_logits(config, chosen, rejected)), smoothing)
    elif smoothing:
        losses = torch.lerp(losses, loss(config, rejected, chosen), smoothing)
    sft_weight = config.sft_weight + (config.objective == "orpo")
    return losses - sft_weight * chosen.per_token if sft_weight else losses


def kto_losses(config: PreferenceConfig, answers: Answers, desirable: Tensor, kl: Tensor) -> Tensor:
    gain = config.beta * (answers.log_ratios - kl)
    logits = torch.where(desirable, gain, -gain)
    losses = torch.lerp(torch.sigmoid(-logits), torch.sigmoid(logits), config.label_smoothing)
    weights = torch.where(desirable, float(config.desirable_weight), float(config.undesirable_weight))
    return weights * losses - config.sft_weight * desirable * answers.per_token


def _dpo(config: PreferenceConfig, chosen: Answers, rejected: Answers) -> Tensor:
    return -F.logsigmoid(config.beta * (chosen.log_ratios - rejected.log_ratios))


def _ipo(config: PreferenceConfig, chosen: Answers, rejected: Answers) -> Tensor:
    gap = chosen.log_ratios / chosen.lengths - rejected.log_ratios / rejected.lengths
    return (gap - 1 / (2 * config.beta)).square()


def _simpo(config: PreferenceConfig, chosen: Answers, rejected: Answers) -> Tensor:
    return -F.logsigmoid(_simpo_logits(config, chosen, rejected))


def _simpo_logits(config: PreferenceConfig, chosen: Answers, rejected: Answers) -> Tensor:
    return config.beta * (chosen.per_token - rejected.per_token) - config.simpo_gamma


def _odds_ratio(config: PreferenceConfig, chosen: Answers, rejected: Answers) -> Tensor:
    return -config.beta * F.logsigmoid(_log_odds(chosen.per_token) - _log_odds(rejected.per_token))


def _log_odds(log_probs: Tensor) -> Tensor:
    return log_probs - torch.log(-torch.expm1(log_probs.clamp(max=_NEARLY_CERTAIN)))


_PAIR_LOSSES: dict[str, Callable[[PreferenceConfig, Answers, Answers], Tensor]] = {
    "dpo": _dpo,
    "ipo": _ipo,
    "simpo": _simpo,
    "orpo": _odds_ratio,
}
