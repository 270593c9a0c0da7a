"""Results that a notebook shows as tables. Otherwise they are plain dicts, lists and strings."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any, Self

from lightning_lora._display.audit_text import audit_text, audit_title, conflict_lines
from lightning_lora._display.console import table_text
from lightning_lora._evaluation import formatting
from lightning_lora._system.types import Json
from lightning_lora.errors import escape_controls

_MOST_ROWS = 50
_WRONG_SHOWN = 5
_LONGEST_TEXT = 500


class Result(dict[str, Any]):
    def _repr_html_(self) -> str:
        facts = [(name, _shown(value)) for name, value in self.items() if isinstance(value, str | int | float)]
        return _table([], facts)


class Checks(Result):
    def _repr_html_(self) -> str:
        marks = {True: "ok", False: "FAILED", None: "skipped"}
        rows = [(check["name"], marks[check["passed"]], check["detail"]) for check in self["checks"]]
        return _table(["Check", "", ""], rows, f"{self['export']} is {'' if self['passed'] else 'not '}verified")


class ScoreTable(Result):
    def __str__(self) -> str:
        parts = []
        for run in self["runs"]:
            parts += [_scores_title(run), table_text(*formatting.score_table(run)), *formatting.remarks(run)]
        return escape_controls("\n".join(parts))

    def _repr_html_(self) -> str:
        return "".join(map(_scores_of, self["runs"]))


class Suspects(Result):
    def __str__(self) -> str:
        return escape_controls(audit_text(self))

    def _repr_html_(self) -> str:
        titles = {"reference": "In the data", "answer": "The model", "neighbours_answer": "Similar rows"}
        keys = [key for key in titles if key in self["suspects"][0]]
        rows = [(row["place"], formatting.last_turn(row["prompt"]), *map(row.get, keys)) for row in self["suspects"]]
        suspects = _table(["Row", "Prompt", *(titles[key] for key in keys)], rows, audit_title(self))
        return suspects + _table([], [[line.strip()] for line in conflict_lines(self)])


class Answer(str):
    """`row` is what `commands.generate` gives, with `finished` and any `base_answer`."""

    row: Json

    @classmethod
    def of(cls, row: Json) -> Self:
        answer = cls(row["answer"])
        answer.row = row
        return answer

    @property
    def confidence(self) -> float | None:
        """Of a constrained answer."""
        return self.row.get("confidence")

    def _repr_html_(self) -> str:
        return _answers_table([self.row])


class Answers(list[Answer]):
    @property
    def rows(self) -> list[Json]:
        return [answer.row for answer in self]

    def _repr_html_(self) -> str:
        return _answers_table(self.rows)


def _answers_table(rows: Sequence[Json]) -> str:
    titles = {"reference": "Reference", "base_answer": "Base", "answer": "Answer", "confidence": "Confidence"}
    keys = [key for key in titles if any(key in row for row in rows)]
    cells = [
        [formatting.last_turn(row["prompt"]), *(_shown(row.get(key, "")) for key in keys)] for row in rows[:_MOST_ROWS]
    ]
    notes = [f"The first {_MOST_ROWS} of {len(rows):,} answers."] * (len(rows) > _MOST_ROWS)
    if cut := sum(not row["finished"] for row in rows):
        notes.append(f"{cut:,} cut short by max_new_tokens.")
    return _table(["Prompt", *(titles[key] for key in keys)], cells, " ".join(notes))


def _scores_title(run: Json) -> str:
    return f"{run['model']}, on {formatting.rows_text(run)}. {formatting.leak_warning(run)}".strip()


def _scores_of(run: Json) -> str:
    headings, scores = formatting.score_table(run)
    html = _table(["", *headings], [(name, *cells) for name, cells in scores.items()], _scores_title(run))
    html += _table([], [[line] for line in formatting.remarks(run)])
    if coverage := formatting.coverage_table(run):
        html += _table(["From a confidence of", *coverage[0]], [(name, *cells) for name, cells in coverage[1].items()])
    if not run["wrong"]:
        return html
    wrong = [
        (formatting.last_turn(row["prompt"]), row["references"][0], row["answer"])
        for row in run["wrong_answers"][:_WRONG_SHOWN]
    ]
    return html + _table(["Prompt", "Reference", "Answer"], wrong, formatting.wrong_title(run))


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], caption: str = "") -> str:
    """The classes keep a notebook from reading text between dollar signs as mathematics."""

    def line(tag: str, cells: Sequence[str]) -> str:
        texts = (escape(formatting.shortened(cell, _LONGEST_TEXT)) for cell in cells)
        style = "text-align: left; white-space: pre-wrap"
        return "<tr>" + "".join(f'<{tag} style="{style}">{text}</{tag}>' for text in texts) + "</tr>"

    title = f"<caption>{escape(caption)}</caption>" if caption else ""
    body = "".join(line("td", cells) for cells in rows)
    return f'<table class="tex2jax_ignore mathjax_ignore">{title}{line("th", headings)}{body}</table>'
