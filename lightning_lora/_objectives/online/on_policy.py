"""On-policy distillation: the student answers, and at each of its tokens learns KL(student || teacher)."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import torch
from torch import Tensor

from lightning_lora._adapters.parts import lora_state_dict, without_adapters
from lightning_lora._config import RunConfig, default_of
from lightning_lora._forward.batch import Batch, Row
from lightning_lora._memory.estimate import Footprint
from lightning_lora._models.base import fingerprint
from lightning_lora._objectives.base import Forward, Objective, Student, Sums
from lightning_lora._objectives.chunked import Logits
from lightning_lora._objectives.distillation.objective import Distillation
from lightning_lora._objectives.online.divergence import logits_now, reverse_kl
from lightning_lora._objectives.online.kept_task import refuse_unfit_data, sources_by_task, trained_prompts_of
from lightning_lora._objectives.online.sampling import SamplingObjective, cases_of, rows_of
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.data._tokens.problems import PROBLEM, StoredProblem
from lightning_lora.errors import UserError

_KEEPS_TASK = "keeps_task"


class OnPolicy(SamplingObjective):
    """The teacher is the base: the same model, with its adapter off.

    That alone would undo the adapter. So on the files that it was trained on, the teacher is the adapter as it began.
    """

    is_supervised = True  # as far as the rate goes: every token has a target
    default_generations = 1
    default_length = 256
    leading_metrics: Mapping[str, str] = MappingProxyType({"loss": "validation KL", "length": "length"})
    progress_metrics = MappingProxyType({"loss": "KL", "length": "length", "entropy": "entropy"})

    def __init__(self, config: RunConfig, student: Student) -> None:
        super().__init__(config, student)
        self._is_task: dict[str, bool] | None = None  # by file
        self._as_teacher = {"teacher": student.base.reloadable, "teacher_quantize": "nf4" if student.is_nf4 else None}

    def begin_run(self) -> None:
        self._is_task = None

    def prepare(self, batch: Batch, forward: Forward) -> Batch:
        groups = self.sample(cases_of(batch, forward), forward, training=torch.is_grad_enabled())
        is_task = self._sources(forward)
        stored = batch.inputs.get(PROBLEM) if is_task else None
        extras = []
        for row, group in zip(batch.all_rows, groups, strict=True):
            keeps = stored is not None and is_task.get(StoredProblem.read(stored[row.index]).source, False)
            extras += [{_KEEPS_TASK: keeps}] * len(group.answers)
        return batch.with_rows(rows_of(groups, extras, forward))

    def __call__(self, forward: Forward, rows: Sequence[Row]) -> Sums:
        general = [row for row in rows if not row.extras.get(_KEEPS_TASK)]
        of_task = [row for row in rows if row.extras.get(_KEEPS_TASK)]
        teachers = []
        with forward.phase("teacher"):
            if general:
                teachers.append(self._teacher_logits(forward, general))
            if of_task:
                with self.reference.in_use(forward.model):
                    teachers.append(logits_now(forward, of_task))
        states = forward.hidden_states([*general, *of_task]).split([len(teacher.states) for teacher in teachers])
        pairs = zip(states, teachers, strict=True)
        return {"loss": torch.cat([reverse_kl(forward, *pair, self.temperature) for pair in pairs]).sum()}

    def _teacher_logits(self, forward: Forward, rows: Sequence[Row]) -> Logits:
        with without_adapters(forward.model):
            return logits_now(forward, rows)

    def _sources(self, forward: Forward) -> dict[str, bool]:
        if self._is_task is None:
            self._is_task = sources_by_task(forward)
        return self._is_task

    def first_look(self, batches: Callable[[], Iterable[Batch]], forward: Forward) -> list[str]:
        if not any(tensor.any() for name, tensor in lora_state_dict(forward.model).items() if "lora_B" in name):
            raise UserError(
                "The teacher is the base, and a new adapter equals it already, so there is nothing to learn. "
                f"Give the adapter to repair as {setting('model.adapter')}, or another {setting('model.teacher')}."
            )
        sources = self._sources(forward)
        task = ", ".join(name for name, is_task in sources.items() if is_task)
        if all(sources.values()):
            raise UserError(
                f"The adapter was trained on {task}, and is its own teacher there, so there is nothing to learn. "
                f"Add a file of general prompts to {setting('data.train')}."
            )
        if not task:
            raise UserError(_why_the_task_is_lost(forward))
        refuse_unfit_data(forward, sources)
        return [f"{'Teachers':<10}the starting adapter on {task}, which keeps its task; the base on the rest"]

    def training_metrics(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.validation_metrics(means) | {"entropy": means["surprisal"]}

    def validation_metrics(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: mean for name, mean in means.items() if name not in self.tallied} | self.answer_metrics(means)

    def describe(self) -> Json:
        return super().describe() | {"objective": "on-policy-distillation"}

    def add_memory(self, footprint: Footprint, dtype: torch.dtype) -> Footprint:
        return replace(super().add_memory(footprint, dtype), teacher=footprint.student)

    def hyperparameters(self) -> Json:
        """A teacher that was given as an object is not stored, and the student opens without it."""
        if isinstance(self.config.teacher, str | os.PathLike):
            return super().hyperparameters() or self._as_teacher
        return {name: default_of(name) for name in ("teacher", "teacher_quantize", "on_policy", *self.settings)}


class OnPolicyFromTeacher(OnPolicy, Distillation):  # type: ignore[misc]
    """The teacher is a second model."""

    add_memory = Distillation.add_memory
    start_from = Objective.start_from  # it needs no reference

    def __init__(self, config: RunConfig, student: Student) -> None:
        super().__init__(config, student)
        self._base = student.base

    def first_look(self, batches: Callable[[], Iterable[Batch]], forward: Forward) -> list[str]:
        if self.config.adapter is None:
            return []
        theirs = self._teacher_on(forward.runner, forward.device).identity
        source = self._base.identity()["source"]
        if theirs["weights"] == fingerprint(forward.model) or (source is not None and theirs["source"] == source):
            raise UserError(
                "The teacher is a copy of the base, and as a second model it would make the adapter forget its task. "
                f"To repair the adapter, pass {setting('model.teacher', self._base.reloadable)}."
            )
        return []

    def _sources(self, forward: Forward) -> dict[str, bool]:
        return {}

    def _teacher_logits(self, forward: Forward, rows: Sequence[Row]) -> Logits:
        self._refuse_unreadable(rows)
        teacher = self._teacher_on(forward.runner, forward.device)
        with torch.no_grad():
            return Logits(teacher.runner.run(teacher.model, rows, share=forward.shares_prefixes), teacher.runner.head)


def _why_the_task_is_lost(forward: Forward) -> str:
    if trained_prompts_of(forward) is None:
        way_out = "It has no record of its training rows, so train it again on a mix of its task and general examples."
    else:
        way_out = f"Add the file that it was trained on to {setting('data.train')}, beside the general prompts."
    return (
        f"With the base as the only teacher, the adapter would forget its task. {way_out} "
        f"To train all the same, pass {setting('model.sanity_check', False)}."
    )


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
