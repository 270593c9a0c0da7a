"""The confidence from which constrained answers are as accurate as is wanted, chosen on validation rows."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from lightning_lora._chat.prompter import Prompter
from lightning_lora._evaluation.answers import KeptAnswers
from lightning_lora._evaluation.cases import Case
from lightning_lora._evaluation.coverage import Judged, coverage_curve, kept_at, threshold_for
from lightning_lora._evaluation.results import Answered
from lightning_lora._evaluation.scoring import Scorer
from lightning_lora._generation.completer import Completer
from lightning_lora._generation.request import Sampling
from lightning_lora._system.types import Json


@dataclass
class ThresholdSearch:
    wanted_accuracy: float
    validation: Sequence[Case] | None  # None where the rows that are scored are the validation rows
    completer: Completer
    sampling: Sampling
    settings: object

    def ask(self, batch_size: int, last_summary: Json | None) -> None:
        self._kept = KeptAnswers((last_summary or {}).get("validation_answers"))
        prompts = [case.ids for case in self.validation or ()]
        self._answers = self._kept.answer(self.completer, self.settings, prompts, self.sampling, batch_size)

    def summary(self, scored: Answered, prompter: Prompter) -> Json:
        answers = choosing = _judged(scored)
        if self.validation:
            choosing = _judged(Answered.of([], self._answers, Scorer(self.validation, ["auto"]), prompter))
        elif self.validation is not None:
            choosing = []
        chosen = threshold_for(self.wanted_accuracy, choosing)
        is_tested = chosen is not None and self.validation is not None
        return {
            "coverage": [asdict(kept) for kept in coverage_curve(answers)],
            "wanted_accuracy": self.wanted_accuracy,
            "validation_rows": len(choosing),
            "threshold": chosen and chosen.threshold,
            "on_validation": chosen and asdict(chosen),
            "on_these_rows": asdict(kept_at(chosen.threshold, answers)) if chosen and is_tested else None,
            "validation_answers": self._kept.used,
        }


def _judged(answered: Answered) -> list[Judged]:
    return [Judged(one.confidence or 0, answered.is_right(index)) for index, one in enumerate(answered.completions)]
