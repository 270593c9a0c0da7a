"""The evaluate command: whether a tuned model's answers to held-out prompts are right, and whether its base's were."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from lightning_lora import commands
from lightning_lora._evaluation.answers import AnswerFile, answer_key, batch_limits, longest_first, model_identities
from lightning_lora._evaluation.cases import Case, fair_length
from lightning_lora._evaluation.names import RANKING, choice_for, is_share
from lightning_lora._evaluation.ranking import Ranking
from lightning_lora._evaluation.results import Answered, Results
from lightning_lora._evaluation.rows import RowRequest, shared_cases
from lightning_lora._evaluation.run_data import RunData
from lightning_lora._evaluation.scoring import MetricChoice, Scorer, read_choices
from lightning_lora._export.card_results import measured
from lightning_lora._export.gguf.locate import is_gguf, locate
from lightning_lora._export.model_card import add_results
from lightning_lora._export.saved import Name, SavedModel
from lightning_lora._forward.batch import Row
from lightning_lora._generation.complete import Completion
from lightning_lora._generation.generate import QUANTIZE_CHOICES, InferenceModel
from lightning_lora._generation.request import Sampling, answer_budget
from lightning_lora._generation.served import ServedModel
from lightning_lora._objectives.preference.scoring import score_for_inference
from lightning_lora._runs.destination import Destination
from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.files import AnyPath, to_path
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Json
from lightning_lora.data._formats.detect import Columns
from lightning_lora.errors import UserError, check_number

# Of the options that change a result. The others have None.
_DEFAULTS = {"quantize": "auto", "dtype": "auto", "turns": "auto", "include_seen": False}


def evaluate(
    *runs: Name,
    data: Name | Iterable[object] | Mapping[str, object] | None = None,
    columns: Columns | None = None,
    system: str | None = None,
    encoding: str | None = None,
    on_bad_row: str = "error",
    max_rows: int | None = None,
    turns: str = "auto",
    include_seen: bool = False,
    metrics: MetricChoice | Sequence[MetricChoice] | None = None,
    min: Mapping[str, float] | None = None,
    out: Name | None = None,
    compare: bool = True,
    batch_size: int = 32,
    max_new_tokens: int | None = None,
    run: Name | None = None,
    base: Name | None = None,
    revision: str | None = None,
    quantize: str = "auto",
    dtype: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    on_progress: Callable[[int, int], object] | None = None,
) -> Json:
    """Score greedy answers, and return the results as JSON-ready data. The arguments are the command's flags.

    Args:
        runs: Runs' folders, adapters, checkpoints, whole models or GGUF files. The result is the first's; `runs` in it
            has all.
        data: Rows with answers, given as for training. Default: the first run's test rows, or its validation rows.
        include_seen: Also score the prompts that were trained on, which are otherwise left out.
        metrics: Names, import paths, functions or torchmetrics Metrics. Default: chosen from the references.
        min: The lowest score that passes, by metric. The result's `passed` says whether every run does.
        out: The JSONL file for the answers.
        run: What the GGUF files were made from. Default: the `adapter` folder beside each.
        on_progress: Gets the number of answers so far, and their total.
    """
    if not runs or not all(isinstance(name, str | os.PathLike) for name in runs):
        raise UserError('evaluate takes the names of runs or models, as in evaluate("runs/a", "runs/b", data=rows).')
    check_number("batch_size", batch_size, at_least=1, whole=True)
    Sampling(1 if max_new_tokens is None else max_new_tokens)  # checks the number
    request = RowRequest(data, columns, system, encoding, on_bad_row, max_rows, turns, include_seen)
    minimums = dict(min or {})
    for name, minimum in minimums.items():
        check_number(f"The minimum of {name}", minimum, at_least=0 if is_share(name) else float("-inf"))
        if is_share(name) and minimum > 1:
            raise UserError(f"{name} lies between 0 and 1, so its minimum cannot be {minimum:g}.")
    asked = read_choices(metrics, also=RANKING)
    needs_pairs = any(name in RANKING for name in [*asked, *minimums])
    choices = [*(choice for choice in asked if choice not in RANKING), *filter(None, map(choice_for, minimums))]

    files_served = [os.fspath(name) for name in runs if is_gguf(name)]
    if not files_served and (run is not None or is_gguf(base)):
        raise UserError("--run, and a GGUF file as --base, are for evaluating a GGUF file.")
    if files_served and quantize not in QUANTIZE_CHOICES:
        raise UserError(f"A GGUF file is scored as it is. For {quantize}, give --quantize to export instead.")
    if files_served and needs_pairs:
        raise UserError(f"{RANKING[0]} cannot be measured on {files_served[0]}, since llama-server only generates.")
    trust = trust_remote_code, allow_pickle
    loading: Json = {"quantize": quantize, "dtype": dtype, "device": device}
    subjects = [_open(os.fspath(one), run, base, revision, trust, compare, loading) for one in runs]
    models = [subject.model for subject in subjects]
    split, source, cases, pairs, seen = shared_cases(request, [subject.data for subject in subjects], models)
    if needs_pairs and not pairs[0]:
        raise UserError(f"{RANKING[0]} needs rows with a chosen and a rejected answer, and {source} has none.")
    sampling = Sampling(max_new_tokens or max(map(fair_length, cases, [model.prompter for model in models])))

    given: Json = {
        "max_rows": max_rows,
        "max_new_tokens": max_new_tokens,
        "columns": columns,
        "system": system,
        "base": base,
        "quantize": quantize,
        "dtype": dtype,
        "turns": turns,
        "include_seen": include_seen,
    }
    changed = {name: str(value) for name, value in given.items() if value != _DEFAULTS.get(name)}

    files: dict[AnyPath, AnswerFile] = {}
    jobs, preferring = [], [subject.name for subject in subjects if subject.data.preference]
    for subject, own_cases, own_pairs in zip(subjects, cases, pairs, strict=True):
        has_own_rows = data is not None or subject.data.has_rows_of(subjects[0].data)
        options = changed if has_own_rows else changed | {"rows_of": subjects[0].name}
        if has_own_rows and own_pairs and preferring and not subject.data.preference:
            options = changed | {"rows_of": preferring[0]}
        if isinstance(subject.model, ServedModel):
            options = options | {"gguf": os.path.basename(subject.place)}
        kept = Destination.choose(subject.place, subject.folder, split, data, options) if out is None else None
        path = to_path(out or "") if kept is None else kept.answers
        files[path] = files.get(path) or AnswerFile(path)
        jobs.append(
            _Job(subject, own_cases, own_pairs, Scorer(own_cases, choices), sampling, files[path], kept, options)
        )
        jobs[-1].check(minimums)
    _answer_all(jobs, batch_size, on_progress)

    results = [job.results(seen) for job in jobs]
    summaries = []
    for job, result in zip(jobs, results, strict=True):
        summary: Json = job.describe() | {"data": source, "split": split} | result.summary()
        summary["below_minimum"] = {name: low for name, low in minimums.items() if summary["tuned"][name] < low - 1e-9}
        is_first = job is jobs[0]
        summary["against_first"] = None if is_first else result.tuned.intervals(results[0].tuned)
        summaries.append(summary)
    for file in files.values():
        owned = [(job, result) for job, result in zip(jobs, results, strict=True) if job.file is file]
        file.write([{"model": job.name} | row for job, result in owned for row in result.rows])
    for job, summary in zip(jobs, summaries, strict=True):
        job.publish(summary)
    return summaries[0] | {"passed": not any(one["below_minimum"] for one in summaries), "runs": summaries}


class _Subject(NamedTuple):
    name: str  # as it was given
    place: str  # of the weights
    saved: SavedModel
    model: InferenceModel
    folder: RunFolder | None
    data: RunData


def _open(
    name: str,
    run: Name | None,
    base: Name | None,
    revision: str | None,
    trust: tuple[bool, bool],
    compare: bool,
    loading: Json,
) -> _Subject:
    """A GGUF file is prompted as its `run` was."""
    located = locate(name, run, base) if is_gguf(name) else None
    saved = SavedModel(name if located is None else located.run, None if is_gguf(base) else base, revision, *trust)
    folder = RunFolder.around(saved.name) if saved.source.is_folder else None
    loading = loading | {"compare": compare and _has_base(saved)}
    model = InferenceModel(saved, raw=None, **loading) if located is None else ServedModel(located, saved, **loading)
    return _Subject(name, saved.name if located is None else located.name, saved, model, folder, RunData(saved))


@dataclass
class _Job:
    """One model, and its base if that is compared."""

    subject: _Subject
    cases: list[Case]
    pairs: list[list[Row]]
    scorer: Scorer
    sampling: Sampling
    file: AnswerFile
    destination: Destination | None  # None if the user has named the file
    options: dict[str, str]  # those that were given, and change the result

    def __post_init__(self) -> None:
        self.name, _, self.saved, self.model, self.folder, self.data = self.subject
        identities = model_identities(self.saved, with_base=self.model.compares)
        if isinstance(self.model, ServedModel):
            identities[False] = self.model.identity
            if self.pairs:
                self.pairs = []
                notice(f"The pairs are not ranked for {self.name}, since llama-server only generates.")
        prompter = self.model.prompter
        self.rankings: dict[bool, Ranking] = {}  # by whether it is the base's
        settings = [self.model.arithmetic, self.sampling.max_new_tokens, sorted(prompter.stops), prompter.raw]
        self.keys = {  # by whether they are the base's
            as_base: [answer_key([identity, settings], case.ids) for case in self.cases]
            for as_base, identity in identities.items()
        }

    def check(self, minimums: Mapping[str, float]) -> None:
        """Before any weights load."""
        minimums = {name: minimum for name, minimum in minimums.items() if name not in RANKING}
        if unknown := minimums.keys() - self.scorer.measures.keys():
            names = ", ".join(self.scorer.measures)
            raise UserError(f"There is a minimum for {sorted(unknown)[0]}, which is not among the metrics: {names}.")
        if name := next((name for name in minimums if self.scorer.measures[name].is_error), None):
            raise UserError(f"A lower {name} is better, so it cannot have a minimum. Use a function that negates it.")
        for case in self.cases:
            try:
                answer_budget(self.model.skeleton, case.ids, 1)
            except UserError as error:
                raise UserError(f"{case.place}: {error}") from None

    def rank_pairs(self, *, as_base: bool) -> None:
        if self.pairs:
            with self.model.in_use(as_base=as_base) as model:
                log_probs = score_for_inference(model, [row for pair in self.pairs for row in pair])
            self.rankings[as_base] = Ranking.of(self.pairs, log_probs)

    def results(self, seen_left_out: int) -> Results:
        sides = {
            as_base: Answered.of(keys, [self.file.known[key] for key in keys], self.scorer, self.model.prompter)
            for as_base, keys in self.keys.items()
        }
        for as_base, ranking in self.rankings.items():
            sides[as_base].ranking = ranking
        return Results(self.cases, sides[False], sides.get(True), self.data.trained_prompts, seen_left_out)

    def describe(self) -> Json:
        return {
            "model": self.name,
            "step": self.saved.record.step,
            "base_model": self.saved.base.name if self.model.compares else None,
            "max_new_tokens": self.sampling.max_new_tokens,
            "options": self.options,
            "answers": str(self.file.path),
        }

    def publish(self, summary: Json) -> None:
        """Beside the answers, in the run's report and, with the default options, in the model card."""
        if self.destination is None:
            return
        self.destination.write_results(summary)
        try:
            if self.saved.source.is_folder and not (self.options or self.saved.is_checkpoint):
                seen = ", not checked against training" if summary["in_training"] is None else ""
                split = "held-out" if summary["split"] == "given" else summary["split"]
                described = f"{split.capitalize()} prompts ({summary['rows']:,}{seen})"
                add_results(to_path(self.saved.name), measured(summary["tuned"], split, "evaluate", described))
            if self.folder is not None:
                commands.report(str(self.folder.path))
        except (UserError, OSError) as error:  # the results are saved by now
            notice(f"The results could not be added to the model card and the report: {error}")


def _answer_all(jobs: Sequence[_Job], batch_size: int, on_progress: Callable[[int, int], object] | None) -> None:
    """One model is in memory at a time. Runs that share a base and a prompt share its answer."""
    known = {key: answer for job in jobs for key, answer in job.file.known.items()}
    wanted = {key for job in jobs for keys in job.keys.values() for key in keys}
    if done := len(wanted & known.keys()):
        notice(f"{done:,} of the {len(wanted):,} answers are taken from an earlier evaluation of the same weights.")

    def report() -> None:
        if on_progress is not None:
            on_progress(len(wanted & known.keys()), len(wanted))

    for job in jobs:
        for as_base, keys in job.keys.items():
            job.file.add({key: known[key] for key in keys if key in known and key not in job.file.known})
            with job.file.keeping_progress():
                _answer_missing(job, as_base, known, batch_size, report)
            job.rank_pairs(as_base=as_base)
            if as_base or not (job.saved.is_adapter and job.model.compares):
                job.model.unload()
    report()


def _answer_missing(
    job: _Job, as_base: bool, known: dict[str, Completion], batch_size: int, report: Callable[[], None]
) -> None:
    """Adds them to `known` and to the job's file. It reports before each `batch_size` answers."""
    keys = job.keys[as_base]
    missing = {index: job.cases[index].ids for index, key in enumerate(keys) if key not in known}
    order, counter = longest_first(missing), count(1)

    def keep(number: int, answer: Completion) -> None:
        key, answered = keys[order[number]], next(counter)
        known[key] = answer
        job.file.add({key: answer})
        if answered % batch_size == 0 and answered < len(order):
            report()

    if order:
        report()
        prompts = [missing[index] for index in order]
        job.model.complete(prompts, job.sampling, as_base=as_base, limits=batch_limits(batch_size), on_completion=keep)


def _has_base(saved: SavedModel) -> bool:
    return saved.is_adapter or saved.named_base[0] is not None or saved.given_base is not None
