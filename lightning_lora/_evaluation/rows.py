"""The rows that `evaluate` is asked for, as the same cases for each of its models."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._evaluation.cases import (
    TURNS,
    Case,
    Exchange,
    Position,
    count_prompts,
    explain_left_out,
    make_cases,
    read_exchanges,
    sample,
    seen_positions,
)
from lightning_lora._evaluation.ranking import PairKey, read_pairs
from lightning_lora._evaluation.run_data import RunData, Shape, file_rows, read_as_trained
from lightning_lora._forward.batch import Row
from lightning_lora._hub.source import max_positions
from lightning_lora._inference.model import InferenceModel
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora.data._formats.detect import Columns
from lightning_lora.data._readers.entries import check_settings, with_streams
from lightning_lora.data._selection import Selection
from lightning_lora.errors import UserError, check_choice, check_number

_ANY_LENGTH = 2**20


@dataclass(frozen=True)
class RowRequest:
    data: object
    columns: Columns | None
    system: str | None
    encoding: str | None
    on_bad_row: str
    max_rows: int | None
    turns: str
    include_seen: bool

    def __post_init__(self) -> None:
        check_settings(self.columns, self.system, None)
        check_choice("on_bad_row", self.on_bad_row, ("error", "skip"))
        check_choice("turns", self.turns, TURNS)
        if self.max_rows is not None:
            check_number("max_rows", self.max_rows, at_least=1, whole=True)
        if self.data is None and (self.columns, self.system, self.encoding) != (None, None, None):
            raise UserError(
                f"{setting('columns')}, {setting('system')} and {setting('encoding')} are for the rows of "
                f"{setting('data')}."
            )


class SharedCases(NamedTuple):
    split: str  # test, validation or given
    name: str  # of the rows
    cases: list[list[Case]]  # for each model, in one order
    pairs: list[list[list[Row]]]  # the same for the preference pairs among the rows
    seen_left_out: int


def shared_cases(
    request: RowRequest, runs: Sequence[RunData], models: Sequence[InferenceModel], *, as_prompts: bool = False
) -> SharedCases:
    """With `as_prompts`, a row needs no answer."""
    split, selections = _selections(request, runs, as_prompts=as_prompts)
    if kind := next(filter(None, (run.preference for run in runs)), None):  # all are scored against one answer
        selections = [replace(selection, preference=kind) for selection in selections]
    if any(run.prompt and run.prompt.images for run in runs):
        selections = [replace(selection, takes_images=True) for selection in selections]
    left_out: Counter[str] = Counter()
    every = read_exchanges(selections[0], request.turns, left_out)
    seen = set() if request.include_seen else _seen_by_any(runs, selections, every)
    exchanges = sample([exchange for exchange in every if exchange.position not in seen], request.max_rows)
    cases = [
        _cases(exchanges, None if selection == selections[0] else selection, model, left_out)
        for selection, model in zip(selections, models, strict=True)
    ]
    name = selections[0].sources.name
    seen_left_out = count_prompts([exchange for exchange in every if exchange.position in seen])
    if seen_left_out and not exchanges:
        raise UserError(
            f"All {seen_left_out:,} prompts of {name} were trained on, so their scores would say nothing of new ones. "
            f"Give other rows with {setting('data')}, or pass {setting('include_seen')} to score these anyway."
        )
    shared = set.intersection(*({case.position for case in own} for own in cases))
    explain_left_out(left_out, name, has_cases=bool(shared))
    if len(shared) < len(cases[0]):
        notice(f"{len(cases[0]) - len(shared):,} prompts are left out, since they do not suit every model.")
    rows = {exchange.position[0] for exchange in exchanges}
    pairs = [_pairs(selection, rows, model) for selection, model in zip(selections, models, strict=True)]
    keys = [key for key in pairs[0] if key[0] in rows and all(key in own for own in pairs)]
    if kind == "labels" and not keys:
        notice(f"No prompt of {name} has both a desirable and an undesirable answer, so no pairs are ranked.")
    cases = [[case for case in own if case.position in shared] for own in cases]
    return SharedCases(split, name, cases, [[own[key] for key in keys] for own in pairs], seen_left_out)


def _seen_by_any(runs: Sequence[RunData], selections: Sequence[Selection], first: list[Exchange]) -> set[Position]:
    """Runs are compared on the same prompts. `first` are the exchanges of the first selection."""
    seen: set[Position] = set()
    for run, selection in zip(runs, selections, strict=True):
        if run.trained_prompts is not None:
            is_first = selection == selections[0]
            own = first if is_first else read_exchanges(selection, "all", Counter())
            seen |= seen_positions(own, run.trained_prompts)
    return seen


def _pairs(selection: Selection, rows: set[int], model: InferenceModel) -> dict[PairKey, list[Row]]:
    if model.prompter.raw:
        return {}
    if selection.preference != "labels":  # or a pair's rejected answer may be in any other row
        selection = replace(selection, rows=rows)
    return read_pairs(selection, model.prompter.renderer, max_positions(model.skeleton.config) or _ANY_LENGTH)


def _selections(request: RowRequest, runs: Sequence[RunData], *, as_prompts: bool) -> tuple[str, list[Selection]]:
    """The same rows, shaped for each run as its training data was."""
    first = runs[0]
    if request.data is None:
        split, held = first.held_out()
        held = replace(held, prompts=as_prompts)
        others = tuple(entry.columns for entry in held.sources.entries if entry.columns)
        return split, [
            held
            if _is_alike(run, first)
            else read_as_trained(lambda shape: held.shaped_by(*shape), run.prompt, run.preference, others)
            for run in runs
        ]
    data = with_streams(request.data, {})

    def read(shape: Shape) -> Selection:
        shape = request.columns or shape[0], shape[1] if request.system is None else request.system
        rows = file_rows(data, "test", shape, request.encoding, request.on_bad_row == "skip")
        return replace(rows, prompts=as_prompts)

    if request.columns is not None:
        return "given", [read((None, (run.prompt or PromptFormat()).system)) for run in runs]
    others = tuple(columns for run in runs for columns, _ in run.shapes if columns)
    found = [read_as_trained(read, first.prompt, first.preference, others)]
    return "given", found + [
        found[0] if _is_alike(run, first) else read_as_trained(read, run.prompt, run.preference, others)
        for run in runs[1:]
    ]


def _cases(
    exchanges: list[Exchange], reshaped: Selection | None, model: InferenceModel, left_out: Counter[str]
) -> list[Case]:
    if reshaped is not None:
        wanted = {exchange.position for exchange in exchanges}
        own = read_exchanges(reshaped, "all", Counter())
        exchanges = [exchange for exchange in own if exchange.position in wanted]
    too_long: Counter[str] = Counter()
    cases = make_cases(exchanges, model.prompter, max_positions(model.skeleton.config), too_long)
    left_out |= too_long
    return cases


def _is_alike(run: RunData, first: RunData) -> bool:
    """A model that does not say how it was trained gets the first one's prompts."""
    return run.prompt is None or run.shapes == first.shapes
