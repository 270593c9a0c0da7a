"""On-policy distillation: the student answers, and at each of its tokens learns KL(student || teacher)."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import torch
from torch import Tensor

from lightning_lora._adapters.parts import lora_state_dict, without_adapters
from lightning_lora._config import RunConfig, default_of
from lightning_lora._forward.batch import Batch, Row
from lightning_lora._memory.estimate import Footprint
from lightning_lora._objectives.base import Forward, Objective, Student, Sums
from lightning_lora._objectives.chunked import Logits
from lightning_lora._objectives.distillation.objective import Distillation
from lightning_lora._objectives.online.divergence import logits_now, reverse_kl
from lightning_lora._objectives.online.sampling import SamplingObjective, cases_of, rows_of
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError


class OnPolicy(SamplingObjective):
    """The teacher is the base: the same model, with its adapter off."""

    leading_metrics: Mapping[str, str] = MappingProxyType({"loss": "validation KL", "length": "length"})
    progress_metrics = MappingProxyType({"loss": "KL", "length": "length", "entropy": "entropy"})

    def __init__(self, config: RunConfig, student: Student) -> None:
        super().__init__(config, student)
        self._as_teacher = {"teacher": student.base.reloadable, "teacher_quantize": "nf4" if student.is_nf4 else None}

    def prepare(self, batch: Batch, forward: Forward) -> Batch:
        groups = self.sample(cases_of(batch, forward), forward, training=torch.is_grad_enabled())
        return batch.with_rows(rows_of(groups, [{} for group in groups for _ in group.answers], forward))

    def __call__(self, forward: Forward, rows: Sequence[Row]) -> Sums:
        with forward.phase("teacher"):
            teacher = self._teacher_logits(forward, rows)
        return {"loss": reverse_kl(forward, rows, teacher, self.temperature).sum()}

    def _teacher_logits(self, forward: Forward, rows: Sequence[Row]) -> Logits:
        with without_adapters(forward.model):
            return logits_now(forward, rows)

    def first_look(self, batches: Iterable[Batch], forward: Forward) -> list[str]:
        if not any(tensor.any() for name, tensor in lora_state_dict(forward.model).items() if "lora_B" in name):
            raise UserError(
                "The teacher is the base, and a new adapter equals it already, so there is nothing to learn. "
                f"Give the adapter to repair as {setting('model.adapter')}, or another {setting('model.teacher')}."
            )
        return []

    def training_metrics(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.validation_metrics(means) | {"entropy": means["surprisal"]}

    def validation_metrics(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: mean for name, mean in means.items() if name not in self.tallied} | self.answer_metrics(means)

    def describe(self) -> Json:
        return super().describe() | {"objective": "on-policy-distillation"}

    def add_memory(self, footprint: Footprint, dtype: torch.dtype) -> Footprint:
        return replace(footprint, teacher=footprint.student)

    def hyperparameters(self) -> Json:
        """A teacher that was given as an object is not stored, and the student opens without it."""
        if isinstance(self.config.teacher, str | os.PathLike):
            return super().hyperparameters() or self._as_teacher
        return {name: default_of(name) for name in ("teacher", "teacher_quantize", "on_policy", *self.settings)}


class OnPolicyFromTeacher(OnPolicy, Distillation):  # type: ignore[misc]
    """The teacher is a second model."""

    add_memory = Distillation.add_memory
    first_look = Objective.first_look

    def _teacher_logits(self, forward: Forward, rows: Sequence[Row]) -> Logits:
        self._refuse_unreadable(rows)
        teacher = self._teacher_on(forward.runner, forward.device)
        with torch.no_grad():
            return Logits(teacher.runner.run(teacher.model, rows, share=forward.shares_prefixes), teacher.runner.head)


def on_policy_kind(config: RunConfig, student: Student) -> type[OnPolicy]:
    if config.objective != "sft":
        raise UserError(
            f"on_policy is for a teacher, and not for {config.objective}. Leave it out.", setting="on_policy"
        )
    if config.teacher is None:
        raise UserError(f"on_policy needs {setting('model.teacher')}, which may be the base.", setting="teacher")
    if student.has_own_loss:
        raise UserError("on_policy cannot be used with a compute_loss of your own.", setting="on_policy")
    for name in ("distill_weight", "hidden_weight", "attention_weight"):
        if config.is_given(name):
            raise UserError(f"With on_policy, the loss is the teacher's KL term alone. Leave {name} out.", setting=name)
    return OnPolicy if _is_own_base(config, student) else OnPolicyFromTeacher


def _is_own_base(config: RunConfig, student: Student) -> bool:
    """A new adapter on an NF4 base has something to learn from the unquantized one, which is then a second model."""
    teacher, base = config.teacher, student.base
    if not isinstance(teacher, str | os.PathLike):
        return teacher is base.given
    name = os.path.expanduser(teacher)
    if (os.path.abspath(name) if os.path.isdir(name) else name) != base.reloadable:
        return False
    if student.is_nf4:
        return bool(config.teacher_quantize or config.adapter or base.is_nf4)
    return not config.teacher_quantize
