"""Scoring generated answers as the model trains."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import isfinite
from pathlib import Path

import torch
from lightning import Callback, LightningModule, Trainer
from torchmetrics import Metric

from lightning_lora._chat.prompter import Prompter
from lightning_lora._context import context_of, planned_steps
from lightning_lora._evaluation.answers import batches
from lightning_lora._evaluation.cases import (
    TURNS,
    Case,
    explain_left_out,
    has_form,
    make_cases,
    read_exchanges,
    reference_length,
    sample,
    seen_positions,
)
from lightning_lora._evaluation.names import choice_for_logged
from lightning_lora._evaluation.results import replies_of
from lightning_lora._evaluation.run_data import file_rows, read_as_trained
from lightning_lora._evaluation.scoring import Scorer, read_choices
from lightning_lora._generation.complete import Completion, complete
from lightning_lora._generation.continuous import Limits
from lightning_lora._generation.request import Sampling
from lightning_lora._hub.source import max_positions
from lightning_lora._models.sharding import is_sharded
from lightning_lora._stored.adapter_record import DataSummary, Validation
from lightning_lora._stored.run_record import DataRecords
from lightning_lora._system.activity import activity
from lightning_lora._system.lightning_internals import callbacks_of, datamodule_of
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Json
from lightning_lora.callbacks._prompting import data_records, language_model, prompter_of
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._module import corpus_of
from lightning_lora.data._readers.entries import with_streams
from lightning_lora.data._selection import Selection
from lightning_lora.errors import UserError, check_choice, check_number

_ROWS = 32
_SHORT_ANSWER = 128  # tokens, with the room that a wrong answer gets


@dataclass
class _Task:
    cases: list[Case]
    scorer: Scorer
    prompter: Prompter
    sampling: Sampling
    is_seen: bool  # all of its prompts were trained on. Where only some were, those are left out


class TaskMetrics(Callback):
    """Scores greedy answers to the same held-out prompts at each validation, and logs val/exact_match and the rest.

    Args:
        metrics: Names, import paths, functions or torchmetrics Metrics. Default: chosen from the references.
        data: A file or rows with answers. Default: the validation data. A test takes the test data if there is any.
        max_rows: How many prompts to draw. Default: 32. In `fit`, 0 turns the task metrics off.
        max_new_tokens: The most tokens in an answer. Default: from the longest reference.
        batch_size: The most prompts that are answered together. Default: 32, or fewer where memory is tight.
        turns: Which answers of a conversation to score: last or all. Default: the last, and each tool call.
    """

    def __init__(
        self,
        metrics: str | list[str | Metric | Callable[..., object]] | Metric | Callable[..., object] | None = None,
        *,
        data: str | Path | Iterable[Json] | None = None,
        max_rows: int | None = None,
        max_new_tokens: int | None = None,
        batch_size: int | None = None,
        turns: str | None = None,
    ) -> None:
        for name, count in {"max_rows": max_rows, "max_new_tokens": max_new_tokens, "batch_size": batch_size}.items():
            check_number(name, 1 if count is None else count, at_least=1, whole=True)
        check_choice("turns", turns or "auto", TURNS)
        self.history: list[Json] = []  # step, rows and metrics, for each time that it has scored
        self._choices, self._data = read_choices(metrics), with_streams(data, {})
        self._max_rows, self._batch_size = max_rows or _ROWS, batch_size
        self._max_new_tokens, self._turns = max_new_tokens, turns or "auto"
        self._task: _Task | None = None
        self._answers: dict[int, Completion] | None = None  # this rank's, in the validation that is running

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._task = self._prepare(trainer, "val")

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        if not trainer.enable_validation or not any(trainer.num_val_batches):
            raise UserError("TaskMetrics scores at each validation, and this run has none.")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._task = self._prepare(trainer, "test" if trainer.testing else "val")
        self._answers = None

    def on_validation_batch_start(self, trainer: Trainer, *_: object, **__: object) -> None:
        """Here the weights are those that are validated, whatever the order of a callback that averages them."""
        if self._task is not None and self._answers is None and self._is_due(trainer):
            self._answers = self._answer(trainer, self._task)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_batch_start(trainer)  # a rank may have had no batch
        if self._task is None or self._answers is None:
            return
        if (values := _scores(trainer, self._task, self._answers)) is not None:
            self._log(trainer, values, len(self._task.cases))

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end

    def _is_due(self, trainer: Trainer) -> bool:
        return not (trainer.sanity_checking and trainer.global_step)

    def _prepare(self, trainer: Trainer, split: str) -> _Task | None:
        model = language_model(trainer, "TaskMetrics")
        prompter, records = prompter_of(trainer, "TaskMetrics"), data_records(trainer)
        summary = records.summary or DataSummary()
        selection = self._find_rows(trainer, split, records)
        left_out: Counter[str] = Counter()
        exchanges = read_exchanges(selection, self._turns, left_out)
        history = context_of(trainer.lightning_module).history
        trained = (records.run and records.run.trained_prompts) or history.trained_prompts
        seen = seen_positions(exchanges, trained)
        unseen = [exchange for exchange in exchanges if exchange.position not in seen]
        limit = min(filter(None, [summary.max_length, max_positions(model.config)]), default=None)
        cases = make_cases(sample(unseen or exchanges, self._max_rows), prompter, limit, left_out)
        cases = [case for case in cases if case.references]
        if not cases:
            explain_left_out(left_out, f"TaskMetrics: {selection.sources.name}", has_cases=False)
        monitors = _monitors(trainer) if trainer.state.fn == "fit" else []
        choices = [*self._choices, *filter(None, (choice_for_logged(name) for name, _ in monitors))]
        form = summary.answers
        scorer = Scorer(cases, choices, has_labels=bool(form and form.labels and has_form(cases, form)))
        for name, callback in monitors:
            measure = scorer.measures.get(name.removeprefix("val/"))
            if measure and not measure.is_error and getattr(callback, "mode", None) == "min":
                _check_lowest_is_meant(name, callback)
        sampling = Sampling(self._max_new_tokens or reference_length(cases))
        return _Task(cases, scorer, prompter, sampling, is_seen=not unseen)

    def _find_rows(self, trainer: Trainer, split: str, records: DataRecords) -> Selection:
        data = datamodule_of(trainer)
        selection = Selection.of(corpus_of(data), split) if isinstance(data, InstructionDataModule) else None
        if self._data is not None and (split == "val" or selection is None):
            read = partial(file_rows, self._data, split, encoding=None, skips_bad_rows=False)
            selection = read_as_trained(read, records.prompt, (records.summary or DataSummary()).preference)
        if selection is None:
            raise UserError(f"TaskMetrics needs `data`, or an InstructionDataModule with `{split}` rows.")
        return selection

    def _answer(self, trainer: Trainer, task: _Task) -> dict[int, Completion]:
        """The batches are the same on any number of ranks. The ranks of a sharded model all run each of them."""
        model = language_model(trainer, "TaskMetrics")
        answers: dict[int, Completion] = {}
        pass_tokens = context_of(trainer.lightning_module).tight_pass_tokens()
        size = self._batch_size or _batch_size_for(pass_tokens, task)
        limits = Limits(size, continuous=pass_tokens is None)
        every = list(batches({index: case.ids for index, case in enumerate(task.cases)}, size))
        own = every if is_sharded(model) else every[trainer.global_rank :: trainer.world_size]
        total = sum(map(len, own))
        # The run's memory was planned without a float copy of an NF4 base.
        answer = partial(complete, model, task.prompter, sampling=task.sampling, limits=limits, copy_weights=False)
        with activity("Answering for the task metrics") as advance:

            def keep(indices: Sequence[int], number: int, completion: Completion) -> None:
                answers[indices[number]] = completion
                advance(len(answers), total)

            for indices in own:
                answer([task.cases[index].ids for index in indices], on_completion=partial(keep, indices))
        return answers

    def _log(self, trainer: Trainer, values: dict[str, float], rows: int) -> None:
        self.history.append({"step": trainer.global_step, "rows": rows, "metrics": values})
        logged = {f"{'test' if trainer.testing else 'val'}/{name}": value for name, value in values.items()}
        trainer.lightning_module.log_dict(logged, sync_dist=True, add_dataloader_idx=False)


class DefaultTaskMetrics(TaskMetrics):
    """What `fit` does unasked. It scores only short answers, only before and after training, and never ends a run.

    A run that monitors some metric may keep any validation's weights, so it is scored at each.
    """

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        """A run need not validate."""

    def score_unlogged(self, trainer: Trainer) -> dict[str, float]:
        """Of the model as it is now. Every rank must call this, once the others have logged their validation."""
        if self._task is None:
            return {}
        values = _scores(trainer, self._task, self._answer(trainer, self._task)) or {}
        return values if self._has_the_names(trainer, values) else {}

    def _has_the_names(self, trainer: Trainer, values: dict[str, float]) -> bool:
        """Unless a callback of the user's logs one of them."""
        return bool(self.history) or not any(f"val/{name}" in trainer.callback_metrics for name in values)

    def _prepare(self, trainer: Trainer, split: str) -> _Task | None:
        is_monitored = any(choice_for_logged(name) for name, _ in _monitors(trainer))
        if not is_monitored and context_of(trainer.lightning_module).model_facts().needs.prompts:
            return None  # the validation is of the model's own answers already
        try:
            task = super()._prepare(trainer, split)
        except Exception as error:
            if is_monitored:
                raise
            if not isinstance(error, UserError):  # which is usual: for plain text, or a run with no validation rows
                notice(f"The run has no task metrics: {error!r}")
            return None
        if task is None or is_monitored:
            return task
        return None if task.is_seen or task.sampling.max_new_tokens > _SHORT_ANSWER else task

    def _is_due(self, trainer: Trainer) -> bool:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return super()._is_due(trainer)
        return bool(_monitors(trainer)) or trainer.should_stop or trainer.global_step >= planned_steps(trainer)

    def _answer(self, trainer: Trainer, task: _Task) -> dict[int, Completion]:
        try:
            return super()._answer(trainer, task)
        except Exception as error:  # the run matters more than these scores
            reason = error if isinstance(error, UserError) else repr(error)
            notice(f"No task metrics at step {trainer.global_step}: {reason}")
            return {}

    def _log(self, trainer: Trainer, values: dict[str, float], rows: int) -> None:
        if self._has_the_names(trainer, values):
            super()._log(trainer, values, rows)
        else:
            self._task = None


def _scores(trainer: Trainer, task: _Task, own: dict[int, Completion]) -> dict[str, float] | None:
    """Of all ranks' answers, or None if some are missing."""
    ranks = [own] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(ranks, own)
    answers = {index: answer for rank in ranks for index, answer in rank.items()}
    if len(answers) < len(task.cases):
        return None
    return task.scorer.score(replies_of([answers[index] for index in sorted(answers)], task.prompter)).values


def _check_lowest_is_meant(name: str, callback: Callback) -> None:
    """Lightning's callbacks take the lowest value for the best, unless they are told otherwise."""
    owner = type(callback).__name__
    has_given_mode = getattr(callback, "has_given_mode", None)  # only AdapterExport knows
    if has_given_mode is False or (has_given_mode is None and choice_for_logged(name)):
        raise UserError(f"{owner} would take the lowest {name} for the best. Give it a mode: max for the highest.")
    if has_given_mode is None:
        notice(f"{owner} takes the lowest {name} for the best. For the highest, set its mode to max.")


def _batch_size_for(pass_tokens: int | None, task: _Task) -> int:
    """Where memory is tight, a batch's KV cache should take no more of it than a training pass does."""
    if pass_tokens is None:
        return _ROWS
    longest = max(len(case.ids) for case in task.cases) + task.sampling.max_new_tokens
    return max(1, min(_ROWS, 2 * pass_tokens // longest))


def _monitors(trainer: Trainer) -> list[tuple[str, Callback]]:
    named = ((getattr(callback, "monitor", None), callback) for callback in callbacks_of(trainer, Callback))
    return [(name, callback) for name, callback in named if isinstance(name, str)]


def current_scores(trainer: Trainer) -> Json | None:
    """The entry of a TaskMetrics' `history` for this step."""
    latest = [entry for task in callbacks_of(trainer, TaskMetrics) for entry in task.history[-1:]]
    return next((entry for entry in reversed(latest) if entry["step"] == trainer.global_step), None)


def latest_validation(trainer: Trainer) -> Validation:
    """For an export's record, once a validation has ended. It has no figure of prompts that were trained on."""
    logged, step = trainer.callback_metrics, trainer.global_step
    names: tuple[str, ...] = () if _validates_on_seen(trainer) else ("loss", "accuracy", "reward_accuracy")
    if names and {"val/reward", "val/cut_off"} <= logged.keys():
        names = ("reward",)  # of which the loss is only the negative
    tokens = {name: float(logged[f"val/{name}"]) for name in names if f"val/{name}" in logged}
    tokens = {name: value for name, value in tokens.items() if isfinite(value)}
    scores = current_scores(trainer)
    if scores is None or any(one._task and one._task.is_seen for one in callbacks_of(trainer, TaskMetrics)):
        return Validation(step, tokens)
    return Validation(step, tokens, scores["rows"], overall_scores(scores))


def overall_scores(scores: Json) -> dict[str, float]:
    """Without those of single JSON fields, whose names are the user's."""
    return {name: value for name, value in scores["metrics"].items() if "/" not in name}


def _validates_on_seen(trainer: Trainer) -> bool:
    if not isinstance(data := datamodule_of(trainer), InstructionDataModule) or not corpus_of(data).val:
        return False
    corpus = corpus_of(data)
    assert corpus.val is not None
    history = context_of(trainer.lightning_module).history
    return bool(corpus.seen_examples(corpus.val, history.trained_prompts).any())
