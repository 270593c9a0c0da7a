"""A user's function or torchmetrics Metric, as a measure."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import SupportsFloat

from torchmetrics import Metric

from lightning_lora._evaluation.metrics import Measure, Reply, Target
from lightning_lora._system.imports import import_object
from lightning_lora._system.logging import notice
from lightning_lora.errors import UserError

OwnMetric = Callable[..., object] | Metric
Row = tuple[str, list[str]]  # an answer and its references

_NESTED = re.compile(r"(sequence|list)\[[\w.]*(sequence|list)\[", re.IGNORECASE)


def load_metric(path: str) -> OwnMetric:
    found = import_object(path, "the metric")
    if not callable(found):
        raise UserError(f"The metric {path} is a {type(found).__name__}, not a function or a torchmetrics Metric.")
    return found


def own_measures(given: OwnMetric, targets: Sequence[Target]) -> list[Measure[float]] | list[Measure[Row]]:
    """It is first tried with a reference as the answer. Each key of a dict that it returns is a metric."""
    function = given.func if isinstance(given, partial) else given
    own_name = getattr(function, "__name__", type(function).__name__).strip("<>")
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", own_name).lower()
    rows = [row for row, target in enumerate(targets) if target.references]
    if not rows:
        raise UserError(f"The metric {name} needs reference answers, and the rows have none. Give it as a reward.")
    first = targets[rows[0]]
    if isinstance(given, type):
        with _naming_failures(name):
            given = given()
    if isinstance(given, Metric):
        compute = _Stateful(given, name, targets)
        keys = _keys(compute([(first.references[0], first.references)]), name)
        is_error = given.higher_is_better is False
        return [
            Measure(key, rows, _row, partial(_value, compute, key), is_share=False, groups=20, is_error=is_error)
            for key in keys
        ]
    score = _Function(given, name)
    keys = _keys(score.results(Reply(first.references[0], True), first)[0], name)
    return [Measure(key, rows, partial(score.best, key), fmean, is_share=False) for key in keys]


class _Function:
    """`f(answer, reference)`. A parameter named `references` gets them all, and one named `prompt` gets that."""

    def __init__(self, function: Callable[..., object], name: str) -> None:
        self._function, self._name = function, name
        with _naming_failures(name):
            self._parameters = inspect.signature(function).parameters
        self._results: dict[tuple[str, Target], list[object]] = {}  # it may be slow, and have several keys

    def results(self, reply: Reply, target: Target) -> list[object]:
        if (key := (reply.text, target)) not in self._results:
            extra = {"prompt": target.prompt} if "prompt" in self._parameters else {}
            with _naming_failures(self._name, reply.text):
                if "references" in self._parameters:
                    self._results[key] = [self._function(reply.text, references=list(target.references), **extra)]
                else:
                    self._results[key] = [self._function(reply.text, text, **extra) for text in target.references]
        return self._results[key]

    def best(self, key: str, reply: Reply, target: Target) -> float:
        return max(_number(result, key) for result in self.results(reply, target))


class _Stateful:
    def __init__(self, metric: Metric, name: str, targets: Sequence[Target]) -> None:
        self._metric, self._name = metric.clone(), name
        self._metric.distributed_available_fn = lambda: False  # every rank has all the answers already
        second = list(inspect.signature(metric.update).parameters.values())[1:2]
        self._takes_all = any(one.name == "references" or _NESTED.search(str(one.annotation)) for one in second)
        if not self._takes_all and any(len(target.references) > 1 for target in targets):
            notice(f"{name} takes one reference for each answer, so it gets the first of them.")

    def __call__(self, rows: Sequence[Row]) -> object:
        with _naming_failures(self._name):
            self._metric.reset()
            references = [texts if self._takes_all else texts[0] for _, texts in rows]
            self._metric.update([answer for answer, _ in rows], references)
            return self._metric.compute()


def _row(reply: Reply, target: Target) -> Row:
    return reply.text, list(target.references)


def _value(compute: _Stateful, key: str, rows: Sequence[Row]) -> float:
    return float(_number(compute(rows), key))


def _keys(result: object, name: str) -> list[str]:
    keys = [str(key) for key in result] if isinstance(result, Mapping) else [name]
    for key in keys:
        _number(result, key)
    return keys


def _number(result: object, key: str) -> float:
    """A bool stays one: it says that the answer is right or wrong."""
    value = result.get(key) if isinstance(result, Mapping) else result
    if isinstance(value, SupportsFloat) and math.prod(getattr(value, "shape", ())) == 1 and math.isfinite(value):
        return value if isinstance(value, bool) else float(value)
    raise UserError(f"The metric {key} must give one finite number or a bool, and gave {value!r:.80}.")


@contextmanager
def _naming_failures(name: str, answer: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a user's code can fail in any way
        where = "" if answer is None else f" on the answer {answer!r:.80}"
        raise UserError(f"The metric {name} failed{where}: {type(error).__name__}: {error}") from error
