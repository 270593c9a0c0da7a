"""A confusion matrix as a grid of shaded cells."""

from typing import NamedTuple

from lightning_lora._evaluation.formatting import shortened
from lightning_lora._system.types import Json

_MOST_LABELS = 24
_LONGEST_NAME = 30
_RIGHT, _WRONG = "0, 114, 178", "213, 94, 0"


class Cell(NamedTuple):
    rows: int
    colour: str


class ConfusionGrid(NamedTuple):
    title: str
    columns: list[str]
    rows: list[tuple[str, list[Cell]]]


def confusion_grid(confusion: Json | None) -> ConfusionGrid | None:
    """Of many labels, those of the commonest confusions. `confusion` is as `evaluate` gives it."""
    if confusion is None:
        return None
    names, counts = confusion["labels"], confusion["tuned"]
    shown = sorted(_most_confused(counts)[:_MOST_LABELS])
    rows = []
    for true in shown:
        own = [counts[true][given] for given in shown]
        own.append(sum(counts[true]) - sum(own))
        colours = [_RIGHT if given == true else _WRONG for given in [*shown, None]]
        cells = [_cell(count, sum(own), colour) for count, colour in zip(own, colours, strict=True)]
        rows.append((shortened(names[true], _LONGEST_NAME), cells))
    title = "References (rows) and answers (columns)"
    if len(shown) < len(names):
        title += f", for the {len(shown)} most confused of {len(names)} labels"
    return ConfusionGrid(title, [*(name for name, _ in rows), "(other)"], rows)


def _most_confused(counts: list[list[int]]) -> list[int]:
    labels = range(len(counts))
    pairs = sorted(
        ((true, given) for true in labels for given in labels if true != given), key=lambda at: -counts[at[0]][at[1]]
    )
    return list(dict.fromkeys([*(label for pair in pairs for label in pair), *labels]))


def _cell(count: int, total: int, colour: str) -> Cell:
    strength = 0.15 + 0.5 * count / total if count else 0
    return Cell(count, f"rgba({colour}, {strength:.2f})")
