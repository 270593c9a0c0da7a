"""Choosing the metrics from the references, scoring a model's answers, and comparing two models."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import Any, TypeAlias

from torchmetrics import Metric

from lightning_lora._evaluation import metrics as builtin
from lightning_lora._evaluation.cases import Case
from lightning_lora._evaluation.intervals import Interval, difference_of_shares, jackknife
from lightning_lora._evaluation.metrics import Labels, Measure, Reply, Target, mean_of
from lightning_lora._evaluation.names import ALWAYS, NAMES, choice_for
from lightning_lora._evaluation.own_metrics import OwnMetric, load_metric, own_measures
from lightning_lora._system.logging import notice
from lightning_lora.errors import UserError

MetricChoice = str | OwnMetric
AnyMeasure: TypeAlias = Measure[Any]

_KIND_SHARE = 0.2  # of the rows, from which a kind of reference gets its metrics
_FEW_LABELS, _MAX_LABELS, _MAX_NAMED_LABELS, _LABEL_WORDS = 10, 100, 1000, 5
# An answer is judged by the first of these that scores it.
_VERDICTS = ("tool_arguments", "tool_name", "json_match", "final_number", "rouge_l", "exact_match", "stopped")
NEEDS = {
    **dict.fromkeys(("exact_match", "rouge_l", "bleu"), "a text"),
    **dict.fromkeys(("json_valid", "json_match"), "a JSON object or array"),
    **dict.fromkeys(("tool_name", "tool_arguments"), "a tool call"),
    "json_fields": "a JSON object",
    "final_number": "a text with a number",
    "no_call": "an answer without a call to a prompt with tools",
    "macro_f1": f"one of at most {_MAX_NAMED_LABELS:,} labels",
}


def read_choices(given: MetricChoice | Iterable[MetricChoice] | None, also: Sequence[str] = ()) -> list[MetricChoice]:
    """Names of ours or among `also`, and the user's own metrics imported. Commas may separate them."""
    items: Iterable[MetricChoice] = ["auto"]
    if given is not None:
        items = [given] if isinstance(given, str | Metric) or not isinstance(given, Iterable) else given
    choices: list[MetricChoice] = []
    for item in items:
        if not (isinstance(item, str) or callable(item)):
            raise UserError(f"A metric is a name, a function or a torchmetrics Metric, not {item!r:.80}.")
        if isinstance(item, str):
            choices += [name if name in also else _read_name(name) for name in item.replace(",", " ").split()]
        else:
            choices.append(item)
    return choices


def _read_name(name: str) -> MetricChoice:
    if known := "auto" if name == "auto" else choice_for(name):
        return known
    if "." not in name and ":" not in name:
        raise UserError(
            f"Unknown metric {name!r}. Use auto, {', '.join(NAMES)}, or an import path such as file.function."
        )
    return load_metric(name)


class Scorer:
    def __init__(self, cases: Sequence[Case], choices: Sequence[MetricChoice], *, has_labels: bool = False) -> None:
        """`has_labels` is what training's answers say. A few rows of many labels do not show it."""
        self.targets = builtin.make_targets(cases)
        self.labels: Labels | None = None
        if unread := sum(target.has_call and not target.calls for target in self.targets):
            notice(f"{unread:,} tool calls have a form that is unknown here, so only exact_match scores them.")
        self._has_labels = has_labels or self._are_labels([target for target in self.targets if target.is_text])
        automatic = self._automatic() if "auto" in choices else []
        named = [choice for choice in choices if isinstance(choice, str) and choice != "auto"]
        self.measures: dict[str, AnyMeasure] = {}
        for name in dict.fromkeys([ALWAYS[0], *automatic, *named, *ALWAYS[1:]]):
            found = [measure for measure in self._builtin(name, is_named=name in named) if measure.rows]
            if not found and name in named:
                raise UserError(f"{name} cannot be measured: it needs a reference that is {NEEDS[name]}.")
            self.measures |= {measure.name: measure for measure in found}
        self.own_names: list[str] = []
        for measure in (
            m for choice in choices if not isinstance(choice, str) for m in own_measures(choice, self.targets)
        ):
            if measure.name in self.measures:
                raise UserError(f"Two metrics have the name {measure.name}. Rename your own.")
            self.measures[measure.name] = measure
            self.own_names.append(measure.name)

    def score(self, replies: Sequence[Reply]) -> "Scores":
        statistics = {
            name: [measure.statistic(replies[row], self.targets[row]) for row in measure.rows]
            for name, measure in self.measures.items()
        }
        return Scores(self, replies, statistics)

    def _automatic(self) -> list[str]:
        def is_common(rows: Sequence[object]) -> bool:
            return len(rows) >= _KIND_SHARE * len(self.targets)

        texts = [target for target in self.targets if target.is_text]
        prose = [target for target in texts if self._is_prose(target)]
        has_sentences = bool(prose) and median(len(builtin.words(target.references[0])) for target in prose) >= 4
        kinds = {
            ("tool_name", "tool_arguments", "no_call"): any(one.calls or one.has_tools for one in self.targets),
            ("json_valid", "json_match", "json_fields"): is_common([target for target in self.targets if target.json]),
            ("macro_f1",): self._has_labels and is_common(texts),
            ("final_number",): is_common([target for target in texts if target.has_marked_number]),
            ("rouge_l",): is_common(prose),
            ("bleu",): is_common(prose) and has_sentences,  # without four words in a row, it is always 0
        }
        return [name for names, is_present in kinds.items() if is_present for name in names]

    def _builtin(self, name: str, *, is_named: bool) -> list[AnyMeasure]:
        """A metric that is asked for by name takes every row that it can score."""
        if name == "json_fields":
            return [*builtin.field_measures(self.targets)]
        rows = [row for row, target in enumerate(self.targets) if self._applies(name, target, is_named=is_named)]
        chosen = [self.targets[row] for row in rows]
        if name == "macro_f1":
            self.labels = labels = Labels(chosen)
            is_usable = len(labels.names) <= _MAX_NAMED_LABELS
            return [Measure(name, rows, labels.pair, labels.macro_f1, groups=50)] if is_usable else []
        if name == "bleu":
            return [Measure(name, rows, builtin.bleu_counts, builtin.bleu, groups=50)]
        return [mean_of(name, rows, builtin.same_number if name == "final_number" else getattr(builtin, name))]

    def _applies(self, name: str, target: Target, *, is_named: bool) -> bool:
        if not target.references:
            return name == "stopped"
        match name:
            case "json_valid" | "json_match":
                return bool(target.json)
            case "tool_name" | "tool_arguments":
                return bool(target.calls)
            case "no_call":
                return target.has_tools and not (target.calls or target.has_call)
            case "final_number":
                return target.is_text and (is_named or target.has_marked_number) and bool(target.numbers)
            case "macro_f1":
                return is_named or target.is_text
            case "rouge_l" | "bleu":
                return is_named or self._is_prose(target)
        return True

    def _is_prose(self, target: Target) -> bool:
        return target.is_text and not self._has_labels and not target.has_marked_number

    @staticmethod
    def _are_labels(targets: Sequence[Target]) -> bool:
        """Short references that come back from row to row. In a handful of rows, they may not have come back yet."""
        distinct = {text for target in targets for text in target.references}
        longest = max((len(builtin.words(text)) for text in distinct), default=0)
        if len(distinct) <= min(_MAX_LABELS, 2 / 3 * len(targets)):
            return bool(distinct) and all(len(text.split()) <= _LABEL_WORDS and len(text) < 100 for text in distinct)
        return len(distinct) <= _FEW_LABELS and longest <= 2 and not any(one.has_marked_number for one in targets)


@dataclass
class Scores:
    """Of one model's answers."""

    scorer: Scorer
    replies: Sequence[Reply]
    statistics: dict[str, list[Any]]  # by metric, one for each of its rows

    @cached_property
    def values(self) -> dict[str, float]:
        return {name: measure.combine(self.statistics[name]) for name, measure in self.scorer.measures.items()}

    @cached_property
    def by_row(self) -> list[dict[str, float]]:
        """Each answer's own scores. Macro F1, BLEU and a Metric have none."""
        rows: list[dict[str, float]] = [{} for _ in self.scorer.targets]
        for name, measure in self.scorer.measures.items():
            for row, value in zip(measure.rows, self.statistics[name], strict=True) if measure.combine is fmean else ():
                rows[row][name] = value
        return rows

    def verdict(self, row: int) -> tuple[str, float]:
        """The metric that says how right an answer is, and its score. A user's own right or wrong comes first."""
        scores = self.by_row[row]
        own = [name for name in self.scorer.own_names if isinstance(scores.get(name), bool)]
        if scores.get("no_call") is False:
            own.append("no_call")
        name = next(name for name in (*own, *_VERDICTS) if name in scores)
        return name, 1.0 if scores.get("exact_match") and not own else float(scores[name])

    def confusion(self) -> list[list[int]] | None:
        return None if self.scorer.labels is None else self.scorer.labels.confusion(self.statistics["macro_f1"])

    def intervals(self, other: "Scores") -> dict[str, Interval | None]:
        """On this model's score minus the other's, for each metric that both have on the same rows."""
        return {
            name: _interval(measure, self.statistics[name], other.statistics[name])
            for name, measure in self.scorer.measures.items()
            if name in other.statistics and list(measure.rows) == list(other.scorer.measures[name].rows)
        }


def _interval(measure: AnyMeasure, first: list[Any], second: list[Any]) -> Interval | None:
    if measure.combine is fmean and all(value in (0, 1) for value in (*first, *second)):
        return difference_of_shares(first, second)

    def difference(rows: Sequence[int]) -> float:
        return measure.combine([first[row] for row in rows]) - measure.combine([second[row] for row in rows])

    return jackknife(difference, len(first), measure.groups, is_share=measure.is_share)
