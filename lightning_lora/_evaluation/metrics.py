"""The built-in metrics. Each lies between 0 and 1, and more is better."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean
from typing import Generic, NamedTuple, TypeVar

import torch
from rapidfuzz.distance import LCSseq
from torch import Tensor
from torchmetrics.functional.classification import multiclass_confusion_matrix, multiclass_f1_score
from torchmetrics.text import SacreBLEUScore

from lightning_lora._chat.conversation import Prompt
from lightning_lora._evaluation.cases import Case
from lightning_lora._evaluation.names import FIELD_PREFIX
from lightning_lora._evaluation.numbers import Result, final_result, marked_result, same_result
from lightning_lora._evaluation.parsing import json_fields, parse_json, same_json
from lightning_lora._evaluation.tool_calls import Call, NamedCalls, json_calls

Statistic = TypeVar("Statistic")

_MAX_FIELDS = 30
# Thai, Lao, Myanmar, Khmer, kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


class Reply(NamedTuple):
    text: str  # without reasoning
    finished: bool


class Target:
    """A case's references, read in each of the ways that a metric may need."""

    def __init__(self, case: Case, read_calls: Callable[[str], list[Call]]) -> None:
        self.prompt: Prompt = case.prompt
        self.references = case.references
        self.has_call, self.has_tools = case.has_call, bool(case.functions)
        self.read_calls = read_calls
        self.calls = [calls for text in self.references if (calls := read_calls(text))]
        self._is_fenced = any(text.startswith("```") for text in self.references)
        self.json = [] if case.has_call else [v for text in self.references if (v := self.read_json(text)) is not None]
        self.fields = [dict(json_fields(value)) for value in self.json]

    def read_json(self, text: str) -> object | None:
        """A Markdown fence is allowed only where a reference has one."""
        return parse_json(text, fenced=self._is_fenced)

    @property
    def is_text(self) -> bool:
        return bool(self.references) and not (self.has_call or self.calls or self.json)

    @cached_property
    def has_marked_number(self) -> bool:
        return any(marked_result(text) is not None for text in self.references)

    @cached_property
    def numbers(self) -> list[Result]:
        return [result for text in self.references if (result := final_result(text)) is not None]


def make_targets(cases: Sequence[Case], other_calls: Sequence[tuple[str, set[str]]] = ()) -> list[Target]:
    """`other_calls` are texts that call one of the named functions, as the references may."""
    with_calls = [(text, case.functions) for case in cases if case.has_call for text in case.references]
    with_calls += other_calls
    named_calls = NamedCalls([(text, functions) for text, functions in with_calls if not json_calls(text)])
    return [Target(case, lambda text: json_calls(text) or named_calls(text)) for case in cases]


@dataclass(frozen=True)
class Measure(Generic[Statistic]):
    """A metric over some of the rows. Each answer gives a statistic, and any set of those gives a score."""

    name: str
    rows: Sequence[int]
    statistic: Callable[[Reply, Target], Statistic]  # a bool or a float, where it is the answer's own score
    combine: Callable[[Sequence[Statistic]], float]
    is_share: bool = True
    groups: int = 200  # for the jackknife
    is_error: bool = False  # less is better


def mean_of(name: str, rows: Sequence[int], score: Callable[[Reply, Target], float]) -> Measure[float]:
    return Measure(name, rows, score, fmean)


def exact_match(reply: Reply, target: Target) -> bool:
    return reply.text in target.references


def stopped(reply: Reply, _: Target) -> bool:
    return reply.finished


def json_valid(reply: Reply, target: Target) -> bool:
    return target.read_json(reply.text) is not None


def json_match(reply: Reply, target: Target) -> bool:
    value = target.read_json(reply.text)
    return any(same_json(value, reference) for reference in target.json)


def field_measures(targets: Sequence[Target]) -> list[Measure[float]]:
    """For the most common fields, each over the rows whose reference has it."""
    names = [dict.fromkeys(name for fields in target.fields for name in fields) for target in targets]
    common = Counter(name for row in names for name in row).most_common(_MAX_FIELDS)
    return [
        mean_of(FIELD_PREFIX + name, [i for i, row in enumerate(names) if name in row], partial(field_match, name))
        for name, _ in common
    ]


def field_match(name: str, reply: Reply, target: Target) -> bool:
    given = dict(json_fields(target.read_json(reply.text)))
    return name in given and any(name in fields and same_json(given[name], fields[name]) for fields in target.fields)


def same_number(reply: Reply, target: Target) -> bool:
    """The last number of an answer that was cut off is no result."""
    given = final_result(reply.text) if reply.finished else marked_result(reply.text)
    return given is not None and any(same_result(given, reference) for reference in target.numbers)


def tool_name(reply: Reply, target: Target) -> bool:
    names = sorted(call.name for call in target.read_calls(reply.text))
    return any(names == sorted(call.name for call in calls) for calls in target.calls)


def tool_arguments(reply: Reply, target: Target) -> bool:
    """The right functions with the right arguments, in any order."""
    given = target.read_calls(reply.text)

    def count(call: Call, calls: list[Call]) -> int:
        return sum(same_json(call, other) for other in calls)

    return any(
        len(given) == len(calls) and all(count(call, given) == count(call, calls) for call in calls)
        for calls in target.calls
    )


def no_call(reply: Reply, target: Target) -> bool:
    return not target.read_calls(reply.text)


class Labels:
    """References as classes. An answer that is none of them falls in one more class, the last."""

    def __init__(self, targets: Iterable[Target]) -> None:
        self.names = sorted({text for target in targets for text in target.references})
        self._indices = {name: index for index, name in enumerate(self.names)}

    def pair(self, reply: Reply, target: Target) -> tuple[int, int]:
        """The answer's class, and the true one."""
        truth = reply.text if reply.text in target.references else target.references[0]
        return self._indices.get(reply.text, len(self.names)), self._indices[truth]

    def macro_f1(self, pairs: Sequence[tuple[int, int]]) -> float:
        """The mean over the classes that are true of some row."""
        given, true = torch.tensor(pairs).T
        return float(multiclass_f1_score(given, true, len(self.names) + 1, average=None)[true.unique()].mean())

    def confusion(self, pairs: Sequence[tuple[int, int]]) -> list[list[int]]:
        """A row for each true class, and a column for each answered one."""
        given, true = torch.tensor(pairs).T
        return multiclass_confusion_matrix(given, true, len(self.names) + 1)[:-1].tolist()


def rouge_l(reply: Reply, target: Target) -> float:
    """The F-measure of the longest common subsequence of words, with the best reference."""
    given = _plain_words(reply.text)

    def score(reference: str) -> float:
        wanted = _plain_words(reference)
        if not (given and wanted):
            return float(reply.text == reference)
        return 2 * LCSseq.similarity(given, wanted) / (len(given) + len(wanted))

    return max(map(score, target.references))


def words(text: str) -> list[str]:
    return _UNSPACED.sub(r" \g<0> ", text).split()


def _plain_words(text: str) -> list[str]:
    kept = "".join(" " if unicodedata.category(char)[0] in "PS" else char for char in text.casefold())
    return words(kept)


def bleu_counts(reply: Reply, target: Target) -> dict[str, Tensor]:
    """Lengths and matching n-grams, which add up over rows."""
    metric = _bleu_metric([reply.text], [target.references])
    return {name: counts.clone() for name, counts in metric.state_dict().items()}


def bleu(counts: Sequence[dict[str, Tensor]]) -> float:
    metric = _bleu_metric([], [])
    metric.load_state_dict({name: torch.stack([row[name] for row in counts]).sum(0) for name in counts[0]})
    return float(metric.compute())


def _bleu_metric(answers: list[str], references: list[list[str]]) -> SacreBLEUScore:
    metric = SacreBLEUScore(sync_on_compute=False)
    metric.persistent(True)
    spaced = [[" ".join(words(text)) for text in texts] for texts in references]
    metric.update([" ".join(words(text)) for text in answers], spaced)
    return metric
