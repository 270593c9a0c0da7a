"""The preference objectives' names, defaults and settings."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

from lightning_lora._system.logging import notice
from lightning_lora._system.types import PreferenceKind
from lightning_lora.errors import UserError, check_choice, check_number

SUPERVISED, SUPERVISED_LR = "sft", 2e-4


class Method(NamedTuple):
    kind: PreferenceKind
    has_reference: bool
    beta: float
    lr: float


METHODS = {
    "dpo": Method("pairs", has_reference=True, beta=0.1, lr=2e-5),
    "ipo": Method("pairs", has_reference=True, beta=0.1, lr=2e-5),
    "simpo": Method("pairs", has_reference=False, beta=2.0, lr=2e-5),
    "orpo": Method("pairs", has_reference=False, beta=0.1, lr=1e-4),  # it does the supervised stage too
    "kto": Method("labels", has_reference=True, beta=0.1, lr=2e-5),
}
_ONLY_FOR = {"simpo_gamma": "simpo", "desirable_weight": "kto", "undesirable_weight": "kto"}


def default_lr(objective: object) -> float:
    return METHODS[objective].lr if isinstance(objective, str) and objective in METHODS else SUPERVISED_LR


def preference_kind(objective: str) -> PreferenceKind | None:
    check_choice("objective", objective, (SUPERVISED, *METHODS))
    return METHODS[objective].kind if objective in METHODS else None


def check_batch_size(kind: PreferenceKind | None, rows: int | None) -> None:
    if kind == "labels" and rows == 1:
        raise UserError("kto compares each answer with others in its batch, so batch_size must be at least 2.")


@dataclass(frozen=True)
class PreferenceConfig:
    objective: str
    beta: float = 0.0  # `of` gives the objective's default
    label_smoothing: float = 0.0
    sft_weight: float = 0.0
    simpo_gamma: float = 0.5
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    @classmethod
    def of(cls, objective: str, beta: float | None, *others: float) -> Self | None:
        """None for supervised fine-tuning. A setting that the objective would ignore is refused."""
        kind, given = preference_kind(objective), cls(objective, 0.0, *others)
        if beta is not None:
            check_number("beta", beta, above=0)
            given = replace(given, beta=beta)
        check_number("label_smoothing", given.label_smoothing, at_least=0, below=0.5)
        for name in ("sft_weight", *_ONLY_FOR):
            check_number(name, getattr(given, name), at_least=0)
        for field in fields(given)[1:]:
            owner = _ONLY_FOR.get(field.name)
            if getattr(given, field.name) != field.default and (kind is None or owner not in (None, objective)):
                needed = f"the objective {owner}" if owner else "a preference objective, such as dpo"
                raise UserError(f"{field.name} is for {needed}, and the objective is {objective}.")
        return None if kind is None else replace(given, beta=beta or METHODS[objective].beta)

    @property
    def method(self) -> Method:
        return METHODS[self.objective]

    def explain_lr(self, lr: float, *, is_given: bool) -> None:
        if not is_given and lr == self.method.lr:
            notice(f"No lr is given, so it is {lr:g}, the default for {self.objective}.")
        elif lr == SUPERVISED_LR:
            notice(
                f"lr is {lr:g}, the default for sft, as in the config.yaml of a supervised run. The default for "
                f"{self.objective} is {self.method.lr:g}; to use that, pass --model.lr null."
            )
