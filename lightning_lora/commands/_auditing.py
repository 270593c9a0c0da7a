"""What the audit command does: score each answer of training, and answer the prompts of the most doubtful."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_lora._chat.image_processing import keyed
from lightning_lora._evaluation.answers import batch_limits
from lightning_lora._evaluation.cases import Case, Exchange, make_case, read_exchanges, reference_length
from lightning_lora._evaluation.conflicts import conflicts
from lightning_lora._evaluation.neighbours import neighbours_of
from lightning_lora._evaluation.results import replies_of
from lightning_lora._evaluation.run_data import RunData
from lightning_lora._export.from_checkpoint import is_checkpoint
from lightning_lora._forward.batch import IGNORE_INDEX, Row
from lightning_lora._generation.kv_cache import common_length
from lightning_lora._generation.request import Sampling
from lightning_lora._inference.model import InferenceModel, Loading
from lightning_lora._objectives.preference.scoring import InferenceScorer
from lightning_lora._system.types import Json
from lightning_lora.commands._opening import open_saved, weights_kept_by
from lightning_lora.commands._options import Name, Opening
from lightning_lora.errors import UserError

_DEPTHS = (0.75, 0.8, 0.87)  # of the layers whose states are compared
_WEIGHT_OF_PROBABILITY = 0.1  # beside the neighbours' agreement
_EXAMPLES_TOGETHER = 256
_BATCH_SIZE = 32


@dataclass(frozen=True)
class _Answer:
    row: int  # of the data
    start: int  # the tokens before it
    tokens: tuple[int, ...]
    loss: float  # for each token


class Audit:
    def __init__(self, run: Name, opening: Opening, loading: Loading) -> None:
        self._name = os.fspath(run)
        if os.path.isfile(run) and not is_checkpoint(self._name):
            raise UserError(
                "audit judges rows with a model that was trained on them. "
                f"Run fit on {self._name} first, and give audit that run's folder."
            )
        saved = open_saved(run, opening)
        data = RunData(saved)
        if data.preference or data.has_only_prompts or (data.prompt and data.prompt.is_text):
            kind = "preferences" if data.preference else "its own answers" if data.has_only_prompts else "plain text"
            raise UserError(f"audit is for rows with a prompt and an answer, and {saved.name} was trained on {kind}.")
        self._exchanges = read_exchanges(data.training(with_held_out=True), "all", Counter())
        self._examples = data.corpus.parts["train"].store
        self._trained_rows = set(data.corpus.train.column("row").tolist()) if data.corpus.train else set()
        self._has_labels = data.corpus.has_labels
        self._by_row: dict[int, list[Exchange]] = {}
        for exchange in self._exchanges:
            self._by_row.setdefault(exchange.position[0], []).append(exchange)
        self._model = InferenceModel(saved, loading, compare=False, kept=weights_kept_by(run))

    def result(self, top: int, on_progress: Callable[[int, int], object] | None) -> Json:
        answers, states = self._score(on_progress)
        trust = -torch.tensor([answer.loss for answer in answers])
        neighbours = None
        if states is not None:
            numbers = {tokens: number for number, tokens in enumerate(dict.fromkeys(one.tokens for one in answers))}
            neighbours = neighbours_of(states, torch.tensor([numbers[answer.tokens] for answer in answers]))
            probability = (trust * torch.tensor([len(answer.tokens) for answer in answers])).exp()
            trust = neighbours.relative + _WEIGHT_OF_PROBABILITY * probability
        order = trust.argsort(stable=True)[:top].tolist()
        suspects = self._described([answers[index] for index in order])
        for suspect, index in zip(suspects, order, strict=True) if neighbours else ():
            assert neighbours is not None
            suspect["neighbours_agree"] = float(neighbours.agreement[index])
            suspect["neighbours_answer"] = self._case_of(answers[int(neighbours.commonest[index])]).references[0]
        return {
            "model": self._name,
            "answers": len(answers),
            "ranked_by": "loss" if neighbours is None else "neighbours",
            "suspects": suspects,
            "conflicts": conflicts(self._exchanges, self._model.prompter),
        }

    def _score(self, on_progress: Callable[[int, int], object] | None) -> tuple[list[_Answer], Tensor | None]:
        """Each answer as it was learned. For labels, also the model's states where it chooses among them."""
        scorer = InferenceScorer(self._model.model, self._model.prompter.images)
        layers = sorted({round(depth * scorer.layers) - 1 for depth in _DEPTHS if self._has_labels and scorer.layers})
        data_rows = self._examples.column("row").tolist()
        indices = [index for index, row in enumerate(data_rows) if row in self._by_row]
        opening = self._shared_opening(indices) if layers else 0
        answers, states = [], []
        for first in range(0, len(indices), _EXAMPLES_TOGETHER):
            if on_progress is not None:
                on_progress(first, len(indices))
            rows = [self._row(index) for index in indices[first : first + _EXAMPLES_TOGETHER]]
            read = {row.index: (log_probs, hidden) for row, log_probs, hidden in scorer.read(rows, layers)}
            for row in rows:
                log_probs, hidden = read[row.index]
                for span in _spans(row):
                    start = int(row.supervised[span.start]) + 1
                    tokens = tuple(row.ids[start : start + span.stop - span.start].tolist())
                    answers.append(_Answer(data_rows[row.index], start, tokens, -float(log_probs[span].mean())))
                    states += [hidden[span][: opening + 1][-1].clone()] if layers else []
        return answers, torch.stack(states) if len(states) > 1 else None

    def _row(self, index: int) -> Row:
        stored = self._examples.rows(index)[0]
        return Row(keyed(stored.ids, stored.photos, self._model.prompter.images), stored.labels, index=index)

    def _shared_opening(self, indices: Sequence[int]) -> int:
        """The number of tokens with which all answers begin."""
        labels = (self._examples[index][1] for index in indices)
        learned = {tuple(own[own != IGNORE_INDEX].tolist()) for own in labels}
        return common_length(min(learned), max(learned))

    def _described(self, answers: Sequence[_Answer]) -> list[Json]:
        cases = list(map(self._case_of, answers))
        prompts, sampling = [case.ids for case in cases], Sampling(reference_length(cases))
        completions = self._model.tuned.complete(prompts, sampling, limits=batch_limits(_BATCH_SIZE))
        return [
            {
                "place": case.place,
                "id": None if case.id is None else str(case.id),
                "prompt": case.prompt,
                "reference": case.references[0],
                "answer": reply.text,
                "loss": answer.loss,
                "held_out": answer.row not in self._trained_rows,
            }
            for answer, case, reply in zip(answers, cases, replies_of(completions, self._model.prompter), strict=True)
        ]

    def _case_of(self, answer: _Answer) -> Case:
        """A row may have several answers. Where the whole chat has a loss, its last stands for it."""
        cases = [make_case(exchange, self._model.prompter) for exchange in self._by_row[answer.row]]
        return next((case for case in cases if len(case.ids) == answer.start), cases[-1])


def _spans(row: Row) -> list[slice]:
    """Of its supervised positions, those of each answer."""
    ends = [*(np.flatnonzero(np.diff(row.supervised) > 1) + 1).tolist(), len(row.supervised)]
    return list(map(slice, [0, *ends], ends))
