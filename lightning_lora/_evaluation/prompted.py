"""The base as one would use it without training: told the labels or the schema, and shown a few examples."""

import json
import random
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from lightning_lora._chat.conversation import Conversation
from lightning_lora._chat.messages import Message, assistant_turn, user_turn
from lightning_lora._evaluation.cases import Case, make_cases, read_exchanges, sample
from lightning_lora._evaluation.run_data import RunData
from lightning_lora._generation.images import has_images
from lightning_lora._hub.source import max_positions
from lightning_lora._inference.model import InferenceModel
from lightning_lora._stored.adapter_record import AnswerForm
from lightning_lora.errors import UserError

_EXAMPLES = 8
_CANDIDATES = 200  # training prompts from which they are chosen
_EXAMPLE_TOKENS = 2000  # of all of them


@dataclass(frozen=True)
class Prompted:
    prompts: list[list[int]]  # one for each case
    examples: int

    @classmethod
    def of(
        cls, cases: Sequence[Case], form: AnswerForm, data: RunData, model: InferenceModel, answer_tokens: int
    ) -> Self | None:
        """With as many examples as the model's positions hold. None if they do not even hold the instruction."""
        has_photos = any(has_images(case.ids) for case in cases)  # few models learn from examples of those
        examples = [] if has_photos else _examples(data, model, {case.key for case in cases})
        positions = max_positions(model.skeleton.config)
        for count in dict.fromkeys((len(examples), len(examples) // 2, 0)):
            with suppress(UserError):  # a template may refuse such a chat
                prompts = [model.prompter.encode(_told(case, form, examples[:count])) for case in cases]
                if positions is None or max(map(len, prompts)) + answer_tokens <= positions:
                    return cls(prompts, count)
        return None


def _instruction(form: AnswerForm) -> str:
    if form.schema is not None:
        return f"Answer only with JSON that follows this schema:\n{json.dumps(form.schema, ensure_ascii=False)}"
    return "Answer only with one of these labels:\n" + "\n".join(label.text for label in form.labels)


def _told(case: Case, form: AnswerForm, examples: Sequence[Case]) -> Conversation:
    """The instruction opens the first question, since some templates have no system turn."""
    own: list[Message] = [dict(turn) for turn in Conversation(case.prompt).turns]
    system = own[:1] if own[0]["role"] == "system" else []
    shown = [turn for one in examples for turn in (user_turn(_question(one)), assistant_turn(one.references[0]))]
    first, *rest = shown + own[len(system) :] or [user_turn("")]
    if isinstance(content := first["content"], str):
        return Conversation([*system, first | {"content": f"{_instruction(form)}\n\n{content}"}, *rest])
    gap = "\n\n" * (content[-1]["type"] == "text")  # a question comes after its images
    told = [*content, {"type": "text", "text": gap + _instruction(form)}]
    return Conversation([*system, first | {"content": told}, *rest])


def _examples(data: RunData, model: InferenceModel, scored: set[object]) -> list[Case]:
    """With different answers first. There are none if the training data cannot be found."""
    try:
        exchanges = sample(read_exchanges(data.training(), "last", Counter()), _CANDIDATES)
        cases = make_cases(exchanges, model.prompter, None, Counter())
    except UserError:
        return []
    random.Random(0).shuffle(cases)
    shown: Counter[str] = Counter()
    repeats = []
    for case in cases:
        repeats.append(shown[case.references[0]])
        shown[case.references[0]] += 1
    chosen: list[Case] = []
    room = _EXAMPLE_TOKENS
    for _, case in sorted(zip(repeats, cases, strict=True), key=lambda pair: pair[0]):
        tokens = model.prompter.count_tokens(_question(case)) + case.answer_tokens
        if len(chosen) < _EXAMPLES and tokens <= room and case.key not in scored and not has_images(case.ids):
            chosen.append(case)
            room -= tokens
    return chosen


def _question(case: Case) -> str:
    return str(Conversation(case.prompt).turns[-1]["content"])
