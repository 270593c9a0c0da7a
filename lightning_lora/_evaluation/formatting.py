"""Scores as text, for the terminal and for the report."""

from collections.abc import Mapping, Sequence

from lightning_lora._evaluation.coverage import FEWEST_ROWS
from lightning_lora._evaluation.names import REWARD, is_share, lead_metric
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json

_PATH_SHOWN = 60  # the last characters of an image's
_KEPT_SHARE = 0.8  # of an earlier task's score. A few rows make no loss certain, so one below this is enough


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
    prompted, constrained = (result.get(name) and result[name]["scores"] for name in ("prompted", "constrained"))
    columns = {"Base": result["base"], "Prompted base": prompted, "Tuned": result["tuned"], "Constrained": constrained}
    columns["Images shuffled"] = result.get("shuffled") and result["shuffled"]["scores"]
    columns = {heading: scores for heading, scores in columns.items() if scores}
    headings = ["Score"] if len(columns) == 1 else list(columns)
    rows = {}
    for name, value in result["tuned"].items():
        rows[name] = [score_text(name, scores[name]) if name in scores else "" for scores in columns.values()]
        if result["base"] and name not in result["base"]:  # a reward may apply to none of its answers
            rows[name].append("")
        elif result["base"]:
            rows[name].append(difference_text(name, value - result["base"][name], result["intervals"][name]))
        rows[name].append(_rows(result, name))
    if result["base"]:
        headings.append("Difference (95% interval)")
    return [*headings, "Rows"], rows


def coverage_table(result: Json) -> tuple[list[str], dict[str, list[str]]] | None:
    """None where a threshold would change nothing."""
    curve = (result.get("constrained") or {}).get("coverage")
    if not curve or len(curve) == 1 or curve[0]["accuracy"] in (0, 1):
        return None
    rows = {f"{kept['threshold']:.4f}": [f"{kept['coverage']:.1%}", f"{kept['accuracy']:.1%}"] for kept in curve}
    return ["Answered", "Right"], rows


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
    return [
        *_prompted_lines(result),
        *_shuffled_lines(result),
        *_label_lines(result),
        *_threshold_lines(result),
        *_general_lines(result),
        *_earlier_lines(result),
    ]


def _prompted_lines(result: Json) -> list[str]:
    if not (prompted := result.get("prompted")):
        return []
    name = lead_metric(prompted["scores"])
    change = difference_text(name, result["tuned"][name] - prompted["scores"][name], prompted["intervals"][name])
    gain = f" Against the prompted base, {name} is {change}."
    told = "schema" if "json_valid" in prompted["scores"] else "labels"
    shown = f" and shown {prompted['examples']} training examples" if prompted["examples"] else ""
    return [f"The prompted base is told the {told}{shown}. The difference is that of tuned and base.{gain}"]


def _shuffled_lines(result: Json) -> list[str]:
    if not (shuffled := result.get("shuffled")):
        return []
    name = lead_metric(shuffled["scores"])
    interval = shuffled["intervals"][name]
    gain = difference_text(name, result["tuned"][name] - shuffled["scores"][name], interval)
    verdict = (
        "So it uses the images." if interval and interval[0] > 0 else "That does not show that it uses the images."
    )
    return [f"With each prompt's own images, the tuned model's {name} is {gain} against shuffled ones. {verdict}"]


def _threshold_lines(result: Json) -> list[str]:
    found = result.get("constrained") or {}
    if "threshold" not in found:
        return []
    wanted, rows = f"{100 * found['wanted_accuracy']:g}% accuracy", found["validation_rows"]
    if rows < FEWEST_ROWS:
        return [f"No threshold for {wanted} is chosen on {rows} validation rows. Train with {FEWEST_ROWS} or more."]
    if found["threshold"] is None:
        return [f"No confidence gives {wanted} on {FEWEST_ROWS} or more of the {rows:,} validation rows."]

    def outcome(kept: Json) -> str:
        right = "" if kept["accuracy"] is None else f", and {kept['accuracy']:.1%} of those are right"
        return f"{kept['coverage']:.1%} are answered{right}"

    line = f"For {wanted}, keep the constrained answers with a confidence of at least {found['threshold']:.4f}. "
    line += f"Of the {rows:,} validation rows that chose it, {outcome(found['on_validation'])}."
    if found["on_these_rows"] is None:
        return [f"{line} Confirm that on other rows."]
    return [f"{line} Of the rows scored above, {outcome(found['on_these_rows'])}."]


def _earlier_lines(result: Json) -> list[str]:
    lines = []
    for task in result.get("earlier_tasks", ()):
        name = task["metric"]
        change = difference_text(name, task["tuned"] - task["before"], task["interval"])
        lines.append(
            f"The earlier task of {task['model']}, on {rows_text(task)}: {name} was "
            f"{score_text(name, task['before'])}, and is now {score_text(name, task['tuned'])}, {change}."
        )
        if task["interval"][1] < 0 or task["tuned"] < _KEPT_SHARE * task["before"]:
            files = [one for train in task["train"] for one in (train if isinstance(train, list) else [train])]
            how = f", with {setting('data.train', files)}" if all(isinstance(one, str) for one in files) else ""
            lines.append(f"To keep that task, train again with its rows mixed in{how}.")
    return lines


def _label_lines(result: Json) -> list[str]:
    if not (errors := result.get("label_errors")):
        return []
    worst = [f"{one['label']} ({one['right']:,} of {one['rows']:,} right)" for one in errors["worst"]]
    confusions = [f"{one['reference']} as {one['answer']} ({one['rows']:,})" for one in errors["confusions"]]
    lines = {
        f"{errors['no_label']:,} of {errors['rows']:,} unconstrained answers are no label at all.": errors["no_label"],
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
        repair = "" if result.get("shuffled") else ", or repair it by on-policy distillation (docs/rewards.md)"
        lines.append(
            "The model has lost general skills. That does no harm if it will only do this task. "
            f"Otherwise, add general chats to the training data{repair}."
        )
    return lines


def wrong_title(result: Json) -> str:
    """Free text has no one right answer."""
    is_graded = any(row["judged_by"] == "rouge_l" for row in result["wrong_answers"])
    verdict = "differ from the references" if is_graded else "are wrong"
    if any(row["judged_by"] == REWARD for row in result["wrong_answers"]):
        verdict = "have less than the highest reward"
    title = f"{result['wrong']:,} of {result['rows']:,} answers {verdict}"
    lost = result["wrong_where_base_is_right"]
    return title + (f", and the base got {lost:,} of those right" if lost else "")


def last_turn(prompt: str | Sequence[Json]) -> str:
    content = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    if not isinstance(content, list):
        return str(content)
    return " ".join(part.get("text") or f"[{str(part.get('image', 'image'))[-_PATH_SHOWN:]}]" for part in content)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]} [...] {text[-length // 2 :]}"


def _rows(result: Json, name: str) -> str:
    return f"{result['metric_rows'][name]:,}"
