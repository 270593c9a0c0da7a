"""Whether a model that went on from an adapter still does that adapter's task."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from lightning_lora._evaluation.answers import KeptAnswers, model_identities
from lightning_lora._evaluation.cases import Case, make_cases, read_exchanges, reference_length, sample, seen_positions
from lightning_lora._evaluation.names import lead_metric
from lightning_lora._evaluation.results import Answered
from lightning_lora._evaluation.run_data import MAX_STAGES, RunData
from lightning_lora._evaluation.scoring import Scorer
from lightning_lora._generation.request import Sampling
from lightning_lora._hub.source import max_positions
from lightning_lora._inference.model import InferenceModel, Loading
from lightning_lora._stored.run_record import PromptSet
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

_MOST_ROWS = 200


@dataclass
class _Answering:
    model: InferenceModel
    identity: object
    cases: list[Case]


class EarlierTask:
    """Both models answer the earlier run's held-out rows, shaped as that run shaped them."""

    def __init__(
        self, earlier: RunData, data: RunData, model: InferenceModel, identity: object, loading: Loading
    ) -> None:
        self._earlier = earlier
        self._train = data.train
        self._split, selection = earlier.held_out()
        exchanges = read_exchanges(selection, "auto", Counter())
        seen = seen_positions(exchanges, data.trained_prompts or PromptSet())
        exchanges = sample([one for one in exchanges if one.position not in seen], _MOST_ROWS)
        before = InferenceModel(earlier.saved, loading, compare=False)
        positions = max_positions(model.skeleton.config)
        own, others = (make_cases(exchanges, one.prompter, positions, Counter()) for one in (model, before))
        shared = {case.position for case in own} & {case.position for case in others}
        if not shared:
            raise UserError("None of its held-out prompts is left that was not trained on.")
        if not any(case.references for case in others):
            raise UserError("Its rows have no reference answers.")
        self._now = _Answering(model, identity, [case for case in own if case.position in shared])
        identities = model_identities(earlier.saved, with_base=False)
        self._before = _Answering(before, identities[False], [case for case in others if case.position in shared])
        self._scorer = Scorer(self._before.cases, ["auto"], has_labels=earlier.has_labels)
        self.kept = KeptAnswers(None)

    def ask_this_model(self, batch_size: int) -> None:
        self._answers_now = self._ask(self._now, batch_size)

    def ask_earlier_model(self, batch_size: int) -> None:
        self._answers_before = self._ask(self._before, batch_size)
        self._before.model.unload()

    def _ask(self, side: _Answering, batch_size: int) -> Answered:
        sampling = Sampling(reference_length(side.cases))
        settings = [side.identity, side.model.arithmetic, sampling.max_new_tokens]
        prompts = [case.ids for case in side.cases]
        answers = self.kept.answer(side.model.tuned, settings, prompts, sampling, batch_size)
        return Answered.of([], answers, self._scorer, side.model.prompter)

    def summary(self) -> Json:
        metric = lead_metric(self._scorer.measures)
        return {
            "model": self._earlier.saved.name,
            "split": self._split,
            "rows": len(self._now.cases),
            "metric": metric,
            "before": self._answers_before.values[metric],
            "tuned": self._answers_now.values[metric],
            "interval": self._answers_now.intervals(self._answers_before)[metric],
            "train": [self._earlier.train, self._train],
            "answers": self.kept.used,
        }


def earlier_tasks(
    data: RunData, model: InferenceModel, identity: object, loading: Loading, last_summaries: list[Json]
) -> Iterator[EarlierTask]:
    """One for each earlier stage that had other prompts than the stages after it."""
    later = [data]
    while len(later) <= MAX_STAGES:
        try:
            if (earlier := later[-1].earlier) is None:
                return
        except UserError as error:
            notice(f"The task of the adapter that {later[-1].saved.name} went on from is not scored. {error}")
            return
        is_new = not any(earlier.has_prompts_of(stage) for stage in later)
        later.append(earlier)
        if not is_new:
            continue
        try:
            task = EarlierTask(earlier, data, model, identity, loading)
        except UserError as error:
            notice(f"The earlier task of {earlier.saved.name} is not scored. {error}")
            continue
        task.kept = KeptAnswers({key: one for last in last_summaries for key, one in last["answers"].items()})
        yield task
