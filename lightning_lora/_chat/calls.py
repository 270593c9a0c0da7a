"""Bringing a chat's reasoning, calls and results to the form in which a server passes them to a template."""

import json
import re
from itertools import groupby

from lightning_lora._chat.messages import Chat, Message, read_call
from lightning_lora._chat.rewrites import as_one_turn
from lightning_lora._chat.values import BadRowError
from lightning_lora._system.types import Json

_PLAIN_KEYS = {"role", "content", "weight"}
CALL_TAG, RESULT_TAG = "tool_call", "tool_response"  # as Hermes writes them into a turn's text


def standard_chat(chat: Chat) -> Chat:
    if not chat.tools and all(turn.keys() <= _PLAIN_KEYS and turn["role"] != "tool" for turn in chat.messages):
        return chat
    messages, tools = _without_tools(chat)
    describes_tags = any(turn["role"] == "system" and f"<{CALL_TAG}>" in turn["content"] for turn in messages)
    if not describes_tags and (tools or any(turn["role"] == "tool" for turn in messages)):
        messages = untagged_results(list(map(_untagged_calls, messages)))
    return chat._replace(messages=_results_in_order(_whole_answers(messages)), tools=tools)


def untagged_results(messages: list[Message]) -> list[Message]:
    """A turn for each result that a tool's turn holds between tags."""
    found: list[Message] = []
    for turn in messages:
        outside, results = _between_tags(RESULT_TAG, turn["content"] if turn["role"] == "tool" else "")
        found += [turn | {"content": result} for result in results] if results and not outside else [turn]
    return found


def _without_tools(chat: Chat) -> tuple[list[Message], list[Json] | None]:
    """A turn may hold the tools, as the system's does for GLM-4."""
    tools = list(chat.tools or ())
    for turn in chat.messages:
        tools += [tool for tool in turn.get("tools", ()) if tool not in tools]
    kept = (turn for turn in chat.messages if turn["content"] or turn["role"] != "system" or "tools" not in turn)
    return [{key: value for key, value in turn.items() if key != "tools"} for turn in kept], tools or None


def _between_tags(tag: str, text: str) -> tuple[str, list[str]]:
    """The text outside the tags, and each text inside them."""
    parts = re.split(f"</?{tag}>", text)
    if re.findall(f"<(/?){tag}>", text) != ["", "/"] * (len(parts) // 2):
        return text, []
    return "".join(parts[::2]).strip(), [part.strip() for part in parts[1::2]]


def _untagged_calls(turn: Message) -> Message:
    if turn["role"] != "assistant" or "tool_calls" in turn:
        return turn
    thought, closing, answer = turn["content"].rpartition("</think>")
    outside, calls = _between_tags(CALL_TAG, answer)
    if not calls or not all(call.startswith("{") for call in calls):
        return turn
    try:
        parsed = [read_call(json.loads(call, strict=False), CALL_TAG) for call in calls]
    except (ValueError, RecursionError):
        raise BadRowError(f"an answer has a <{CALL_TAG}> that is not valid JSON") from None
    gap = "\n\n" if closing and outside else ""
    return turn | {"content": thought + closing + gap + outside, "tool_calls": parsed}


def _whole_answers(messages: list[Message]) -> list[Message]:
    """An answer's reasoning, its text and each of its calls may be turns of their own."""
    joined: list[Message] = []
    for turn in messages:
        last = joined[-1] if joined else {}
        is_open = _is_only_reasoning(last) or "tool_calls" in turn
        if not (is_open and last.get("role") == turn["role"] == "assistant"):
            joined.append(turn)
            continue
        if last["weight"] != turn["weight"]:
            raise BadRowError("one part of an answer is to be learned and another is not, but a turn is learned whole")
        joined[-1] = as_one_turn(last, turn)
    if any(_is_only_reasoning(turn) and turn["weight"] for turn in joined):
        raise BadRowError("an assistant turn has reasoning, and neither an answer nor a call follows it")
    return joined


def _is_only_reasoning(turn: Message) -> bool:
    return "reasoning_content" in turn and not turn["content"].strip() and "tool_calls" not in turn


def _results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so a model pairs results with calls by their order."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda turn: turn["role"] == "tool"):
        turns = list(group)
        if is_result and ordered and "tool_calls" in ordered[-1]:
            ordered[-1] = asked = _without_shared_ids(ordered[-1])
            turns = _paired(asked["tool_calls"], turns)
        ordered += turns
    return ordered


def _without_shared_ids(turn: Message) -> Message:
    calls = turn["tool_calls"]
    if len({call.get("id") for call in calls} - {None}) == len(calls):
        return turn
    return turn | {"tool_calls": [{key: value for key, value in call.items() if key != "id"} for call in calls]}


def _paired(calls: list[Json], results: list[Message]) -> list[Message]:
    """By id, or else by the function's name, or else as they are."""
    if len(results) > len(calls):
        if len(calls) == 1:
            return results
        raise BadRowError(f"{len(calls)} tool calls have {len(results)} results, which cannot be paired with them")
    waiting, answers = list(range(len(calls))), {}
    for result in sorted(results, key=lambda result: ("tool_call_id" not in result, "name" not in result)):
        index = _call_of(result, calls, waiting)
        waiting.remove(index)
        plain = {key: value for key, value in result.items() if key != "tool_call_id"}
        answers[index] = plain | {"tool_call_id": calls[index]["id"]} if "id" in calls[index] else plain
    if max(answers) >= len(answers):
        raise BadRowError("a tool call has no result and a later one has, so the model would pair them wrongly")
    return [answers[index] for index in sorted(answers)]


def _call_of(result: Message, calls: list[Json], waiting: list[int]) -> int:
    if len(calls) > 1 and "id" in calls[0] and (identity := result.get("tool_call_id")):
        if (index := next((index for index in waiting if calls[index]["id"] == identity), None)) is None:
            raise BadRowError(f"a tool's result has the id {identity[:40]!r}, which no unanswered call before it has")
        return index
    return next((index for index in waiting if calls[index]["function"]["name"] == result.get("name")), waiting[0])
