"""Distillation's settings, and whether a teacher suits the student."""

import os
from dataclasses import dataclass

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora._objectives.distillation.teacher import SAME_MODEL, SafeTensorsTeacher
from lightning_lora._system.logging import notice
from lightning_lora.errors import UserError, check_number


@dataclass(frozen=True)
class DistillationConfig:
    """`w * T^2 * KL(teacher || student) + (1 - w) * cross-entropy`, plus the weighted matching terms."""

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


def open_teacher(
    given: str | os.PathLike[str] | PreTrainedModel | SafeTensorsTeacher,
    quantize: str | None,
    *,
    student: object,
    revision: str | None,
    trust_remote_code: bool,
    allow_pickle: bool,
) -> SafeTensorsTeacher:
    """`student` is the base as it was given, and `revision` is the base's. Loads no weights."""
    if isinstance(given, SafeTensorsTeacher):
        if quantize:
            raise UserError("Leave teacher_quantize out, and give quantize to the SafeTensorsTeacher.")
        return given
    if given is student and not isinstance(given, str | os.PathLike):
        raise UserError(SAME_MODEL)
    return SafeTensorsTeacher(
        given,
        revision=revision if given == student else None,
        quantize=quantize,
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
    )


def check_tokenizers(student: PreTrainedTokenizerBase | None, teacher: PreTrainedTokenizerBase | None) -> None:
    if student is None or teacher is None:
        notice("The teacher or the student has no tokenizer, so nothing shows that their token ids mean the same.")
        return
    ours, theirs = ({number: token for token, number in side.get_vocab().items()} for side in (student, teacher))
    for number in sorted(ours.keys() | theirs.keys()):
        mine, other = ours.get(number), theirs.get(number)
        # A padding token that only one of them has is never predicted.
        only_padding = (other is None and mine == student.pad_token) or (mine is None and other == teacher.pad_token)
        if mine != other and not only_padding:
            raise UserError(
                f"The teacher has another tokenizer than the student: token {number} is {mine!r} to the student and "
                f"{other!r} to the teacher. Their distributions cannot be compared. Take a teacher from the student's "
                "family."
            )
