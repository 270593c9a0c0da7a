"""Trying a template on a stand-in for a chat, whose every text is a marker, to see what it would lose."""

import re
from typing import Any

from lightning_lora._chat.messages import Chat, Message
from lightning_lora._chat.rewrites import Dialect, dialects_for, in_dialect
from lightning_lora._chat.template import Template
from lightning_lora._chat.tokenizer import Encoder
from lightning_lora._chat.turns import Ending, find_ending, find_turn
from lightning_lora._chat.values import BadRowError
from lightning_lora.errors import UserError

Shape = tuple[int, tuple[tuple[Any, ...], ...]]

_MARKER = re.compile(r"zq([a-z]+)[0-9x]+qz")
_LOST = {
    "tools": "the row's tools",
    "call": "a tool call",
    "arguments": "the arguments of a tool call",
    "system": "a system turn",
    "user": "a user turn",
    "assistant": "an answer",
    "tool": "a tool's result",
}
_WAY_OUT = "Choose a template that shows everything, such as --data.chat_template chatml or plain"


class _LossError(BadRowError):
    """The template gave a text, but not all of the chat is in it."""


def shape_of(chat: Chat) -> Shape:
    """All that decides how a template treats a chat, short of its words."""
    return len(chat.tools or ()), tuple(
        (
            message["role"],
            bool(message["content"]),
            message.get("weight"),
            "reasoning_content" in message,
            tuple(len(call.get("id", "")) for call in message.get("tool_calls", ())),
            len(message.get("tool_call_id", "")),
            "name" in message,
        )
        for message in chat.messages
    )


def rehearse_ending(template: Template, encoder: Encoder) -> Ending:
    words = ["zquser0qz", "zqassistant1qz", "zquser2qz"]
    chat = Chat(
        [{"role": role, "content": word} for role, word in zip(("user", "assistant", "user"), words, strict=True)]
    )
    problem = "it leaves the turns out"
    for dialect in dialects_for(chat):
        messages = in_dialect(chat, dialect).messages
        try:
            asked, prompt = (template.render(messages[:1], None, prompt=flag) for flag in (False, True))
            finished, continued = template.render(messages[:2], None), template.render(messages, None, prompt=True)
        except BadRowError as error:
            problem = problem if dialect else str(error)
            continue
        if words[0] in finished and words[1] in finished:
            after_answer = [text.partition(words[1])[2].partition(words[2])[0] for text in (finished, continued)]
            after_user = prompt.partition(words[0])[2] if asked == prompt else None
            always_prompts = after_user and len(after_user) > 1 and finished.endswith(after_user)
            return find_ending(after_answer[0], after_answer[1], after_user if always_prompts else None, encoder)
    raise UserError(
        f"The chat template ({template.name}) cannot show a question and its answer: {problem}. {_WAY_OUT}."
    )


def find_dialect(template: Template, shape: Shape, ending: Ending) -> Dialect | BadRowError:
    """The least change to chats of this shape with which the template shows all of them, or why there is none."""
    chat, problems = _stand_in(shape), []
    for dialect in dialects_for(chat):
        try:
            _check(template, in_dialect(chat, dialect), ending)
        except BadRowError as error:
            problems.append(error)
        else:
            return dialect
    losses = [str(error) for error in problems if isinstance(error, _LossError)]
    reason = next((loss for loss in losses if "tool" in loss), str(problems[0]))
    return BadRowError(f"{reason}. {_WAY_OUT}")


def _stand_in(shape: Shape) -> Chat:
    tool_count, turns = shape
    messages: list[Message] = []
    unanswered: list[str] = []
    for index, (role, has_content, weight, has_reasoning, call_ids, answered_id, has_name) in enumerate(turns):
        message: Message = {"role": role, "content": f"zq{role}{index}qz" if has_content else ""}
        if weight is not None:
            message["weight"] = weight
        if has_reasoning:
            message["reasoning_content"] = "a thought"
        if has_name:
            message["name"] = "name"
        if answered_id:
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "0" * answered_id
        for number, id_length in enumerate(call_ids):
            function = {"name": f"zqcall{index}x{number}qz", "arguments": {"key": f"zqarguments{index}x{number}qz"}}
            identity = {"id": str(number).zfill(id_length)} if id_length else {}
            message.setdefault("tool_calls", []).append({**identity, "type": "function", "function": function})
            unanswered = [*(unanswered if number else []), *identity.values()]
        messages.append(message)
    return Chat(messages, [_stand_in_tool(number) for number in range(tool_count)] or None)


def _stand_in_tool(number: int) -> dict[str, Any]:
    key = f"zqtools{number}x0qz"
    parameters = {"type": "object", "properties": {key: {"type": "string", "description": "A key."}}, "required": [key]}
    function = {"name": f"zqtools{number}qz", "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def _check(template: Template, chat: Chat, ending: Ending) -> None:
    """Each kind of turn must show what it answers before its start, and its own words and calls after."""
    always = [chat.tools, *(message for message in chat.messages[:1] if message["role"] == "system")]
    seen, asked_from = set(), 0
    for index, message in enumerate(chat.messages):
        if message["role"] != "assistant" or not index:
            continue
        asked, asked_from = chat.messages[asked_from:index], index + 1
        kind = re.sub(r"\d+", "", repr([index > len(asked), asked, message]))
        if kind in seen:
            continue
        seen.add(kind)
        turn = find_turn(template, chat, index, ending)
        own = turn.text[turn.start : turn.end]
        _require(_markers([always, asked]), turn.text[: turn.start])
        _require(_markers(message.get("tool_calls") or message), own)
        if not set(_markers(own)) <= set(_markers(message)):
            raise _LossError("the chat template puts other turns inside an answer")
        if "{'key':" in own or '{\\"key\\"' in own or "'type': 'text'" in turn.text:
            raise BadRowError("the chat template garbles the arguments of a tool call")


def _markers(value: Any) -> list[str]:
    return [match.group() for match in _MARKER.finditer(repr(value))]


def _require(markers: list[str], text: str) -> None:
    shown = set(_markers(text))
    for marker in markers:
        if marker not in shown:
            raise _LossError("the chat template would drop " + _LOST[_MARKER.findall(marker)[0]])
