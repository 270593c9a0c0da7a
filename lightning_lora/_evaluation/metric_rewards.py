"""The built-in metrics as rewards: a score between 0 and 1 for each answer alone."""

from collections.abc import Callable, Sequence
from statistics import fmean

from lightning_lora._chat.messages import Chat, assistant_turn, read_call, user_turn
from lightning_lora._chat.prompter import Prompter
from lightning_lora._evaluation import metrics
from lightning_lora._evaluation.cases import Case
from lightning_lora._evaluation.metrics import Reply, Target
from lightning_lora._evaluation.names import FIELD_PREFIX
from lightning_lora._evaluation.scoring import NEEDS
from lightning_lora.errors import UserError

_Score = Callable[[Reply, Target], float]


def _json_fields(reply: Reply, target: Target) -> float:
    names = {name for fields in target.fields for name in fields}
    return fmean(metrics.field_match(name, reply, target) for name in names)


def _bleu(reply: Reply, target: Target) -> float:
    """With one added to the counts of the longer n-grams, or a short or nearly right answer would score 0."""
    counts = metrics.bleu_counts(reply, target)
    for name in ("numerator", "denominator"):
        counts[name][1:] += 1
    return metrics.bleu([counts])


# Each with what a row must have, for it to be scored.
_METRICS: dict[str, tuple[_Score, Callable[[Target], object]]] = {
    "exact_match": (metrics.exact_match, lambda target: target.references),
    "macro_f1": (metrics.exact_match, lambda target: target.references),  # which it is, for a single answer
    "stopped": (metrics.stopped, lambda _: True),
    "json_valid": (metrics.json_valid, lambda target: target.json or not target.references),
    "json_match": (metrics.json_match, lambda target: target.json),
    "json_fields": (_json_fields, lambda target: any(target.fields)),
    "final_number": (metrics.same_number, lambda target: target.is_text and target.numbers),
    "tool_name": (metrics.tool_name, lambda target: target.calls),
    "tool_arguments": (metrics.tool_arguments, lambda target: target.calls),
    "no_call": (metrics.no_call, lambda target: target.has_tools and not (target.calls or target.has_call)),
    "rouge_l": (metrics.rouge_l, lambda target: target.references),
    "bleu": (_bleu, lambda target: target.references),
}


def metric_rewards(
    name: str, cases: Sequence[Case], replies: Sequence[Reply], prompter: Prompter
) -> list[float | None]:
    """None where the metric does not apply to the row. An answer that was cut off gets 0, since its end is unknown."""
    score, applies = _metric(name)
    distinct = list({id(case): case for case in cases}.values())  # a group's answers share theirs
    calls = _example_calls(prompter) if any(case.functions for case in distinct) else []
    targets = dict(zip(map(id, distinct), metrics.make_targets(distinct, calls), strict=True))
    rewards: list[float | None] = []
    for case, reply in zip(cases, replies, strict=True):
        target = targets[id(case)]
        rewards.append(float(reply.finished and score(reply, target)) if applies(target) else None)
    return rewards


def applies_to_any(name: str, cases: Sequence[Case]) -> bool:
    _, applies = _metric(name)
    return any(map(applies, metrics.make_targets(cases)))


def wanted_reference(name: str) -> str:
    return "a JSON object with that field" if name.startswith(FIELD_PREFIX) else NEEDS[name]


def _example_calls(prompter: Prompter) -> list[tuple[str, set[str]]]:
    """How the template writes a call, which no reference in this batch may show."""
    call = read_call({"id": "call00001", "name": "look_up", "arguments": {"word": "tea"}}, "call")
    chat = Chat([user_turn("Hello"), assistant_turn("") | {"tool_calls": [call]}])
    try:
        return [(prompter.final_text(prompter.answer_text(chat)), {"look_up"})]
    except UserError:
        return []


def _metric(name: str) -> tuple[_Score, Callable[[Target], object]]:
    return _METRICS.get(name) or _of_field(name.removeprefix(FIELD_PREFIX))


def _of_field(name: str) -> tuple[_Score, Callable[[Target], object]]:
    def score(reply: Reply, target: Target) -> float:
        return metrics.field_match(name, reply, target)

    return score, lambda target: any(name in fields for fields in target.fields)
