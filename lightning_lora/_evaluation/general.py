"""What else training has changed: whether the model still answers general questions as well as its base."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from lightning_lora._chat.conversation import Conversation
from lightning_lora._evaluation.answers import answer_key, batch_limits
from lightning_lora._evaluation.intervals import difference_of_shares
from lightning_lora._generation.request import Sampling, answer_budget
from lightning_lora._inference.model import InferenceModel
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

# Model-written. Each question has a pattern for a right answer, which the question itself does not match.
QUESTIONS = {
    "What is the capital of Japan?": "tokyo",
    "Which city is the capital of Italy?": "rome",
    "On which continent is Kenya?": "africa",
    "Which ocean is the largest on Earth?": "pacific",
    "In which country are the pyramids of Giza?": "egypt",
    "What language do most people in Brazil speak?": "portuguese",
    "Which planet is known as the red planet?": "mars",
    "Which planet in our solar system is the largest?": "jupiter",
    "Which gas do plants take from the air to make their food?": "carbon dioxide|co2",
    "Which organ pumps blood through the body?": "heart",
    "What force makes a dropped stone fall?": "gravity|gravitational",
    "What does water turn into when it freezes?": "ice",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "Who painted the Mona Lisa?": "leonardo|vinci",
    "Who developed the theory of relativity?": "einstein",
    "In which year did the Second World War end?": "1945",
    "How many days are there in a week?": "7|seven",
    "How many sides does a triangle have?": "3|three",
    "What is 4 plus 5?": "9|nine",
    "What is 6 times 7?": "42|forty-two",
    "How many minutes are there in an hour?": "60|sixty",
    "What is the opposite of hot?": "cold|cool",
    "What is the plural of the word child?": "children",
    "What is the past tense of the verb to go?": "went",
    "How do you say thank you in Spanish?": "gracias",
    "Which month comes after March?": "april",
    "What colour do you get by mixing blue and yellow?": "green",
    "Which insect makes honey?": "(honey)?bees?",
    "Which keyword defines a function in Python?": "def",
    "What does the abbreviation CPU stand for?": "central processing unit",
}
_SAMPLING = Sampling(48)


@dataclass(frozen=True)
class GeneralAnswer:
    prompt: str
    answer: str
    right: bool
    key: str


class GeneralCheck:
    """The questions are asked without the system prompt and the columns' template of training."""

    def __init__(self, model: InferenceModel, identities: Mapping[bool, object], earlier: Json | None) -> None:
        """`earlier` is a summary whose answers are reused where their keys still match."""
        self._model = model
        self._identities = identities
        self._prompts = _encoded(model)
        rows = [*earlier["answers"], *earlier["base_answers"]] if earlier else []
        self._known = {row["key"]: row["answer"] for row in rows}
        self._answers: dict[bool, list[GeneralAnswer]] = {}  # by whether they are the base's

    def ask(self, batch_size: int, *, as_base: bool) -> None:
        settings = [self._identities[as_base], self._model.arithmetic, _SAMPLING.max_new_tokens]
        keys = {question: answer_key(settings, ids) for question, ids in self._prompts.items()}
        if missing := [question for question, key in keys.items() if key not in self._known]:
            completer = self._model.base if as_base else self._model.tuned
            prompts = [self._prompts[question] for question in missing]
            completions = completer.complete(prompts, _SAMPLING, limits=batch_limits(batch_size))
            self._known |= {keys[question]: one.text for question, one in zip(missing, completions, strict=True)}
        self._answers[as_base] = [
            GeneralAnswer(question, self._known[key], is_right(question, self._known[key]), key)
            for question, key in keys.items()
        ]

    def summary(self) -> Json | None:
        if not self._prompts:
            return None
        tuned, base = ([one.right for one in self._answers[as_base]] for as_base in (False, True))
        return {
            "rows": len(tuned),
            "tuned": sum(tuned) / len(tuned),
            "base": sum(base) / len(base),
            "interval": list(difference_of_shares(tuned, base)),
            "answers": [asdict(one) for one in self._answers[False]],
            "base_answers": [asdict(one) for one in self._answers[True]],
        }


def is_right(question: str, answer: str) -> bool:
    return re.search(rf"\b({QUESTIONS[question]})\b", answer, re.IGNORECASE) is not None


def _encoded(model: InferenceModel) -> dict[str, list[int]]:
    """Empty for a model that only continues text, or cannot take such a chat."""
    if model.prompter.raw:
        return {}
    try:
        prompts = {question: model.prompter.encode(Conversation(question, system="")) for question in QUESTIONS}
        answer_budget(model.skeleton, max(prompts.values(), key=len), 1)
    except UserError:
        return {}
    return prompts
