"""Whether a row is marked as one not to learn. A column such as `label` may hold that verdict, or a class."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from lightning_lora._chat.values import BadRowError, UndecidedError, is_empty
from lightning_lora._system.types import Json
from lightning_lora.data._formats.advice import columns_setting
from lightning_lora.data._formats.flags import LEARN, truth_of
from lightning_lora.data._formats.row import normalize_name

Meaning = Literal["verdict", "class", "unclear"]

_ALWAYS_VERDICTS = {"kto_tag", "desirable", "is_desirable", *LEARN}
_MAYBE_VERDICTS = {
    *("label", "rating", "feedback", "quality", "verdict", "vote", "thumbs", "thumbs_up", "score", "reward", "grade"),
    *("correct", "correctness", "good", "approved", "accepted", "helpful", "valid", "passed", "liked", "status"),
    *("eval", "evaluation", "judgement", "judgment", "review"),
}
_INNER_VERDICTS = {"rating", "feedback", "quality", "verdict", "vote", "thumbs", "thumbs_up", "is_correct"}
_VERDICT_WORDS = {"desirable": True, "undesirable": False, "chosen": True, "rejected": False, "-1": False}
_GOOD = ("good", "up", "thumbs_up", "correct", "right", "pass", "approved", "accepted", "like", "\U0001f44d")
_DISAPPROVING = ("bad", "poor", "thumbs_down", "incorrect", "wrong", "\U0001f44e")  # in a column of any name
_BAD = (*_DISAPPROVING, "down", "fail", "dislike")
_RATINGS = dict.fromkeys(_GOOD, True) | dict.fromkeys(_BAD, False)
_KTO_COLUMNS = {"prompt", "completion", "label"}
_ROWS_FOR_A_CLASS = 4


class Answered(NamedTuple):
    prompt: str
    answer: str
    unread: Json
    columns: frozenset[str]


def possible_verdicts(row: Mapping[str, object]) -> list[str]:
    """The columns that may say whether the row's answer is a good one."""
    return [name for name, value in row.items() if _may_be_verdict(name, value) and not is_empty(value)]


def meanings_of(sample: Sequence[Answered]) -> dict[str, Meaning]:
    """Judging by a source's first rows."""
    columns = dict.fromkeys(name for row in sample for name in possible_verdicts(row.unread))
    return {name: _meaning(name, [row for row in sample if not is_empty(row.unread.get(name))]) for name in columns}


def flag_against(unread: Mapping[str, object]) -> str | None:
    """The column, among those that a row's format does not read, that can only mean not to learn the row."""
    flags = (name for name in unread if normalize_name(name) in _ALWAYS_VERDICTS)
    return next((name for name in flags if _truth(unread[name]) is False), None)


def verdict_against(unread: Mapping[str, object], meanings: Mapping[str, Meaning]) -> str | None:
    """The same among the columns that may be verdicts. Raises UndecidedError for one that may be a class too."""
    for name in possible_verdicts(unread):
        meaning = meanings.get(name, "unclear")
        if _truth(unread[name]) is not False or meaning == "class":
            continue
        if meaning == "verdict":
            return name
        raise UndecidedError(
            f'"{name}" is {unread[name]!r:.40}, which may mark a bad answer, or be a class. To leave such rows out, '
            f"pass {columns_setting(label=name)}. To learn them, pass {columns_setting(label=None)}. "
            "Any other columns go "
            "in the same flag"
        )
    return None


def refuse_inner_marks(row: Json) -> None:
    """For a mark on a turn or inside an object, which `columns` cannot name."""
    for column, value in row.items():
        objects = (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict))
        for name, mark in (field for fields in objects for field in fields.items()):
            if name in _INNER_VERDICTS and _truth(mark) is False:
                raise UndecidedError(
                    f'"{column}" has "{name}": {mark!r:.40}, which may mark a bad answer. To leave that out, give the '
                    f'turn or the row "weight": 0 in its place. To learn it, pass {columns_setting(label=None)}'
                )


def named_verdict(row: Json, column: str) -> bool:
    """The verdict in the column that `columns` names."""
    value = row.get(column)
    if (truth := _truth(value)) is None:
        raise BadRowError(f'"{column}" must be true or false, 1 or 0, or good or bad, not {value!r:.40}')
    return truth


def _may_be_verdict(name: str, value: object) -> bool:
    plain = normalize_name(name)
    if plain in _ALWAYS_VERDICTS:
        return False
    is_rated = isinstance(value, str) and value.strip().lower() in _DISAPPROVING
    return is_rated or plain.rpartition("_")[2] in _MAYBE_VERDICTS or plain in _MAYBE_VERDICTS


def _meaning(column: str, labelled: Sequence[Answered]) -> Meaning:
    spellings = {str(row.unread[column]).strip().removesuffix(".0") for row in labelled}
    is_numbered = all(spelling.lstrip("-").replace(".", "").isdigit() for spelling in spellings)
    rows = [(row, truth) for row in labelled if (truth := _truth(row.unread[column])) is not None]
    is_two_valued = len(rows) >= len(labelled) / 2 or any(spelling.lower() in _DISAPPROVING for spelling in spellings)
    if is_numbered:
        is_two_valued = len(rows) == len(labelled) and len(spellings) <= 2
    if not is_two_valued or all(_truth(row.answer.rstrip(". ")) == truth for row, truth in rows):
        return "class"
    follows_answer = _has_one_each((row.answer, truth) for row, truth in rows)
    by_prompt: dict[str, set[bool]] = defaultdict(set)
    for row, truth in rows:
        by_prompt[row.prompt].add(truth)
    contested = sum(len(truths) > 1 for truths in by_prompt.values())
    if contested > len(by_prompt) / (2 if follows_answer else 10):
        return "verdict"  # a prompt has a good answer and a bad one
    if follows_answer and is_numbered and len(rows) > 2:
        return "class"
    is_kto = column == "label" and all(row.columns >= _KTO_COLUMNS for row, _ in rows)
    is_boolean = all(str(row.unread[column]).strip().lower() in ("true", "false") for row, _ in rows)
    opens_with_class = len(rows) >= _ROWS_FOR_A_CLASS and _has_one_each(
        (row.answer.partition(" ")[0], truth) for row, truth in rows
    )
    return "verdict" if is_kto and is_boolean and not opens_with_class else "unclear"


def _has_one_each(texts: Iterable[tuple[str, bool]]) -> bool:
    """Whether each label has one text of its own."""
    pairs = set(texts)
    return len(pairs) == len({text for text, _ in pairs}) == len({truth for _, truth in pairs})


def _truth(value: object) -> bool | None:
    if not isinstance(value, str | int | float):
        return None
    spelled = str(value).strip().lower().replace(" ", "_")
    return _RATINGS.get(spelled, _VERDICT_WORDS.get(spelled.removesuffix(".0"), truth_of(value)))
