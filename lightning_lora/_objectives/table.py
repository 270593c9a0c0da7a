"""The table of objectives."""

from lightning_lora._config import Rule, RunConfig, settings_with
from lightning_lora._objectives.base import Objective, Student
from lightning_lora._objectives.cross_entropy import CrossEntropy
from lightning_lora._objectives.distillation.objective import Distillation, check_settings
from lightning_lora._objectives.online.grpo import GRPO
from lightning_lora._objectives.online.on_policy import on_policy_kind
from lightning_lora._objectives.preference.kto import KTO
from lightning_lora._objectives.preference.pairs import DPO, IPO, ORPO, SimPO
from lightning_lora._system.table import Table
from lightning_lora.errors import UserError

OBJECTIVES: Table[type[Objective]] = Table(
    "objective", {"sft": CrossEntropy, "dpo": DPO, "ipo": IPO, "simpo": SimPO, "orpo": ORPO, "kto": KTO, "grpo": GRPO}
)
_HARMLESS = ("distill_weight", "temperature")  # a stored config.yaml has them, with or without a teacher


def make_objective(config: RunConfig, student: Student) -> Objective:
    """A setting that the objective would ignore is refused."""
    kind = OBJECTIVES[config.objective]
    check_settings(config)
    if config.teacher is not None and kind is not CrossEntropy:
        raise UserError(f"The objective {config.objective} cannot be used with a teacher, which is for sft.")
    if student.has_own_loss and not kind.takes_own_loss:
        raise UserError(
            f"The objective {config.objective} cannot be used with a compute_loss of your own, which is for sft."
        )
    if config.on_policy:
        kind = on_policy_kind(config, student)
    elif config.teacher is not None:
        kind = Distillation
    elif config.hidden_weight or config.attention_weight or config.teacher_quantize:
        raise UserError("hidden_weight, attention_weight and teacher_quantize need a teacher.", setting="teacher")
    for name in settings_with(Rule.FIXED_FOR_OBJECTIVE):
        if config.is_given(name) and name not in (*kind.settings, *_HARMLESS):
            owners = ", ".join(owner for owner, other in OBJECTIVES.items() if name in other.settings)
            raise UserError(f"{name} is for {owners}, and the objective is {config.objective}.", setting=name)
    return kind(config, student)
