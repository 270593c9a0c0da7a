"""A chat template's date, fixed."""

import json
from datetime import date


def stopped_clock(day: date) -> str:
    """Jinja that shadows `strftime_now`. It goes before the template when rendering, and is never exported."""
    spelled = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpSTUwWxXyYzZ"}
    spelled |= {"%-d": str(day.day), "%-m": str(day.month)}
    filters = "".join(f" | replace({json.dumps(code)}, {json.dumps(text)})" for code, text in spelled.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
