"""One model's part of an evaluation: what it and its base are asked, and what comes of their answers."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal

from lightning_lora._evaluation.answers import (
    AnswerFile,
    answer_key,
    batch_limits,
    longest_first,
    read_answers,
    stored_answers,
)
from lightning_lora._evaluation.cases import Case, reference_length
from lightning_lora._evaluation.earlier import EarlierTask
from lightning_lora._evaluation.general import GeneralCheck
from lightning_lora._evaluation.images import with_shuffled_images
from lightning_lora._evaluation.names import RANKING, REWARD
from lightning_lora._evaluation.prompted import Prompted
from lightning_lora._evaluation.ranking import Ranking
from lightning_lora._evaluation.results import Answered, Results, Side
from lightning_lora._evaluation.rewards import Rewards, finished_state
from lightning_lora._evaluation.run_data import RunData
from lightning_lora._evaluation.scoring import Scorer
from lightning_lora._evaluation.threshold import threshold_summary
from lightning_lora._export.card_results import measured
from lightning_lora._export.gguf.locate import Located
from lightning_lora._export.model_card import add_results
from lightning_lora._export.saved import SavedModel
from lightning_lora._forward.batch import Row
from lightning_lora._generation.complete import Completion, Prompts
from lightning_lora._generation.completer import Completer
from lightning_lora._generation.images import has_images
from lightning_lora._generation.request import Sampling, answer_budget
from lightning_lora._inference.model import InferenceModel
from lightning_lora._objectives.preference.scoring import InferenceScorer
from lightning_lora._runs.destination import Destination
from lightning_lora._runs.folder import RunFolder
from lightning_lora._runs.report.write import write_report
from lightning_lora._stored.adapter_record import AnswerForm
from lightning_lora._system.files import to_path
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Json
from lightning_lora.commands._constrained import constrained, has_room
from lightning_lora.errors import UserError

_TOLERANCE = 1e-3  # of a confidence. Among many labels, it saves most of the time
_MANY_ANSWERS = 500
_WORDS = {
    "tuned": "prompts by the model",
    "constrained": "under its constraint",
    "validation": "validation prompts for a threshold",
    "shuffled": "with other images",
    "base": "by the base",
    "prompted": "by the prompted base",
}


@dataclass(frozen=True)
class Subject:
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


@dataclass(frozen=True)
class _Ask:
    """One way of answering every case."""

    completer: Completer
    prompts: Prompts
    sampling: Sampling
    keys: list[str]
    as_base: bool


@dataclass
class Job:
    subject: Subject
    cases: list[Case]
    pairs: list[list[Row]]
    scorer: Scorer
    sampling: Sampling
    file: AnswerFile
    destination: Destination | None  # None if the user has named the file
    options: dict[str, str]  # those that were given, and change the result
    rewards: Rewards
    general: GeneralCheck | None = None
    earlier_tasks: list[EarlierTask] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.name = self.subject.name
        self.saved = self.subject.saved
        self.model = self.subject.model
        if self.subject.gguf is not None and any(has_images(case.ids) for case in self.cases):
            raise UserError(f"The rows have images, and {self.name} holds only the text model.")
        if self.subject.gguf is not None and self.pairs:
            self.pairs = []
            notice(f"The pairs are not ranked for {self.name}, since llama-server only generates.")
        self.last_results = {} if self.destination is None else self.destination.read_results()
        self.rankings: dict[bool, Ranking] = {}  # by whether it is the base's
        self.prompted_examples = 0
        self.asks: dict[Side | Literal["validation"], _Ask] = {}
        self._wanted_accuracy: float | None = None
        self._validation: list[Case] | None = None  # None where the cases are those rows themselves
        prompts = [case.ids for case in self.cases]
        self._ask("tuned", self.model.tuned, prompts, self.sampling)
        if shuffled := with_shuffled_images(self.cases, self.model.prompter):
            self._ask("shuffled", self.model.tuned, shuffled, self.sampling)
        if self.model.compares:
            self._ask("base", self.model.base, prompts, self.sampling, as_base=True)

    def add_prompted_base(self, form: AnswerForm) -> None:
        length = min(reference_length(self.cases), self.sampling.max_new_tokens)
        if self.model.prompter.may_think:
            length = self.sampling.max_new_tokens
        if prompted := Prompted.of(self.cases, form, self.subject.data, self.model, reference_length(self.cases)):
            self.prompted_examples = prompted.examples
            self._ask("prompted", self.model.base, prompted.prompts, Sampling(length), as_base=True)

    def add_constrained(self, form: AnswerForm, wanted_accuracy: float, *, are_validation_rows: bool) -> None:
        prompts = [case.ids for case in self.cases]
        if not all(has_room(self.model, form, prompt) for prompt in prompts):
            return
        completer = constrained(self.model, form, tolerance=_TOLERANCE)
        self._ask("constrained", completer, prompts, self.sampling, form)
        if self.subject.gguf is not None:  # llama-server gives no confidence
            return
        self._wanted_accuracy = wanted_accuracy
        if not are_validation_rows:
            rows = self.subject.data.validation_cases(self.model)
            self._validation = [case for case in rows if has_room(self.model, form, case.ids)]
            self._ask("validation", completer, [case.ids for case in self._validation], self.sampling, form)
            self.file.known |= read_answers((self.last_results.get("constrained") or {}).get("validation_answers"))

    def _ask(
        self,
        side: Side | Literal["validation"],
        completer: Completer,
        prompts: Prompts,
        sampling: Sampling,
        form: AnswerForm | None = None,
        *,
        as_base: bool = False,
    ) -> None:
        settings = self._settings(sampling, form, as_base=as_base)
        self.asks[side] = _Ask(completer, prompts, sampling, [answer_key(settings, ids) for ids in prompts], as_base)

    def _settings(self, sampling: Sampling, form: AnswerForm | None, *, as_base: bool) -> object:
        """All that decides an answer, besides its prompt."""
        prompter = self.model.prompter
        decoding = [self.model.arithmetic, sampling.max_new_tokens, sorted(prompter.stops), prompter.raw]
        return [self.subject.identities[as_base], decoding + ([] if form is None else [form.digest])]

    def check(self, minimums: Mapping[str, float]) -> None:
        """Before any weights load."""
        apart = [*RANKING, REWARD] if self.rewards.names else RANKING
        minimums = {name: minimum for name, minimum in minimums.items() if name not in apart}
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

    def answer(self, known: dict[str, Completion], batch_size: int, report: Callable[[], None]) -> None:
        """Adds to `known` and to its file. One model is in memory at a time."""
        for as_base in self.subject.identities:
            for ask in (ask for ask in self.asks.values() if ask.as_base == as_base):
                self.file.add({key: known[key] for key in ask.keys if key in known and key not in self.file.known})
                with self.file.keeping_progress():
                    self._answer_missing(ask, known, batch_size, report)
            self._rank_pairs(as_base=as_base)
            if self.general is not None:
                self.general.ask(batch_size, as_base=as_base)
            for task in () if as_base else self.earlier_tasks:
                task.ask_this_model(batch_size)
            if as_base or not (self.saved.is_adapter and self.model.compares):
                self.model.unload()
        for task in self.earlier_tasks:
            task.ask_earlier_model(batch_size)

    def _answer_missing(
        self, ask: _Ask, known: dict[str, Completion], batch_size: int, report: Callable[[], None]
    ) -> None:
        """It reports before each `batch_size` answers."""
        missing = {index: ask.prompts[index] for index, key in enumerate(ask.keys) if key not in known}
        order, counter = longest_first(missing), count(1)

        def keep(number: int, answer: Completion) -> None:
            key, answered = ask.keys[order[number]], next(counter)
            known[key] = answer
            self.file.add({key: answer})
            if answered % batch_size == 0 and answered < len(order):
                report()

        if order:
            report()
            prompts = [missing[index] for index in order]
            ask.completer.complete(prompts, ask.sampling, limits=batch_limits(batch_size), on_completion=keep)

    def _rank_pairs(self, *, as_base: bool) -> None:
        if self.pairs:
            with self.model.in_use(as_base=as_base) as model:
                log_probs = InferenceScorer(model, self.model.prompter.images).score(
                    [row for pair in self.pairs for row in pair]
                )
            self.rankings[as_base] = Ranking.of(self.pairs, log_probs)

    def results(self, seen_left_out: int, form: AnswerForm | None) -> Results:
        sides = {side: self._answered(ask, self.scorer) for side, ask in self.asks.items() if side != "validation"}
        for as_base, ranking in self.rankings.items():
            sides["base" if as_base else "tuned"].ranking = ranking
        for answered in sides.values() if self.rewards.names else ():
            answers = list(map(self._with_tokens, answered.completions))
            state = finished_state(self.subject.saved.record.step)
            answered.rewards = self.rewards.score(self.cases, answers, self.model.prompter, state).named()
        rewards = {reward for answered in sides.values() for reward in answered.rewards.known.get(REWARD, ())}
        for answered in sides.values() if len(rewards) > 1 and not self.rewards.are_built_in else ():
            answered.best_reward = max(rewards)
        labels = [] if form is None else [label.text for label in form.labels]
        return Results(self.cases, sides, self.subject.data.trained_prompts, seen_left_out, labels, self.model.prompter)

    def _with_tokens(self, answer: Completion) -> Completion:
        """One that was kept in a file has only its text."""
        prompter = self.model.prompter
        stop = (prompter.format.stop_token_ids or sorted(prompter.stops))[: int(answer.finished)]
        tokens = answer.tokens or [*prompter.tokenizer.encode(answer.text, add_special_tokens=False), *stop]
        return replace(answer, tokens=tokens)

    def summary(self, results: Results) -> Json:
        summary: Json = {
            "model": self.name,
            "step": self.saved.record.step,
            "base_model": self.saved.base.name if self.model.compares else None,
            "max_new_tokens": self.sampling.max_new_tokens,
            "options": self.options,
            "answers": str(self.file.path),
            **results.summary(),
            "general": self.general and self.general.summary(),
            "earlier_tasks": [task.summary() for task in self.earlier_tasks],
        }
        if summary["prompted"]:
            summary["prompted"]["examples"] = self.prompted_examples
        if self._wanted_accuracy is not None:
            summary["constrained"] |= self._threshold(self._wanted_accuracy, results.sides["constrained"])
        return summary

    def _threshold(self, wanted_accuracy: float, scored: Answered) -> Json:
        if not self._validation:
            return threshold_summary(wanted_accuracy, scored, scored if self._validation is None else None)
        validation = self._answered(self.asks["validation"], Scorer(self._validation, ["auto"]))
        kept = stored_answers(dict(zip(validation.keys, validation.completions, strict=True)))
        return threshold_summary(wanted_accuracy, scored, validation) | {"validation_answers": kept}

    def _answered(self, ask: _Ask, scorer: Scorer) -> Answered:
        return Answered.of(ask.keys, [self.file.known[key] for key in ask.keys], scorer, self.model.prompter)

    def publish(self, summary: Json) -> None:
        """Beside the answers, in the run's report and, with the default options, in the model card."""
        if self.destination is None:
            return
        self.destination.write_results(summary)
        is_aside = self.options or self.saved.is_checkpoint or summary["is_own_task"] is False
        try:
            if self.saved.source.is_folder and not is_aside:
                seen = ", not checked against training" if summary["in_training"] is None else ""
                split = "held-out" if summary["split"] == "given" else summary["split"]
                described = f"{split.capitalize()} prompts ({summary['rows']:,}{seen})"
                add_results(to_path(self.saved.name), measured(summary["tuned"], split, "evaluate", described))
            if (folder := self.subject.folder) is not None:
                write_report([folder], folder.report)
        except (UserError, OSError) as error:  # the results are saved by now
            notice(f"The results could not be added to the model card and the report: {error}")


def answer_all(jobs: Sequence[Job], batch_size: int, on_progress: Callable[[int, int], object] | None) -> None:
    """Runs that share a base and a prompt share its answer."""
    known = {key: answer for job in jobs for key, answer in job.file.known.items()}
    wanted = {key for job in jobs for ask in job.asks.values() for key in ask.keys}
    if done := len(wanted & known.keys()):
        notice(f"{done:,} of the {len(wanted):,} answers are taken from an earlier evaluation of the same weights.")
    elif len(wanted) >= _MANY_ANSWERS:
        counts = Counter[str](side for job in jobs for side, ask in job.asks.items() for _ in ask.keys)
        notice(
            "To be answered: "
            + ", ".join(f"{counts[side]:,} {words}" for side, words in _WORDS.items() if counts[side])
            + "."
        )

    def report() -> None:
        if on_progress is not None:
            on_progress(len(wanted & known.keys()), len(wanted))

    for job in jobs:
        job.answer(known, batch_size, report)
    report()
