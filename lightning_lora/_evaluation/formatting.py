"""Scores as text, for the terminal and for the report."""

from collections.abc import Mapping, Sequence

from lightning_lora._evaluation.names import is_share
from lightning_lora._system.types import Json


def score_text(name: str, value: float) -> str:
    """A user's own metric may have any scale."""
    return f"{value:.1%}" if is_share(name) else f"{value:.4g}"


def difference_text(name: str, difference: float, interval: Sequence[float] | None) -> str:
    """In percentage points, where the scores are percentages."""
    form, scale = ("{:+.1f}", 100) if is_share(name) else ("{:+.3g}", 1)
    value, *ends = (form.format(scale * number) for number in (difference, *(interval or ())))
    return f"{value} ({ends[0]} to {ends[1]})" if ends else value


def score_table(result: Json) -> tuple[list[str], dict[str, list[str]]]:
    """The headings, and for each metric its cells. `result` is one model's, from `evaluate`."""
    tuned, base = result["tuned"], result["base"]
    if base is None:
        return ["Score", "Rows"], {
            name: [score_text(name, value), _rows(result, name)] for name, value in tuned.items()
        }
    return comparison_table(result, base, result["intervals"], ("Base", "Tuned"))


def comparison_table(
    result: Json, other: Mapping[str, float], intervals: Mapping[str, Sequence[float] | None], names: tuple[str, str]
) -> tuple[list[str], dict[str, list[str]]]:
    rows = {}
    for name, interval in intervals.items():
        before, after = other[name], result["tuned"][name]
        change = difference_text(name, after - before, interval)
        rows[name] = [score_text(name, before), score_text(name, after), change, _rows(result, name)]
    return [*names, "Difference (95% interval)", "Rows"], rows


def rows_text(result: Json) -> str:
    kind = "" if result["split"] == "given" else f"{result['split']} "
    return f"{result['rows']:,} {kind}prompt{'s' * (result['rows'] != 1)}"


def leak_warning(result: Json) -> str:
    if not result["in_training"]:
        return ""
    if not result.get("includes_seen", True):
        return f"{result['in_training']:,} more prompts were trained on, and are left out of the scores."
    return f"{result['in_training']:,} of these prompts were also in training, so the scores may be too high."


def remarks(result: Json) -> list[str]:
    """What goes below the table of scores."""
    return [*_label_lines(result), *_general_lines(result)]


def _label_lines(result: Json) -> list[str]:
    if not (errors := result.get("label_errors")):
        return []
    worst = [f"{one['label']} ({one['right']:,} of {one['rows']:,} right)" for one in errors["worst"]]
    confusions = [f"{one['reference']} as {one['answer']} ({one['rows']:,})" for one in errors["confusions"]]
    lines = {
        f"{errors['no_label']:,} of {errors['rows']:,} answers are none of these rows' labels.": errors["no_label"],
        f"Worst labels: {', '.join(worst)}.": worst,
        f"Most often mistaken: {', '.join(confusions)}.": confusions,
    }
    return [line for line, applies in lines.items() if applies]


def _general_lines(result: Json) -> list[str]:
    if not (general := result.get("general")):
        return []
    base, tuned = general["base"], general["tuned"]
    change = difference_text("exact_match", tuned - base, general["interval"])
    lines = [f"Apart from the task, {general['rows']} general questions: base {base:.1%}, tuned {tuned:.1%}, {change}."]
    if general["interval"][1] < 0:
        lines.append(
            "The model has lost general skills. That does no harm if it will only do this task. "
            "Otherwise, add general chats to the training data."
        )
    return lines


def wrong_title(result: Json) -> str:
    """Free text has no one right answer."""
    is_graded = any(row["judged_by"] == "rouge_l" for row in result["wrong_answers"])
    verdict = "differ from the references" if is_graded else "are wrong"
    title = f"{result['wrong']:,} of {result['rows']:,} answers {verdict}"
    lost = result["wrong_where_base_is_right"]
    return title + (f", and the base got {lost:,} of those right" if lost else "")


def last_turn(prompt: str | Sequence[Json]) -> str:
    return prompt if isinstance(prompt, str) else str(prompt[-1]["content"])


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]} [...] {text[-length // 2 :]}"


def _rows(result: Json, name: str) -> str:
    return f"{result['metric_rows'][name]:,}"
