"""The confidence from which constrained answers are as accurate as is wanted, chosen on validation rows."""

from dataclasses import asdict

from lightning_lora._evaluation.coverage import Judged, coverage_curve, kept_at, threshold_for
from lightning_lora._evaluation.results import Answered
from lightning_lora._system.types import Json


def threshold_summary(wanted_accuracy: float, scored: Answered, validation: Answered | None) -> Json:
    """`validation` may be `scored` itself, which then cannot test the threshold."""
    answers = _judged(scored)
    choosing = [] if validation is None else _judged(validation)
    chosen = threshold_for(wanted_accuracy, choosing)
    return {
        "coverage": [asdict(kept) for kept in coverage_curve(answers)],
        "wanted_accuracy": wanted_accuracy,
        "validation_rows": len(choosing),
        "threshold": chosen and chosen.threshold,
        "on_validation": chosen and asdict(chosen),
        "on_these_rows": asdict(kept_at(chosen.threshold, answers)) if chosen and validation is not scored else None,
    }


def _judged(answered: Answered) -> list[Judged]:
    return [
        Judged(one.confidence or 0, bool(answered.is_right(index))) for index, one in enumerate(answered.completions)
    ]
