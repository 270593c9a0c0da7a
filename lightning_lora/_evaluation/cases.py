"""From rows to cases: each distinct prompt once, with all of its reference answers."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from lightning_lora._chat.conversation import Conversation, Prompt
from lightning_lora._chat.messages import Chat
from lightning_lora._chat.prompter import Prompter
from lightning_lora._chat.values import BadRowError
from lightning_lora._evaluation.parsing import parse_json
from lightning_lora._evaluation.tool_calls import json_calls
from lightning_lora._stored.adapter_record import AnswerForm
from lightning_lora._stored.run_record import PromptSet
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Json
from lightning_lora.data._formats.convert_prompts import Problem
from lightning_lora.data._formats.row import Tokens
from lightning_lora.data._selection import SelectedRow, Selection
from lightning_lora.data._tokens.prompts import PromptKey, answer_starts, short_hash, token_key, turn_keys
from lightning_lora.errors import UserError

Position = tuple[int, int, int]  # a row, a chat of that row, and an answer of that chat

TURNS = ("auto", "last", "all")  # auto is the last answer of each chat, and every tool call

_PROSE_LENGTH = 100  # characters
_STRAY_SHARE = 0.05
_FREE_LENGTH = 512  # tokens
_THINKING_LENGTH = 4096

# Why a row gives no case, as worded after "3 rows are left out: ".
_LEFT_OUT = {
    "bad": "they are bad rows",
    "unwanted": "they are marked as not to be learned, so their answers are no references",
    "text": "they are plain text, with no prompt and answer",
    "too_long": "their prompts fill all of the model's positions",
}


class Exchange(NamedTuple):
    """One answer of a row, with what comes before it."""

    position: Position
    place: str
    id: object
    content: Chat | Tokens  # it ends with the answer
    key: PromptKey
    problem: Problem | None = None


@dataclass
class Case:
    position: Position  # of its first row
    place: str
    id: object
    conversation: Conversation
    ids: list[int]
    key: PromptKey
    references: list[str] = field(default_factory=list)  # as the model would write them, without reasoning
    functions: set[str] = field(default_factory=set)  # the names of its tools, and of those that its references call
    has_call: bool = False
    answer_tokens: int = 0  # of its longest reference, with any reasoning
    problem: Problem | None = None  # where its row was read as a prompt. It may then have no reference

    @property
    def prompt(self) -> Prompt:
        return self.conversation.prompt


def read_exchanges(selection: Selection, turns: str, left_out: Counter[str]) -> list[Exchange]:
    """`turns` is one of TURNS."""
    found = []
    for row in selection.usable():
        if not (exchanges := list(_exchanges(row))):
            is_bad = isinstance(row.content, BadRowError)
            left_out["unwanted" if row.content is None else "bad" if is_bad else "text"] += 1
        for exchange, following in zip_longest(exchanges, exchanges[1:]):
            is_last = following is None or following.position[1] != exchange.position[1]
            if is_last or turns == "all" or (turns == "auto" and _has_call(exchange)):
                found.append(exchange)
    return found


def seen_positions(exchanges: Sequence[Exchange], trained: PromptSet) -> set[Position]:
    """Of those whose prompt was trained on."""
    is_seen = were_trained([exchange.key for exchange in exchanges], trained)
    return {exchange.position for exchange, seen in zip(exchanges, is_seen, strict=True) if seen}


def were_trained(keys: Sequence[PromptKey], trained: PromptSet) -> list[bool]:
    return [any(found) for found in trained.contains(keys)]


def count_prompts(exchanges: Sequence[Exchange]) -> int:
    return len({ascii(_prompt_of(exchange)) for exchange in exchanges})


def sample(exchanges: list[Exchange], count: int | None) -> list[Exchange]:
    """All those of `count` prompts, drawn with a fixed seed: a file may be sorted by its label."""
    if count is None or count >= len(exchanges):
        return exchanges
    keys = [short_hash(ascii(_prompt_of(exchange))) for exchange in exchanges]
    prompts = list(dict.fromkeys(keys))
    chosen = set(random.Random(0).sample(prompts, min(count, len(prompts))))
    return [exchange for key, exchange in zip(keys, exchanges, strict=True) if key in chosen]


def make_cases(
    exchanges: Sequence[Exchange], prompter: Prompter, positions: int | None, left_out: Counter[str]
) -> list[Case]:
    """`positions` is the longest row that the model is made for."""
    cases: dict[tuple[int, ...], Case] = {}
    for exchange in exchanges:
        case = make_case(exchange, prompter)
        if positions is not None and len(case.ids) >= positions:
            left_out["too_long"] += 1
        elif (first := cases.setdefault(tuple(case.ids), case)) is not case:
            first.references += [text for text in case.references if text not in first.references]
            first.functions |= case.functions
            first.has_call |= case.has_call
            first.answer_tokens = max(first.answer_tokens, case.answer_tokens)
    return list(cases.values())


def make_case(exchange: Exchange, prompter: Prompter, ids: list[int] | None = None) -> Case:
    """`ids` are those of its prompt, if they are known already."""
    content, origin = exchange.content, (exchange.position, exchange.place, exchange.id)
    if isinstance(content, Tokens):
        start = exchange.position[2]
        ids, answer = content.ids[:start], prompter.before_stop(content.ids[start:])
        references = [prompter.final_text(prompter.decode(answer, after=ids))]
        return Case(
            *origin, Conversation(prompter.decode(ids)), ids, exchange.key, references, answer_tokens=len(answer)
        )
    conversation = Conversation.of(content)
    last = content.messages[-1]
    try:
        ids = ids or prompter.encode(conversation)
        reference = prompter.answer_text(content)
        length = prompter.count_tokens(last.get("reasoning_content", "") + reference)
    except UserError as error:
        raise UserError(f"{exchange.place}: {error}") from None
    tools: list[Json] = [*(content.tools or ()), *last.get("tool_calls", ())]
    functions = {tool["function"]["name"] for tool in tools}
    references = [prompter.final_text(reference)]
    if exchange.problem is not None and not reference:
        references = []
    has_call = "tool_calls" in last
    return Case(*origin, conversation, ids, exchange.key, references, functions, has_call, length, exchange.problem)


def explain_left_out(left_out: Counter[str], name: str, *, has_cases: bool) -> None:
    """Raises UserError if nothing is left."""
    reasons = [f"{count:,} rows are left out: {_LEFT_OUT[why]}." for why, count in left_out.items()]
    if not has_cases:
        raise UserError(" ".join([f"{name} has no prompt with a reference answer.", *reasons]))
    for reason in reasons:
        notice(f"{name}: {reason}")


def has_form(cases: Sequence[Case], form: AnswerForm) -> bool:
    """Whether most references are among its labels, or are JSON with its keys. Labels mixed with prose are not."""
    labels = {label.text for label in form.labels}
    longest = max([_PROSE_LENGTH, *map(len, labels)])
    prose = sum(any(len(text) > longest for text in case.references) for case in cases)
    if form.schema is None and prose > _STRAY_SHARE * len(cases):
        return False
    keys = (form.schema or {}).get("properties", {}).keys()

    def fits(reference: str) -> bool:
        if form.schema is None:
            return reference in labels
        value = parse_json(reference, fenced=True)
        return value is not None and (not keys or (isinstance(value, dict) and not keys.isdisjoint(value)))

    return 2 * sum(any(map(fits, case.references)) for case in cases) >= len(cases)


def reference_length(cases: Sequence[Case]) -> int:
    """Tokens enough for any answer in the style of the references."""
    return max(32, 3 * max(case.answer_tokens for case in cases) // 2 + 16)


def fair_length(cases: Sequence[Case], prompter: Prompter) -> int:
    """Enough also for a model that has not learned that style, and explains or thinks before it answers."""
    return max(reference_length(cases), _THINKING_LENGTH if prompter.may_think else _FREE_LENGTH)


def _exchanges(row: SelectedRow) -> Iterator[Exchange]:
    if isinstance(row.content, Tokens):
        ids, has_loss = row.content
        for start in answer_starts(row.content):
            end = next((index for index in range(start, len(ids)) if not has_loss[index]), len(ids))
            tokens = Tokens(ids[:end], has_loss[:end])
            yield Exchange((row.row, 0, start), row.place, row.id, tokens, token_key(ids[:start]))
    elif isinstance(row.content, list):
        for number, chat in enumerate(row.content):
            keys = turn_keys(chat.messages)
            for answer, turn in enumerate(chat.learned_turns()):
                until_answer = chat._replace(messages=chat.messages[: turn + 1])
                yield Exchange((row.row, number, answer), row.place, row.id, until_answer, keys[turn], row.problem)


def _prompt_of(exchange: Exchange) -> object:
    if isinstance(exchange.content, Tokens):
        return exchange.key
    return exchange.content._replace(messages=exchange.content.messages[:-1])


def _has_call(exchange: Exchange) -> bool:
    """A call may be text, where the system prompt says how to write one."""
    answer = exchange.content.messages[-1] if isinstance(exchange.content, Chat) else {}
    return "tool_calls" in answer or bool(json_calls(answer.get("content", "")))
