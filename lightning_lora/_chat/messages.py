"""Normalizing messages and tools from the common schemas to the one that chat templates read."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from lightning_lora._chat.image_turns import IMAGE_PARTS, PHOTOS, SLOT, SOURCE_KEYS, source_of
from lightning_lora._chat.schemas import with_schema
from lightning_lora._chat.values import BadRowError, is_empty, json_text, kind_of, list_of, object_of, parsed, text_of
from lightning_lora._system.types import Json

Message: TypeAlias = Json

MAX_TURNS = 2_000
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
ARGUMENT_KEYS = ("arguments", "parameters", "args")
_CAMEL_CASE = {
    key.replace("_", ""): key for key in ("tool_calls", "tool_call_id", "function_call", "reasoning_content")
}
_QUOTE = "[\"']"


class Chat(NamedTuple):
    """Each message has a `role` and text `content`. An assistant's also has a `weight`: 1 for loss, or 0."""

    messages: list[Message]
    tools: list[Json] | None = None
    arguments: Json | None = None  # for the template, over those of the run

    def learned_turns(self) -> list[int]:
        """The indices of the answers with loss. A first turn has no prompt, so it is never one."""
        return [index for index, message in enumerate(self.messages) if index and message.get("weight")]


def user_turn(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant_turn(text: str) -> Message:
    return {"role": "assistant", "content": text, "weight": 1}


def read_messages(value: object, field: str) -> list[Message]:
    turns = list_of(value, f'"{field}"')
    if len(turns) > MAX_TURNS:
        raise BadRowError(f'"{field}" has more than the limit of {MAX_TURNS:,} turns')
    return [_message(turn, f"{field}[{index}]") for index, turn in enumerate(turns)]


def read_tools(value: object, field: str) -> list[Json] | None:
    tools = []
    for index, item in enumerate(list_of(value, f'"{field}"')):
        where = f'"{field}[{index}]"'
        tool = object_of(parsed(item, where), where)
        function = object_of(tool.get("function", tool), where)
        text_of(function.get("name"), f"the name of {where}")
        if "function" not in tool:
            function.pop("type", None)
        function = with_schema(function, where)
        json_text(function, where)  # raises if a template could not print it
        tools.append({"type": "function", "function": function})
    return tools or None


def shows_tools(messages: Sequence[Message], tools: Sequence[Json] | None) -> bool:
    """Whether the system prompt holds the schema of each tool already, in JSON or as Python prints it."""
    if not tools or not messages or messages[0]["role"] != "system":
        return False
    system = messages[0]["content"]

    def is_shown(function: Json) -> bool:
        parameters = function.get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
        keys = [*function.keys() & {"description", "parameters"}, *(properties if isinstance(properties, dict) else ())]
        patterns = [f"name{_QUOTE}: *{_QUOTE}{re.escape(function['name'])}", *(re.escape(str(key)) for key in keys)]
        return all(re.search(f"{_QUOTE}{pattern}{_QUOTE}", system) for pattern in patterns)

    return all(is_shown(tool["function"]) for tool in tools)


def _message(value: object, path: str) -> Message:
    turn = {str(key).strip().lower(): item for key, item in object_of(value, f'"{path}"').items() if item is not None}
    turn |= {_CAMEL_CASE[key]: turn[key] for key in _CAMEL_CASE.keys() & turn.keys()}
    role_key = "from" if "from" in turn and "role" not in turn else "role"
    content_key = next((key for key in ("content", "value", "text", "refusal") if key in turn), "content")
    if role_key not in turn:
        raise BadRowError(f'"{path}" has no "role"')
    speaker = text_of(turn[role_key], f'"{path}.{role_key}"').strip().lower()
    if speaker not in ROLES:
        raise BadRowError(f'"{path}.{role_key}" is {speaker[:40]!r}, not system, user, assistant or tool')
    role, content, where = ROLES[speaker], turn.get(content_key), f'"{path}.{content_key}"'

    if speaker in ("function_call", "tool_call"):
        turn["tool_calls"], content = parsed(content, where), None
    if role != "assistant" and content is None:
        raise BadRowError(f"{where} is missing")
    if role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json_text(content, where)
    text, thought, images = _content(content, where)
    message: Message = {"role": role, "content": text}
    if images:
        message[PHOTOS] = images
    for key in ("name", "tool_call_id"):
        if key in turn:
            message[key] = text_of(str(turn[key]), f'"{path}.{key}"')
    for key in ("tools", "functions"):
        if turn.get(key):
            message["tools"] = read_tools(turn[key], f"{path}.{key}")
    if role == "assistant" and (function := _recipient(turn)):
        turn["tool_calls"], message["content"] = [{"name": function, "arguments": text}], ""
    elif role == "assistant" and turn.get("channel") == "analysis":
        thought, message["content"] = text, ""
    calls = _calls(turn, path)
    if role != "assistant":
        if calls:
            raise BadRowError(f'"{path}" is a {role} turn with tool calls, which only the assistant can make')
        return message

    if reasoning_key := next((key for key in REASONING_FIELDS if turn.get(key)), None):
        thought = text_of(turn[reasoning_key], f'"{path}.{reasoning_key}"')
    if thought:
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = calls
    weight = turn.get("weight", 1)
    if weight not in (0, 1):
        raise BadRowError(f'"{path}.weight" must be 0 or 1')
    if weight and not (calls or text.strip() or thought):
        raise BadRowError(f"{where} is empty, so there is nothing to learn from it")
    message["weight"] = int(weight)
    return message


def _recipient(turn: Json) -> str | None:
    """The function that a turn in gpt-oss's own form is addressed to."""
    recipient = turn.get("recipient")
    is_function = isinstance(recipient, str) and recipient not in ("", "all", "user") and not turn.get("tool_calls")
    return str(recipient).removeprefix("functions.") if is_function else None


def _is_parts(content: object) -> bool:
    parts = content if isinstance(content, list) and content else [None]
    return all(isinstance(part, Mapping) and _is_part(part) for part in parts)


def _is_part(part: Mapping[str, object]) -> bool:
    """As opposed to a tool's own result that has a `type`."""
    is_image = part.get("type") in IMAGE_PARTS and part.keys() <= {"type", *SOURCE_KEYS}
    return is_image or part.get("type") in (*TEXT_PARTS, "image_url")


def _content(content: object, where: str) -> tuple[str, str, list[object]]:
    """The text, the reasoning and the unread images of a turn's content, which may be a list of parts."""
    if not isinstance(content, list | tuple):
        return "" if content is None else text_of(content, where), "", []
    text, thought = "", ""
    images = []
    for item in content:
        part = {"text": item} if isinstance(item, str) else object_of(item, f"a part of {where}")
        kind = part.get("type", "text")
        if kind in TEXT_PARTS:
            text += text_of(part.get("text", part.get("refusal")), f"the text of a part of {where}")
        elif kind in REASONING_FIELDS:
            thought += text_of(part.get(kind, part.get("text")), f"the reasoning in {where}")
        elif kind in IMAGE_PARTS:
            text += SLOT
            images.append(source_of(part))
        else:
            raise BadRowError(f"{where} has a part of type {str(kind)[:40]!r}, which is neither text nor an image")
    return text, thought, images


def _calls(turn: Json, path: str) -> list[Json]:
    key = "tool_calls" if turn.get("tool_calls") else "function_call"
    if not turn.get(key):
        return []
    path = f"{path}.{key}"
    calls = parsed(turn[key], f'"{path}"')
    if isinstance(calls, Mapping):
        return [read_call(calls, path)]
    return [read_call(call, f"{path}[{index}]") for index, call in enumerate(list_of(calls, f'"{path}"'))]


def is_call(value: object) -> bool:
    function = value.get("function", value) if isinstance(value, Mapping) else None
    return isinstance(function, Mapping) and "name" in function and not function.keys().isdisjoint(ARGUMENT_KEYS)


def read_call(value: object, path: str) -> Json:
    call = object_of(value, f'"{path}"')
    function = object_of(call.get("function", call), f'"{path}.function"')
    name = text_of(function.get("name"), f'"{path}.name"')
    if not name.strip():
        raise BadRowError(f'"{path}.name" is empty')
    given = next((function[key] for key in ARGUMENT_KEYS if key in function), None)
    where = f'"{path}.arguments"'
    arguments = {} if is_empty(given) else parsed(given, where)
    if not isinstance(arguments, Mapping):
        raise BadRowError(f"{where} is {kind_of(arguments)} once parsed, not an object")
    json_text(arguments, where)  # raises if a template could not print it
    identity = {} if call.get("id") is None else {"id": text_of(str(call["id"]), f'"{path}.id"')}
    return {**identity, "type": "function", "function": {"name": name, "arguments": dict(arguments)}}
