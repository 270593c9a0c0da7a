"""What the evaluate command does: open the models, find the rows, answer, score and keep the results."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from lightning_lora._evaluation.answers import AnswerFile, answer_key, batch_limits, longest_first, model_identities
from lightning_lora._evaluation.cases import Case, fair_length
from lightning_lora._evaluation.general import GeneralCheck
from lightning_lora._evaluation.names import RANKING, choice_for, is_share
from lightning_lora._evaluation.ranking import Ranking
from lightning_lora._evaluation.results import Answered, Results
from lightning_lora._evaluation.rows import RowRequest, shared_cases
from lightning_lora._evaluation.run_data import RunData
from lightning_lora._evaluation.scoring import Scorer, read_choices
from lightning_lora._export.card_results import measured
from lightning_lora._export.gguf.locate import Located, is_gguf, locate
from lightning_lora._export.gguf.programs import find_server
from lightning_lora._export.model_card import add_results
from lightning_lora._export.saved import SavedModel
from lightning_lora._forward.batch import Row
from lightning_lora._generation.complete import Completion
from lightning_lora._generation.request import Sampling, answer_budget
from lightning_lora._inference.model import QUANTIZE_CHOICES, InferenceModel, Loading
from lightning_lora._inference.served import ServedCompleter
from lightning_lora._objectives.preference.scoring import score_for_inference
from lightning_lora._runs.destination import Destination
from lightning_lora._runs.folder import RunFolder
from lightning_lora._runs.report.write import write_report
from lightning_lora._system.files import AnyPath, to_path
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.commands._opening import open_saved, weights_kept_by
from lightning_lora.commands._options import Metrics, Name, Opening
from lightning_lora.errors import UserError, check_number

# Of the options that change a result. The others have None.
_DEFAULTS = {"quantize": "auto", "dtype": "auto", "turns": "auto", "include_seen": False}


@dataclass(frozen=True)
class Evaluation:
    rows: RowRequest
    opening: Opening
    loading: Loading
    metrics: Metrics
    minimums: Mapping[str, float]
    compare: bool
    general: bool
    batch_size: int
    max_new_tokens: int | None
    gguf_run: Name | None

    def __post_init__(self) -> None:
        check_number("batch_size", self.batch_size, at_least=1, whole=True)
        if self.max_new_tokens is not None:
            check_number("max_new_tokens", self.max_new_tokens, at_least=1, whole=True)
        for name, minimum in self.minimums.items():
            check_number(f"The minimum of {name}", minimum, at_least=0 if is_share(name) else float("-inf"))
            if is_share(name) and minimum > 1:
                raise UserError(f"{name} lies between 0 and 1, so its minimum cannot be {minimum:g}.")

    def of(self, runs: Sequence[Name], out: Name | None, on_progress: Callable[[int, int], object] | None) -> Json:
        asked = read_choices(self.metrics, also=RANKING)
        needs_pairs = any(name in RANKING for name in [*asked, *self.minimums])
        choices = [choice for choice in asked if choice not in RANKING]
        choices += filter(None, map(choice_for, self.minimums))
        self._check_names(runs, needs_pairs=needs_pairs)

        subjects = [self._open(name) for name in runs]
        models = [subject.model for subject in subjects]
        split, source, cases, pairs, seen = shared_cases(self.rows, [subject.data for subject in subjects], models)
        if needs_pairs and not pairs[0]:
            raise UserError(f"{RANKING[0]} needs rows with a chosen and a rejected answer, and {source} has none.")
        sampling = Sampling(self.max_new_tokens or max(map(fair_length, cases, [model.prompter for model in models])))

        files: dict[AnyPath, AnswerFile] = {}
        jobs = []
        for subject, own_cases, own_pairs in zip(subjects, cases, pairs, strict=True):
            options = self._options_for(subject, subjects, has_pairs=bool(own_pairs))
            kept = None
            if out is None:
                content = [(case.ids, case.references) for case in own_cases]
                kept = Destination.choose(subject.place, subject.folder, split, self.rows.data, options, content)
            path = to_path(out or "") if kept is None else kept.answers
            file = files[path] = files.get(path) or AnswerFile(path)
            jobs.append(_Job(subject, own_cases, own_pairs, Scorer(own_cases, choices), sampling, file, kept, options))
            jobs[-1].check(self.minimums)
            if self.general and subject.model.compares:
                earlier = None if kept is None else kept.read_results().get("general")
                jobs[-1].general = GeneralCheck(subject.model, subject.identities, earlier)
        _answer_all(jobs, self.batch_size, on_progress)

        results = [job.results(seen) for job in jobs]
        summaries = []
        for job, result in zip(jobs, results, strict=True):
            summary: Json = job.describe() | {"data": source, "split": split} | result.summary()
            summary["general"] = job.general and job.general.summary()
            scores = summary["tuned"]
            summary["below_minimum"] = {name: low for name, low in self.minimums.items() if scores[name] < low - 1e-9}
            summary["against_first"] = None if job is jobs[0] else result.tuned.intervals(results[0].tuned)
            summaries.append(summary)
        for file in files.values():
            owned = [(job, result) for job, result in zip(jobs, results, strict=True) if job.file is file]
            file.write([{"model": job.name} | row for job, result in owned for row in result.rows])
        for job, summary in zip(jobs, summaries, strict=True):
            job.publish(summary)
        return summaries[0] | {"passed": not any(one["below_minimum"] for one in summaries), "runs": summaries}

    def _check_names(self, runs: Sequence[Name], *, needs_pairs: bool) -> None:
        if not runs or not all(isinstance(name, str | os.PathLike) for name in runs):
            raise UserError(
                'evaluate takes the names of runs or models, as in evaluate("runs/a", "runs/b", data=rows).'
            )
        files = [os.fspath(name) for name in runs if is_gguf(name)]
        quantize = self.loading.quantize
        if not files and (self.gguf_run is not None or is_gguf(self.opening.base)):
            raise UserError(f"{setting('run')}, and a GGUF file as {setting('base')}, are for evaluating a GGUF file.")
        if files and quantize not in QUANTIZE_CHOICES:
            raise UserError(
                f"A GGUF file is scored as it is. For {quantize}, give {setting('quantize')} to export instead."
            )
        if files and needs_pairs:
            raise UserError(f"{RANKING[0]} cannot be measured on {files[0]}, since llama-server only generates.")

    def _open(self, given: Name) -> "_Subject":
        """A GGUF file is prompted as its run was, and that run's base still answers through transformers."""
        name = os.fspath(given)
        located = locate(name, self.gguf_run, self.opening.base) if is_gguf(name) else None
        opening = replace(self.opening, base=None) if is_gguf(self.opening.base) else self.opening
        saved = open_saved(name if located is None else located.run, opening)
        if located is not None:
            find_server()
        compare = self.compare and _has_base(saved)
        model = InferenceModel(saved, self.loading, compare=compare, kept=weights_kept_by(given))
        identities = model_identities(saved, with_base=compare)
        if located is not None:
            model.tuned = served = ServedCompleter(located, saved, model, self.loading.device)
            identities[False] = served.identity
        return _Subject(name, located, saved, model, identities, RunData(saved))

    def _options_for(self, subject: "_Subject", subjects: Sequence["_Subject"], *, has_pairs: bool) -> dict[str, str]:
        """Those that change its result, where they are not the defaults."""
        given: Json = {
            "max_rows": self.rows.max_rows,
            "max_new_tokens": self.max_new_tokens,
            "columns": self.rows.columns,
            "system": self.rows.system,
            "base": self.opening.base,
            "quantize": self.loading.quantize,
            "dtype": self.loading.dtype,
            "turns": self.rows.turns,
            "include_seen": self.rows.include_seen,
        }
        options = {name: str(value) for name, value in given.items() if value != _DEFAULTS.get(name)}
        preferring = [other.name for other in subjects if other.data.preference]
        if self.rows.data is None and not subject.data.has_rows_of(subjects[0].data):
            options["rows_of"] = subjects[0].name
        elif has_pairs and preferring and not subject.data.preference:
            options["rows_of"] = preferring[0]
        if subject.gguf is not None:
            options["gguf"] = os.path.basename(subject.place)
        return options


@dataclass(frozen=True)
class _Subject:
    name: str  # as it was given
    gguf: Located | None
    saved: SavedModel
    model: InferenceModel
    identities: Mapping[bool, object]  # of the weights, by whether they are the base's
    data: RunData

    @property
    def place(self) -> str:
        """Of the weights."""
        return self.saved.name if self.gguf is None else self.gguf.name

    @property
    def folder(self) -> RunFolder | None:
        return RunFolder.around(self.saved.name) if self.saved.source.is_folder else None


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
    general: GeneralCheck | None = None

    def __post_init__(self) -> None:
        self.name = self.subject.name
        self.saved = self.subject.saved
        self.model = self.subject.model
        if self.subject.gguf is not None and self.pairs:
            self.pairs = []
            notice(f"The pairs are not ranked for {self.name}, since llama-server only generates.")
        prompter = self.model.prompter
        self.rankings: dict[bool, Ranking] = {}  # by whether it is the base's
        settings = [self.model.arithmetic, self.sampling.max_new_tokens, sorted(prompter.stops), prompter.raw]
        self.keys = {  # by whether they are the base's
            as_base: [answer_key([identity, settings], case.ids) for case in self.cases]
            for as_base, identity in self.subject.identities.items()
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
        return Results(self.cases, sides[False], sides.get(True), self.subject.data.trained_prompts, seen_left_out)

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
            if (folder := self.subject.folder) is not None:
                write_report([folder], folder.report)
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
            if job.general is not None:
                job.general.ask(batch_size, as_base=as_base)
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
        completer = job.model.base if as_base else job.model.tuned
        completer.complete(prompts, job.sampling, limits=batch_limits(batch_size), on_completion=keep)


def _has_base(saved: SavedModel) -> bool:
    return saved.is_adapter or saved.named_base[0] is not None or saved.given_base is not None
