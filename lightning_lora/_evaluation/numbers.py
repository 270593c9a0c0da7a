"""The result that an answer arrives at: a number, or a formula in LaTeX."""

import logging
import os
import re
import threading
from fractions import Fraction
from functools import lru_cache

Result = frozenset[Fraction] | str  # the readings of a number, or a formula

_GROUP_MARK = "[ '\u2019\u00a0\u2009\u202f]"
_SIGN = r"(?:(?<![A-Za-z0-9)\]])[-\u2212\uff0d]\$?)?"
_DIGITS = "|".join(
    [
        r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?",
        r"[1-9]\d{0,2}(?:(?:\.\d{3}){2,}(?:,\d+)?|\.\d{3},\d+)(?!\d)",
        rf"(?<![\d.,])[1-9]\d{{0,2}}(?:{_GROUP_MARK}\d{{3}})+(?!\d)(?:[.,]\d+)?",
        r"(?<![\d,(\[])\d+,\d+(?![\d)\]]|[.,]\d)",  # a decimal comma, and no list or pair
        r"(?:\d+|(?<!\w)(?=\.\d))(?:\.\d+)?(?:/\d+|[eE][-+]?\d{1,3}(?!\w))?",
    ]
)
_NUMBER = rf"{_SIGN}(?:{_DIGITS})"
_BRACED = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_FORMULA = "|".join(
    [
        r"\$(?![\s\d,.]+[a-z]{2})[^$\n]{0,200}?[\\^][^$\n]{0,200}\$",
        r"\\\([^\n]{0,200}?[\\^][^\n]{0,200}?\\\)",
        rf"-?\d*(?:\\[dt]?frac\s*{_BRACED}\s*{_BRACED}|\\sqrt\s*(?:{_BRACED}|\d+)|\\pi\b)",
        r"-?\d+\^(?:\d+|\{-?\d+\})",
    ]
)
_ANY_RESULT = re.compile(rf"({_FORMULA})|(?<![A-Za-z]\^)({_NUMBER})")
_RESULT = rf"(?:({_FORMULA})|\$?({_NUMBER}))"
_AS_IN_GSM8K = re.compile(rf"####\s*{_RESULT}(?=[^\w\n]*(?:\n|$))")  # "#### 1. Title" is a heading
_STATED = re.compile(rf"\banswer(?: is|:)[\s:*]*{_RESULT}(?=\*\*|[^\w\n]*(?:\n|$))", re.IGNORECASE)
_WHOLE = re.compile(rf"\A(?:({_FORMULA})|\$?({_NUMBER})%?)\.?\Z")
_BOXED_NUMBER = re.compile(rf"\s*\\?\$?({_NUMBER})\s*\\?%?\s*")
# What might take without end to work out, as Windows and threads have no timer to stop it.
_EXPLOSIVE = re.compile(r"\^[^+=,]*\^|\^\D{0,2}\d{4}|\d{4}\W?!|!\W?!|\\(int|sum|prod|lim)")
_LONGEST = 300  # characters of a number or a formula
_SECONDS = 5


def marked_result(text: str) -> Result | None:
    """The one that is marked as the result, or that is the whole text."""
    if match := _AS_IN_GSM8K.search(text):
        return _read(match)
    if (boxed := _last_box(text)) is not None:
        number = _BOXED_NUMBER.fullmatch(re.sub(r"\{,\}|,\\!", ",", boxed))
        return _readings(number[1]) if number else boxed
    return next((_read(match) for pattern in (_STATED, _WHOLE) if (match := pattern.search(text))), None)


def final_result(text: str) -> Result | None:
    """The marked one, or else the last."""
    if (marked := marked_result(text)) is not None:
        return marked
    found = [match for match in _ANY_RESULT.finditer(text) if match[0].strip("-\u2212\uff0d$")]
    return _read(found[-1]) if found else None


def same_result(given: Result, reference: Result) -> bool:
    if isinstance(given, frozenset) and isinstance(reference, frozenset):
        return bool(given & reference)
    return any(_same_formula(one, other) for one in _as_formulas(given) for other in _as_formulas(reference))


def _read(match: re.Match[str]) -> Result | None:
    return re.sub(r"\A(\$|\\\()|(\$|\\\))\Z", "", match[1]) if match[1] else _readings(match[2])


def _last_box(text: str) -> str | None:
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if box else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()].strip() or None
    return None


def _readings(number: str) -> frozenset[Fraction] | None:
    """Only a number such as 70.000 has two."""
    plain = re.sub(f"{_GROUP_MARK}|\\$", "", re.sub("[\u2212\uff0d]", "-", number))
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", plain):
        spellings = [plain.replace(",", "")]
    elif "," in plain or plain.count(".") > 1:
        spellings = [plain.replace(".", "").replace(",", ".")]
    else:
        spellings = [plain, plain.replace(".", "")] if re.fullmatch(r"-?[1-9]\d{0,2}\.000", plain) else [plain]
    try:
        return frozenset(map(_fraction, spellings)) if len(number) <= _LONGEST else None
    except (ValueError, ZeroDivisionError):
        return None


def _fraction(spelling: str) -> Fraction:
    numerator, _, denominator = spelling.partition("/")
    return Fraction(numerator) / int(denominator or 1)


def _as_formulas(result: Result) -> list[str]:
    if isinstance(result, str):
        return [result]
    return [str(one) if one.denominator == 1 else f"\\frac{{{one.numerator}}}{{{one.denominator}}}" for one in result]


@lru_cache(4096)
def _same_formula(given: str, reference: str) -> bool:
    if "".join(given.split()) == "".join(reference.split()):
        return True
    if any(len(formula) > _LONGEST or _EXPLOSIVE.search(formula) for formula in (given, reference)):
        return False
    from math_verify import LatexExtractionConfig, parse, verify  # slow to import

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns where it has no timer
    has_timer = os.name == "posix" and threading.current_thread() is threading.main_thread()
    seconds = _SECONDS if has_timer else None
    wanted, found = (
        parse(f"\\boxed{{{formula}}}", [LatexExtractionConfig()], parsing_timeout=seconds)
        for formula in (reference, given)
    )
    return bool(verify(wanted, found, timeout_seconds=seconds))
