"""What the evaluate command does: open the models, find the rows, answer, score and keep the results."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from lightning_lora._config import Reward
from lightning_lora._evaluation.answers import AnswerFile, model_identities
from lightning_lora._evaluation.cases import Case, fair_length, reference_length
from lightning_lora._evaluation.earlier import earlier_tasks
from lightning_lora._evaluation.general import GeneralCheck
from lightning_lora._evaluation.names import RANKING, choice_for, is_share
from lightning_lora._evaluation.rewards import Rewards
from lightning_lora._evaluation.rows import RowRequest, shared_cases
from lightning_lora._evaluation.run_data import RunData
from lightning_lora._evaluation.scoring import Scorer, read_choices
from lightning_lora._export.gguf.locate import is_gguf, locate
from lightning_lora._export.gguf.programs import find_server
from lightning_lora._export.saved import SavedModel
from lightning_lora._generation.request import Sampling
from lightning_lora._inference.model import QUANTIZE_CHOICES, InferenceModel, Loading
from lightning_lora._inference.served import ServedCompleter
from lightning_lora._runs.config_file import read_config, rewards_in
from lightning_lora._runs.destination import Destination
from lightning_lora._stored.adapter_record import AnswerForm
from lightning_lora._system.files import AnyPath, to_path
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.commands._evaluation_job import Job, Subject, answer_all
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
    rewards: Reward | Sequence[Reward] | None
    minimums: Mapping[str, float]
    compare: bool
    general: bool
    constrain: bool
    wanted_accuracy: float
    batch_size: int
    max_new_tokens: int | None
    gguf_run: Name | None

    def __post_init__(self) -> None:
        check_number("batch_size", self.batch_size, at_least=1, whole=True)
        if self.max_new_tokens is not None:
            check_number("max_new_tokens", self.max_new_tokens, at_least=1, whole=True)
        if self.wanted_accuracy != 1:
            check_number("wanted_accuracy", self.wanted_accuracy, above=0, below=1)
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
        rewards = self._rewards_for(subjects)
        data = [subject.data for subject in subjects]
        as_prompts = bool(rewards.load()) or any(run.has_only_prompts for run in data)
        split, source, cases, pairs, seen = shared_cases(self.rows, data, models, as_prompts=as_prompts)
        has_references = any(case.references for case in cases[0])
        if not rewards.names and (unasked := _own_rewards(subjects)):
            if not has_references:
                raise UserError(f"{source} has no reference answers. {unasked}", setting="rewards")
            notice(unasked)
        if needs_pairs and not pairs[0]:
            raise UserError(f"{RANKING[0]} needs rows with a chosen and a rejected answer, and {source} has none.")
        as_trained = 0
        if rewards.names or not has_references:
            as_trained = max(subject.saved.record.training.max_new_tokens or 0 for subject in subjects)
        sampling = Sampling(self.max_new_tokens or as_trained or max(map(self._answer_length, subjects, cases)))

        files: dict[AnyPath, AnswerFile] = {}
        jobs = []
        for subject, own_cases, own_pairs in zip(subjects, cases, pairs, strict=True):
            options = self._options_for(subject, subjects, has_pairs=bool(own_pairs))
            if rewards.names and rewards.names != subject.saved.record.training.rewards:
                options["rewards"] = ",".join(rewards.names)
            kept = None
            if out is None:
                content = [(case.ids, case.references) for case in own_cases]
                kept = Destination.choose(subject.place, subject.folder, split, self.rows.data, options, content)
            path = to_path(out or "") if kept is None else kept.answers
            file = files[path] = files.get(path) or AnswerFile(path)
            form = subject.data.form_for(own_cases)
            scorer = Scorer(own_cases, choices, has_labels=bool(form and form.labels))
            jobs.append(Job(subject, own_cases, own_pairs, scorer, sampling, file, kept, options, rewards))
            jobs[-1].check(self.minimums)
            self._add_questions(jobs[-1], form, are_validation_rows=split == "validation" and "rows_of" not in options)
        answer_all(jobs, self.batch_size, on_progress)

        results = [job.results(seen, job.subject.data.form_for(job.cases)) for job in jobs]
        summaries = []
        for job, result in zip(jobs, results, strict=True):
            summary: Json = {"data": source, "split": split} | job.summary(result)
            is_own = split != "given" and "rows_of" not in job.options
            summary["is_own_task"] = is_own or job.subject.data.is_own_task(job.cases, summary["lead"])
            scores = summary["tuned"]
            summary["below_minimum"] = {
                name: low for name, low in self.minimums.items() if scores.get(name, -math.inf) < low - 1e-9
            }
            summary["against_first"] = None if job is jobs[0] else result.tuned.intervals(results[0].tuned)
            summaries.append(summary)
        for file in files.values():
            owned = [(job, result) for job, result in zip(jobs, results, strict=True) if job.file is file]
            file.write([{"model": job.name} | row for job, result in owned for row in result.rows])
        for job, summary in zip(jobs, summaries, strict=True):
            job.publish(summary)
        return summaries[0] | {"passed": not any(one["below_minimum"] for one in summaries), "runs": summaries}

    def _rewards_for(self, subjects: Sequence[Subject]) -> Rewards:
        """No code is imported that only a run's files name."""
        if self.rewards is not None:
            return Rewards(self.rewards)
        trained = next(filter(None, (subject.saved.record.training.rewards for subject in subjects)), [])
        return Rewards(trained if all(map(choice_for, trained)) else None)

    def _answer_length(self, subject: Subject, cases: list[Case]) -> int:
        """An answer that is far longer than any label is wrong, however it would have ended."""
        form, prompter = subject.data.form_for(cases), subject.model.prompter
        if form is not None and form.labels and self.metrics is None and not prompter.may_think:
            return max(reference_length(cases), *(len(label.tokens) for label in form.labels))
        return fair_length(cases, prompter)

    def _add_questions(self, job: Job, form: AnswerForm | None, *, are_validation_rows: bool) -> None:
        """Those beside the plain answers to the rows."""
        subject, model = job.subject, job.model
        if form is not None and model.compares:
            job.add_prompted_base(form)
        if form is not None and self.constrain:
            job.add_constrained(form, self.wanted_accuracy, are_validation_rows=are_validation_rows)
        if self.general and model.compares:
            job.general = GeneralCheck(model, subject.identities, job.last_results.get("general"))
        if self.general:
            last = job.last_results.get("earlier_tasks", [])
            job.earlier_tasks = list(earlier_tasks(subject.data, model, subject.identities[False], self.loading, last))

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

    def _open(self, given: Name) -> Subject:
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
        return Subject(name, located, saved, model, identities, RunData(saved))

    def _options_for(self, subject: Subject, subjects: Sequence[Subject], *, has_pairs: bool) -> dict[str, str]:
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


def _own_rewards(subjects: Sequence[Subject]) -> str | None:
    """How to ask for the rewards of a run that had some."""
    for subject in subjects:
        if names := subject.saved.record.training.rewards:
            paths = None if subject.folder is None else rewards_in(read_config(subject.folder))
            way = setting("rewards", paths) if Rewards(paths).names == names else setting("rewards")
            return f"Reward code runs only when you name it. To score {', '.join(names)}, pass {way}."
    return None


def _has_base(saved: SavedModel) -> bool:
    return saved.is_adapter or saved.named_base[0] is not None or saved.given_base is not None
