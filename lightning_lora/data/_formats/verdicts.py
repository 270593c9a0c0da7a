"""Whether a row is marked as one not to learn. A `label` may be such a verdict, as in KTO data, or a class."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from lightning_lora._chat.values import BadRowError, is_empty
from lightning_lora._system.types import Json
from lightning_lora.data._formats.flags import LEARN, truth_of
from lightning_lora.data._formats.row import normalize_name

Meaning = Literal["verdict", "class", "unclear"]

_ALWAYS_VERDICTS = {"kto_tag", "desirable", "is_desirable", *LEARN}
_VERDICT_WORDS = {"desirable": True, "undesirable": False, "chosen": True, "rejected": False, "-1": False}
# These may be classes, so they count only in a column that is known to hold verdicts.
_RATINGS = dict.fromkeys(("good", "up", "thumbs_up"), True) | dict.fromkeys(("bad", "down", "thumbs_down"), False)
_ROWS_FOR_A_CLASS = 10


class Labelled(NamedTuple):
    prompt: str
    answer: str
    label: object


def label_of(row: Mapping[str, object]) -> object:
    return next((value for name, value in row.items() if normalize_name(name) == "label"), None)


def meaning_of(sample: Iterable[Labelled]) -> Meaning:
    """What `label` is, judging by a source's first rows."""
    rows = [row for row in sample if not is_empty(row.label)]
    spellings = {str(row.label).strip().removesuffix(".0") for row in rows}
    is_numbered = all(spelling.lstrip("-").isdigit() for spelling in spellings)
    strays = sum(_truth(row.label) is None for row in rows)
    if strays > (0 if is_numbered else len(rows) / 10) or (is_numbered and len(spellings) > 2):
        return "class"
    rows = [row for row in rows if _truth(row.label) is not None]
    answers: dict[bool | None, set[str]] = defaultdict(set)
    by_prompt: dict[str, set[bool | None]] = defaultdict(set)
    for prompt, answer, label in rows:
        answers[_truth(label)].add(answer)
        by_prompt[prompt].add(_truth(label))
    if rows and all(truth_of(row.answer.rstrip(". ")) == _truth(row.label) for row in rows):
        return "class"  # the answer says the label
    contested = sum(len(labels) > 1 for labels in by_prompt.values())
    follows_answer = all(len(texts) == 1 for texts in answers.values()) and not answers[True] & answers[False]
    if contested > len(by_prompt) / (2 if follows_answer else 10):
        return "verdict"  # a prompt has a good answer and a bad one
    if rows and is_numbered:
        return "class" if follows_answer else "unclear"
    return "unclear" if follows_answer and len(rows) >= _ROWS_FOR_A_CLASS else "verdict"


def unwanted_by(unread: Mapping[str, object], meaning: Meaning) -> str | None:
    """The column, among those that a row's format does not read, that says not to learn the row."""
    for column, value in unread.items():
        name = normalize_name(column)
        is_verdict = name in _ALWAYS_VERDICTS or (name == "label" and meaning == "verdict")
        if is_verdict and _truth(value) is False:
            return column
    return None


def is_unclear(unread: Mapping[str, object], meaning: Meaning) -> bool:
    return meaning == "unclear" and _truth(label_of(unread)) is False


def named_verdict(row: Json, column: str) -> bool:
    """The verdict in the column that `columns` names."""
    value = row.get(column)
    if (truth := _RATINGS.get(normalize_name(str(value)), _truth(value))) is None:
        raise BadRowError(f'"{column}" must be true or false, 1 or 0, or good or bad, not {value!r:.40}')
    return truth


def _truth(value: object) -> bool | None:
    return (
        _VERDICT_WORDS.get(str(value).strip().lower(), truth_of(value))
        if isinstance(value, str | int)
        else truth_of(value)
    )
