"""Learning a teacher's whole output distribution beside the labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_lora._forward.batch import Row
from lightning_lora._forward.capture import Taps
from lightning_lora._forward.runner import Runner, next_tokens
from lightning_lora._objectives.base import Student
from lightning_lora._objectives.chunked import Logits, chunked_loss
from lightning_lora._objectives.cross_entropy import cross_entropy_
from lightning_lora._objectives.distillation.matching import attention_error, hidden_error, pair_layers
from lightning_lora._system.phases import phase
from lightning_lora.errors import UserError, check_number


@dataclass(frozen=True)
class Mix:
    """`w * T^2 * KL(teacher || student) + (1 - w) * cross-entropy`, and the matching terms on top."""

    distill_weight: float
    temperature: float
    hidden_weight: float
    attention_weight: float

    def __post_init__(self) -> None:
        for name in ("distill_weight", "hidden_weight", "attention_weight"):
            check_number(name, getattr(self, name), at_least=0)
        check_number("temperature", self.temperature, at_least=1e-3)
        if self.distill_weight > 1:
            raise UserError(f"distill_weight is the teacher's share of the loss, at most 1, not {self.distill_weight}.")


@dataclass
class Distillation:
    teacher: Any
    runner: Runner
    mix: Mix
    projection: Tensor | None  # (teacher's hidden, student's hidden)

    def __call__(self, student: Student, rows: Sequence[Row]) -> dict[str, Tensor]:
        training = torch.is_grad_enabled()
        pairs = pair_layers(len(student.runner.blocks), len(self.runner.blocks))
        hidden = pairs if training and self.mix.hidden_weight else []
        attention = pairs if training and self.mix.attention_weight else []
        learned, taught = (Taps({pair[i] for pair in hidden}, {pair[i] for pair in attention}) for i in (0, 1))
        with phase(student.trainer, "teacher"), torch.no_grad():
            shown = self.runner.run(self.teacher, rows, student.device, share=student.share, taps=taught)
        states, targets = student.run(rows, learned), next_tokens(rows, student.device)
        with phase(student.trainer, "loss"):
            teachers = Logits(shown, self.runner.head)
            sums = chunked_loss(
                states, student.runner.head, lambda at, *rest: self._score(targets[at], teachers[at], *rest)
            )
            if hidden and self.projection is not None:
                errors = [hidden_error(learned.hidden[s], taught.hidden[t], self.projection) for s, t in hidden]
                _add(sums, "hidden", errors, self.mix.hidden_weight)
            if attention:
                if len(learned.attention) < len(attention) or len(taught.attention) < len(attention):
                    raise UserError("attention_weight needs attention in every layer of both models. Set it to 0.")
                scored = [row.scored for row in rows]
                errors = [attention_error(learned.attention[s], taught.attention[t], scored) for s, t in attention]
                _add(sums, "attention", errors, self.mix.attention_weight)
        return sums

    def _score(self, targets: Tensor, teacher: Tensor, logits: Tensor, with_grad: bool) -> dict[str, Tensor]:
        weight, heat = self.mix.distill_weight, self.mix.temperature
        common = min(logits.shape[1], teacher.shape[1])  # past it, one of the two has only padding
        log_p = teacher[:, :common].div_(heat).log_softmax(-1)
        log_q = torch.div(logits[:, :common], heat, out=teacher[:, :common]).log_softmax(-1)
        gap = torch.sub(log_p, log_q, out=teacher[:, :common])
        p = log_p.exp_()
        kl = gap.mul_(p).masked_fill_(p == 0, 0).sum()
        sums = cross_entropy_(targets, logits, with_grad)
        if with_grad:
            logits.mul_(1 - weight)[:, :common].add_(log_q.exp_().sub_(p), alpha=weight * heat)
        loss = weight * heat**2 * kl + (1 - weight) * sums["loss"]
        return sums | {"loss": loss, "cross_entropy": sums["loss"], "kl": kl}


def _add(sums: dict[str, Tensor], name: str, errors: list[Tensor], weight: float) -> None:
    mean = torch.stack(errors).mean()
    sums[name], sums["loss"] = mean.detach(), sums["loss"] + weight * mean
