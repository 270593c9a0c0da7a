"""Checking a template with placeholder text, to find what it would drop from a real chat."""

import re
from collections.abc import Hashable, Sequence
from itertools import product

from lightning_lora._chat.image_turns import PHOTOS
from lightning_lora._chat.messages import REASONING_FIELDS, Chat, Message
from lightning_lora._chat.rewrites import Rewrite, apply_rewrites, candidate_rewrites
from lightning_lora._chat.template import Template, other_template
from lightning_lora._chat.tokenizer import Encoder
from lightning_lora._chat.turns import Ending, find_ending, find_turn
from lightning_lora._chat.values import BadRowError
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

_PLACEHOLDER = re.compile(r"zq([a-z]+)[0-9x]+qz")  # the group is a key of _DROPPED
_DROPPED = {
    "tools": "the row's tools",
    "call": "a tool call",
    "arguments": "the arguments of a tool call",
    "system": "a system turn",
    "user": "a user turn",
    "assistant": "an answer",
    "tool": "a tool's result",
}


class _DroppedToolError(BadRowError):
    """The template rendered the chat, but left out a tool, a call or its result."""


def shape_of(chat: Chat) -> Hashable:
    """Everything but the text that decides how a template treats a chat."""
    shape: list[Hashable] = [len(chat.tools or ())]
    for turn in chat.messages:
        ids = (*(len(call.get("id", "")) for call in turn.get("tool_calls", ())), len(turn.get("tool_call_id", "")))
        has = (bool(turn["content"]), "reasoning_content" in turn, "name" in turn)
        shape.append((turn["role"], turn.get("weight"), has, ids))
    return tuple(shape)


def check_ending(template: Template, encoder: Encoder) -> Ending:
    """Check that the template can show a question and its answer, and find how it ends the answer."""
    question, answer, follow_up = "zquser0qz", "zqassistant1qz", "zquser2qz"
    turns = [("user", question), ("assistant", answer), ("user", follow_up)]
    chat = [{"role": role, "content": text} for role, text in turns]
    problem = "it leaves the turns out"
    for tools, rewrites in product((None, [_placeholder_tool(0)]), candidate_rewrites(chat)):  # it may need tools
        messages = apply_rewrites(chat, rewrites)
        try:
            asked = template.render(messages[:1], tools)
            prompt = template.render(messages[:1], tools, prompt=True)
            finished = template.render(messages[:2], tools)
            continued = template.render(messages, tools, prompt=True)
        except BadRowError as error:
            problem = problem if rewrites or tools else str(error)
            continue
        if question in finished and answer in finished:
            between_turns = continued.partition(answer)[2].partition(follow_up)[0]
            after_user = prompt.partition(question)[2]
            always_prompts = asked == prompt and len(after_user) > 1 and finished.endswith(after_user)
            after_answer = finished.partition(answer)[2]
            return find_ending(after_answer, between_turns, after_user if always_prompts else None, encoder)
    raise UserError(
        f"The chat template ({template.name}) cannot show a question and its answer: {problem}. {other_template()}."
    )


def find_rewrites(template: Template, given: Chat, ending: Ending) -> Sequence[Rewrite] | BadRowError:
    """The fewest rewrites with which the template shows all of a chat of this shape, or why there are none."""
    chat, problems = _placeholder_chat(given), []
    for rewrites in candidate_rewrites(chat.messages):
        try:
            _check(template, Chat(apply_rewrites(chat.messages, rewrites), chat.tools), ending)
            return rewrites
        except BadRowError as error:
            problems.append(error)
    problem = next((error for error in problems if isinstance(error, _DroppedToolError)), problems[0])
    return BadRowError(problem.cause, problem.way_out or other_template())


def _placeholder_chat(chat: Chat) -> Chat:
    """A chat of the same shape. It must depend on nothing that `shape_of` leaves out."""
    messages: list[Message] = []
    unanswered: list[str] = []
    for index, turn in enumerate(chat.messages):
        message: Message = turn | {key: "reasons" for key in REASONING_FIELDS if key in turn}
        message |= {"name": "text"} if "name" in turn else {}
        message["content"] = f"zq{turn['role']}{index}qz" if turn["content"] else ""
        message.pop(PHOTOS, None)
        if answered := message.pop("tool_call_id", ""):
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "0" * len(answered)
        if "tool_calls" in turn:
            message["tool_calls"] = [_placeholder_call(index, *call) for call in enumerate(turn["tool_calls"])]
            unanswered = [call["id"] for call in message["tool_calls"] if "id" in call]
        messages.append(message)
    return Chat(messages, [_placeholder_tool(number) for number in range(len(chat.tools or ()))] or None)


def _placeholder_call(turn: int, number: int, call: Json) -> Json:
    function = {"name": f"zqcall{turn}x{number}qz", "arguments": {"key": f"zqarguments{turn}x{number}qz"}}
    identity = {"id": str(number).zfill(len(call["id"]))} if call.get("id") else {}
    return {**identity, "type": "function", "function": function}


def _placeholder_tool(number: int) -> Json:
    key = f"zqtools{number}x0qz"
    parameters = {"type": "object", "properties": {key: {"type": "string", "description": "A key."}}, "required": [key]}
    function = {"name": f"zqtools{number}qz", "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def _check(template: Template, chat: Chat, ending: Ending) -> None:
    """Each answer must come after the turns that it responds to, and hold its own text and calls."""
    system = [message for message in chat.messages[:1] if message["role"] == "system"]
    checked, context_start = set(), 0
    for index, message in enumerate(chat.messages):
        if message["role"] != "assistant" or index == 0:
            continue
        context = chat.messages[context_start:index]
        kind = re.sub(r"\d+", "", repr([context_start > 0, context, message]))
        context_start = index + 1
        if kind in checked:  # a long chat repeats a few kinds of exchange
            continue
        checked.add(kind)
        turn = find_turn(template, chat, index, ending)
        answer = turn.text[turn.start : turn.end]
        _require([chat.tools, system, context], turn.text[: turn.start])
        _require(message.get("tool_calls") or message, answer)
        _check_pairing(chat.messages[index - len(context) - 1] if index > len(context) else {}, context, turn.text)
        if not _placeholders(answer).keys() <= _placeholders(message).keys():
            raise BadRowError("the chat template puts other turns inside an answer")
        if "{'key':" in answer or '{\\"key\\"' in answer or "'type': 'text'" in turn.text:
            raise BadRowError("the chat template garbles the arguments of a tool call")


def _check_pairing(asked: Message, context: list[Message], text: str) -> None:
    """A template that names each result after its call may need ids to find the right one."""
    calls = asked.get("tool_calls", ())
    is_answered = len(calls) == sum(turn["role"] == "tool" for turn in context)
    if is_answered and len({text.count(call["function"]["name"]) for call in calls}) > 1:
        raise _DroppedToolError("the chat template would pair a tool's result with another call")


def _placeholders(value: object) -> dict[str, str]:
    """Each placeholder in the value, with its kind."""
    return {match[0]: match[1] for match in _PLACEHOLDER.finditer(repr(value))}


def _require(value: object, text: str) -> None:
    shown = _placeholders(text)
    for placeholder, kind in _placeholders(value).items():
        if placeholder not in shown:
            error = BadRowError if kind in ("system", "user", "assistant") else _DroppedToolError
            raise error(f"the chat template would drop {_DROPPED[kind]}")
