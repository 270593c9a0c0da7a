"""Answers that keep to the form of training: one of its labels, or JSON of its schema."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial

from transformers import PreTrainedModel

from lightning_lora._chat.prompter import Prompter
from lightning_lora._generation.complete import Completion, OnCompletion, Prompts, complete
from lightning_lora._generation.completer import Completer
from lightning_lora._generation.continuous import Limits
from lightning_lora._generation.grammar import grammar_of
from lightning_lora._generation.guided import Grammar
from lightning_lora._generation.request import Sampling, answer_budget
from lightning_lora._inference.model import InferenceModel
from lightning_lora._inference.served import ServedCompleter
from lightning_lora._objectives.preference.scoring import InferenceScorer
from lightning_lora._stored.adapter_record import AnswerForm, Label
from lightning_lora.commands._label_scores import LabelScorer

_InUse = Callable[[], AbstractContextManager[PreTrainedModel]]


def constrained(model: InferenceModel, form: AnswerForm, *, as_base: bool = False, tolerance: float = 0) -> Completer:
    """It decodes greedily. A label's confidence may be off by `tolerance`."""
    if isinstance(model.tuned, ServedCompleter) and not as_base:
        return model.tuned.following(grammar_of(form))
    in_use = partial(model.in_use, as_base=as_base)
    return (
        _LabelChooser(in_use, model.prompter, form.labels, tolerance)
        if form.labels
        else _JsonWriter(in_use, model.prompter, form)
    )


def has_room(model: InferenceModel, form: AnswerForm, prompt: Sequence[int]) -> bool:
    """In the model's positions, for each label or for the start of the JSON."""
    needed = max((len(label.tokens) for label in form.labels), default=model.prompter.count_tokens(form.opening) + 1)
    return answer_budget(model.skeleton, prompt, needed) == needed


@dataclass(frozen=True)
class _LabelChooser:
    """Scores each label with its stop token."""

    in_use: _InUse
    prompter: Prompter
    labels: Sequence[Label]
    tolerance: float

    def complete(
        self,
        prompts: Prompts,
        sampling: Sampling,
        *,
        limits: Limits | None = None,
        on_completion: OnCompletion | None = None,
        with_log_probs: bool = False,
    ) -> list[Completion]:
        completions: list[Completion] = []
        if not prompts:
            return completions
        with self.in_use() as model:
            scorer = LabelScorer(InferenceScorer(model, self.prompter.images), self.labels, self.tolerance)
            for index, shares in enumerate(scorer.shares(prompts)):
                label = self.labels[int(shares.argmax())]
                completions.append(Completion(label.text, True, label.tokens, confidence=float(shares.max())))
                if on_completion is not None:
                    on_completion(index, completions[-1])
        return completions


@dataclass(frozen=True)
class _JsonWriter:
    """What comes before the JSON joins the prompt, since it may hold special tokens, which no grammar can ask for."""

    in_use: _InUse
    prompter: Prompter
    form: AnswerForm

    def complete(
        self,
        prompts: Prompts,
        sampling: Sampling,
        *,
        limits: Limits | None = None,
        on_completion: OnCompletion | None = None,
        with_log_probs: bool = False,
    ) -> list[Completion]:
        def whole(json: Completion) -> Completion:
            text = self.form.opening + json.text.strip() + self.form.closing * json.finished
            return replace(json, text=self.prompter.final_text(text))

        def send(index: int, json: Completion) -> None:
            if on_completion is not None:
                on_completion(index, whole(json))

        opening = self.prompter.tokenizer.encode(self.form.opening, add_special_tokens=False)
        opened = [[*prompt, *opening] for prompt in prompts]
        with self.in_use() as model:
            found = complete(
                model, self.prompter, opened, sampling, limits=limits, grammar=self._grammar, on_completion=send
            )
        return list(map(whole, found))

    @cached_property
    def _grammar(self) -> Grammar:
        bare = grammar_of(AnswerForm(schema=self.form.schema))
        return Grammar(bare, self.prompter.tokenizer, self.prompter.stops)
