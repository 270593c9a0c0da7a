"""Several runs as one table, with the best first."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_lora._evaluation.formatting import score_text, shortened
from lightning_lora._runs.report.task_scores import Standing, validation_rows
from lightning_lora._system.types import Json

_MOST_SETTINGS = 5
_LONGEST_VALUE = 30
_PLACES = ("out", "export.dirpath", "profile.dirpath", "trainer.default_root_dir")


@dataclass(frozen=True)
class RankedRun:
    place: str  # empty where it cannot be ranked
    run: int
    cells: list[str]


@dataclass(frozen=True)
class Ranking:
    note: str
    headings: list[str]
    rows: list[RankedRun]


def ranked(
    summaries: Sequence[Json], scores: Sequence[Sequence[Json]], differences: Mapping[str, Sequence[str]]
) -> Ranking:
    """By a task score that the finished runs have for the same rows, or else by the loss, if they share its rows."""
    finished = [run for run, summary in enumerate(summaries) if summary.get("finished")]
    standings = _on_the_same_rows([[one["standing"] for one in own if one.get("standing")] for own in scores], finished)
    losses = [summary.get("val_loss") for summary in summaries]
    shares_loss = len({(validation_rows(summary), _kind_of_loss(summary)) for summary in summaries if summary}) == 1

    def order(run: int) -> tuple[bool, float, float]:
        loss = losses[run] if shares_loss else None
        return run not in finished, -standings[run].score if run in standings else 0, math.inf if loss is None else loss

    first = next(iter(standings.values()), None)
    if first is not None:
        note = f"Ranked by {first.metric} on {first.title}."
    elif shares_loss and any(loss is not None for loss in losses):
        note = "Ranked by the validation loss."
    else:
        note = "These runs have no score for the same rows, so they are not ranked. Evaluate them together."
    settings = [name for name in differences if name not in _PLACES][:_MOST_SETTINGS]
    rows = []
    for place, run in enumerate(sorted(range(len(summaries)), key=order), 1):
        summary, loss = summaries[run], losses[run]
        cells = [score_text(first.metric, standings[run].score) if run in standings else ""] if first else []
        state = "" if run in finished else ", failed" if summary.get("failure") else ", stopped"
        cells += ["" if loss is None else f"{loss:.4f}", f"{summary.get('steps', 0):,}{state}"]
        cells += [shortened(differences[name][run], _LONGEST_VALUE) or "default" for name in settings]
        is_ranked = run in standings or (run in finished and shares_loss and loss is not None)
        rows.append(RankedRun(str(place) if is_ranked else "", run, cells))
    return Ranking(note, [*([first.metric] if first else []), "Validation loss", "Steps", *settings], rows)


def _on_the_same_rows(standings: Sequence[Sequence[Standing]], runs: Sequence[int]) -> dict[int, Standing]:
    for wanted in standings[runs[0]] if runs else ():
        found = {
            run: one for run in runs for one in standings[run] if (one.rows, one.metric) == (wanted.rows, wanted.metric)
        }
        if len(found) == len(runs):
            return found
    return {}


def _kind_of_loss(summary: Json) -> tuple[object, ...]:
    model = summary.get("model") or {}
    return model.get("objective"), model.get("beta"), str(model.get("rewards")), summary.get("data", {}).get("train_on")
