"""A number as Excel shows it under a cell's format, with the separators of English."""

import re
from decimal import ROUND_HALF_UP, Context, Decimal

# Quoted or escaped text, a currency, a colour or a locale, padding, the digits, and any other character.
_PART = re.compile(
    r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^\]-]*)[^\]]*\]|\[[A-Za-z]+\d*\]|[_*].'
    r"|(?P<digits>[#0?][#0?,]*(?:\.[#0?]*)?,*|\.[#0?]+)|(?P<other>.)"
)
_SECTION_END = re.compile(r';(?=(?:[^"]*"[^"]*")*[^"]*\Z)')
_ANY_SIZE = Context(prec=1000, rounding=ROUND_HALF_UP)
_LONGEST_FORMAT = 255  # Excel's own limit


def formatted(value: float, code: str) -> str:
    """Under a format that is not known here, such as a fraction or a condition, the number is given in full."""
    plain = f"{value:.15g}"  # Excel's own precision
    if len(code) > _LONGEST_FORMAT or not Decimal(plain).is_finite():
        return plain
    sections = _SECTION_END.split(code)
    section = 1 if value < 0 and sections[1:] else 2 if value == 0 and sections[2:] else 0
    parts = list(_PART.finditer(sections[section]))
    others = "".join(part["other"] or "" for part in parts)
    patterns = [part["digits"] for part in parts if part["digits"]]
    if not patterns or re.search(r"[Ee/@\[]", others):
        return plain
    number = abs(Decimal(plain)) * 100 ** others.count("%")
    shown = _in_groups(number, patterns) if patterns[1:] else [_digits(number, patterns[0])]
    texts = [shown.pop(0) if part["digits"] else part[part.lastgroup] if part.lastgroup else "" for part in parts]
    text = "".join(texts).strip()
    return f"-{text}" if value < 0 and section == 0 and re.search("[1-9]", text) else text


def _digits(number: Decimal, pattern: str) -> str:
    scaled = number / 1000 ** (len(pattern) - len(pattern.rstrip(",")))
    whole, _, decimals = pattern.rstrip(",").partition(".")
    rounded = scaled.quantize(Decimal(1).scaleb(-len(decimals)), context=_ANY_SIZE)
    before, _, after = f"{rounded:{',' * (',' in whole)}f}".partition(".")
    before = before.lstrip("0").zfill(whole.count("0"))
    after = after.rstrip("0").ljust(decimals.count("0"), "0")
    return f"{before}.{after}" if after else before


def _in_groups(number: Decimal, patterns: list[str]) -> list[str]:
    """As in a telephone number: the digits fill the groups from the right."""
    left, groups = _digits(number, "#"), []
    for pattern in reversed(patterns[1:]):
        groups.append(left[-len(pattern) :].zfill(pattern.count("0")))
        left = left[: -len(pattern)]
    return [left.zfill(patterns[0].count("0")), *reversed(groups)]
