"""Turns and tools in any common spelling, brought to the one that chat templates read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_lora._chat.values import BadRowError, is_absent, json_text, kind_of, list_of, object_of, parsed, text_of

Message = dict[str, Any]

MAX_TURNS = 2_000
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class Chat(NamedTuple):
    """Each message has a `role` and text `content`. An assistant's has a `weight` of 1 where it is to be learned."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


def is_known_role(role: object) -> bool:
    return isinstance(role, str) and role.strip().lower() in _ROLES


def read_messages(value: Any, field: str) -> list[Message]:
    turns = list_of(value, f'"{field}"')
    if len(turns) > MAX_TURNS:
        raise BadRowError(f'"{field}" has more than the limit of {MAX_TURNS:,} turns')
    return [_message(turn, f"{field}[{index}]") for index, turn in enumerate(turns)]


def read_tools(value: Any, field: str) -> list[dict[str, Any]] | None:
    tools = []
    for index, item in enumerate(list_of(value, f'"{field}"')):
        where = f'"{field}[{index}]"'
        tool = object_of(parsed(item, where), where)
        function = dict(object_of(tool.get("function", tool), where))
        text_of(function.get("name"), f"the name of {where}")
        if "function" not in tool:
            function.pop("type", None)
        if isinstance(function.get("parameters"), str):
            function["parameters"] = parsed(function["parameters"], f"the parameters of {where}")
        json_text(function, where)
        tools.append({"type": "function", "function": function})
    return tools or None


def _message(value: Any, path: str) -> Message:
    turn = {str(key).strip().lower(): item for key, item in object_of(value, f'"{path}"').items() if item is not None}
    role_key = "from" if "from" in turn and "role" not in turn else "role"
    content_key = next((key for key in ("content", "value", "text", "refusal") if key in turn), "content")
    if role_key not in turn:
        raise BadRowError(f'"{path}" has no "role"')
    speaker = text_of(turn[role_key], f'"{path}.{role_key}"').strip().lower()
    if speaker not in _ROLES:
        raise BadRowError(f'"{path}.{role_key}" is {speaker[:40]!r}, not system, user, assistant or tool')
    role, content, where = _ROLES[speaker], turn.get(content_key), f'"{path}.{content_key}"'

    if speaker in ("function_call", "tool_call"):
        turn["tool_calls"], content = parsed(content, where), None
    if role != "assistant" and content is None:
        raise BadRowError(f"{where} is missing")
    if role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json_text(content, where)
    text, thought = _content(content, where)
    message: Message = {"role": role, "content": text}
    for key in ("name", "tool_call_id"):
        if key in turn:
            message[key] = text_of(str(turn[key]), f'"{path}.{key}"')
    calls = _calls(turn, path)
    if role != "assistant":
        if calls:
            raise BadRowError(f'"{path}" is a {role} turn with tool calls, which only the assistant can make')
        return message

    thought = next((text_of(turn[key], f'"{path}.{key}"') for key in REASONING_FIELDS if turn.get(key)), thought)
    if thought:
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = calls
    weight = turn.get("weight", 1)
    if weight not in (0, 1):
        raise BadRowError(f'"{path}.weight" must be 0 or 1')
    if weight and not calls and not text.strip():
        raise BadRowError(f"{where} is empty, so there is nothing to learn from it")
    message["weight"] = int(weight)
    return message


def _is_parts(content: Any) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, Mapping) and part.get("type") in (*_TEXT_PARTS, "image_url") for part in content)
    )


def _content(content: Any, where: str) -> tuple[str, str]:
    """The text and the reasoning of a turn's content, which may be a list of parts."""
    if not isinstance(content, list | tuple):
        return "" if content is None else text_of(content, where), ""
    text, thought = "", ""
    for item in content:
        part = {"text": item} if isinstance(item, str) else object_of(item, f"a part of {where}")
        kind = part.get("type", "text")
        if kind in _TEXT_PARTS:
            text += text_of(part.get("text", part.get("refusal")), f"the text of a part of {where}")
        elif kind in REASONING_FIELDS:
            thought += text_of(part.get(kind, part.get("text")), f"the reasoning in {where}")
        else:
            raise BadRowError(f"{where} has a part of type {str(kind)[:40]!r}, and only text can be trained on")
    return text, thought


def _calls(turn: Mapping[str, Any], path: str) -> list[dict[str, Any]]:
    key = "tool_calls" if turn.get("tool_calls") else "function_call"
    if not turn.get(key):
        return []
    given = parsed(turn[key], f'"{path}.{key}"')
    calls = []
    for index, item in enumerate([given] if isinstance(given, Mapping) else list_of(given, f'"{path}.{key}"')):
        where = f"{path}.{key}" if isinstance(given, Mapping) else f"{path}.{key}[{index}]"
        call = object_of(item, f'"{where}"')
        function = object_of(call.get("function", call), f'"{where}.function"')
        name = text_of(function.get("name"), f'"{where}.name"')
        if not name.strip():
            raise BadRowError(f'"{where}.name" is empty')
        spelled = next((function[key] for key in ("arguments", "parameters", "args") if key in function), None)
        field = f'"{where}.arguments"'
        arguments = {} if is_absent(spelled) else parsed(spelled, field)
        if not isinstance(arguments, Mapping):
            raise BadRowError(f"{field} is {kind_of(arguments)} once parsed, not an object")
        json_text(arguments, field)
        identity = {} if call.get("id") is None else {"id": text_of(str(call["id"]), f'"{where}.id"')}
        calls.append({**identity, "type": "function", "function": {"name": name, "arguments": dict(arguments)}})
    return calls
