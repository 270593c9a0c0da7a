"""The form that the answers of training have: one of some labels, or JSON of some schema."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lightning_lora._chat.prompter import Prompter
from lightning_lora._forward.batch import IGNORE_INDEX
from lightning_lora._stored.adapter_record import AnswerForm, Label
from lightning_lora.data._labels import labels_of
from lightning_lora.data._schema import Seen, schema_of
from lightning_lora.data._tokenized import TokenizedData
from lightning_lora.data._tokens.cache import Store

_ROWS_TRIED = 20
_MOST_ROWS_READ = 20_000
_JSON_SHARE = 0.95
_NEW_SHARE = 0.1  # of answers that occur only once, from which more such are expected
_LONGEST_LABEL = 64  # tokens
_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)


class _Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]  # up to and with its stop token


class _JsonAnswer(NamedTuple):
    around: tuple[str, str]
    seen: Seen


def answer_form(part: TokenizedData, prompter: Prompter) -> AnswerForm | None:
    """That of all examples, or else of the only entry that has one, as where general chats are mixed in."""
    if prompter.raw or prompter.format.has_tools:
        return None
    if (form := _form_of(part.store, prompter)) or len(part.entries) == 1:
        return form
    indices = part.entry_indices(part.store)
    forms = [_form_of(part.store.split(indices == entry)[1], prompter) for entry in np.unique(indices)]
    found = [form for form in forms if form]
    return found[0] if len(found) == 1 else None


def _form_of(examples: Store, prompter: Prompter) -> AnswerForm | None:
    return _json_form(examples, prompter) or _label_form(examples, prompter)


def _label_form(examples: Store, prompter: Prompter) -> AnswerForm | None:
    if (numbers := labels_of(examples)) is None:
        return None
    _, firsts, counts = np.unique(numbers, return_index=True, return_counts=True)
    if (counts == 1).sum() > _NEW_SHARE * len(examples):
        return None
    labels: dict[str, Label] = {}
    for index in firsts[np.argsort(-counts, kind="stable")].tolist():  # the commonest spelling stands for a label
        for answer in _answers(examples, index, prompter):
            if len(answer.tokens) > _LONGEST_LABEL:
                return None
            text = prompter.final_text(prompter.decode(answer.tokens[:-1]))
            labels.setdefault(text, Label(text, answer.tokens))
    if len(labels) < 2:
        return None
    longest = max(labels.values(), key=lambda label: len(label.text))
    opening, closing = _around(longest.text, prompter.decode(longest.tokens[:-1]))
    return AnswerForm([labels[text] for text in sorted(labels)], opening=opening, closing=closing)


def _json_form(examples: Store, prompter: Prompter) -> AnswerForm | None:
    def read(count: int) -> list[_JsonAnswer | None]:
        indices = np.random.default_rng(0).permutation(len(examples))[:count].tolist()
        return [_as_json(answer, prompter) for index in indices for answer in _answers(examples, index, prompter)]

    tried = read(_ROWS_TRIED)
    if 2 * sum(map(bool, tried)) <= len(tried):
        return None
    answers = read(_MOST_ROWS_READ)
    [(around, count)] = Counter(answer.around for answer in answers if answer).most_common(1)
    if count < _JSON_SHARE * len(answers):
        return None
    try:
        schema = schema_of([answer.seen for answer in answers if answer])
    except RecursionError:
        return None
    return AnswerForm(schema=schema, opening=around[0], closing=around[1])


def _as_json(answer: _Answer, prompter: Prompter) -> _JsonAnswer | None:
    text = prompter.decode(answer.tokens[:-1])
    content = prompter.final_text(text)
    if block := _FENCE.fullmatch(content):
        content = block[1]
    if not content.startswith(("{", "[")):
        return None
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        return None
    return _JsonAnswer(_around(content, text), Seen(value, prompter.decode(answer.prompt).lower()))


def _around(content: str, text: str) -> tuple[str, str]:
    opening, _, closing = text.rpartition(content)
    return opening.lstrip(" "), closing.rstrip()


def _answers(examples: Store, index: int, prompter: Prompter) -> Iterator[_Answer]:
    """One for each turn that is learned, unless it is cut off."""
    ids, labels = examples[index]
    edges = np.flatnonzero(np.diff(labels != IGNORE_INDEX, prepend=False, append=False)).tolist()
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        tokens = ids[start:end].tolist()
        if (length := len(prompter.before_stop(tokens))) < len(tokens):
            yield _Answer(ids[:start].tolist(), tokens[: length + 1])
