"""Rewrites of a chat's messages, for templates that refuse or drop them as they are."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence

from lightning_lora._chat.image_turns import PHOTOS
from lightning_lora._chat.messages import Message
from lightning_lora._chat.values import BadRowError

Rewrite = Callable[[list[Message]], list[Message]]


def apply_rewrites(messages: list[Message], rewrites: Sequence[Rewrite]) -> list[Message]:
    for rewrite in rewrites:
        messages = rewrite(messages)
    return messages


def candidate_rewrites(messages: list[Message]) -> Iterator[Sequence[Rewrite]]:
    """Every combination of the rewrites that apply to these messages, the smallest first."""
    roles = [message["role"] for message in messages]
    rewrites: list[Rewrite] = [fold_system] if "system" in roles else []
    if any(first == second != "tool" for first, second in itertools.pairwise(roles)):
        rewrites.append(join_turns)
    if any("tool_calls" in message for message in messages):
        rewrites += [_number_calls, _arguments_as_text, _calls_without_content]
    rewrites.append(_content_as_parts)
    for count in range(len(rewrites) + 1):
        yield from sorted(itertools.combinations(rewrites, count), key=lambda chosen: fold_system in chosen)


def fold_system(messages: list[Message]) -> list[Message]:
    """Put each system turn at the start of the next user turn."""
    folded, waiting = [], list[str]()
    for message in messages:
        if message["role"] == "user":
            folded.append(message | {"content": "\n\n".join([*waiting, message["content"]])})
            waiting = []
        elif message["role"] != "system":
            folded.append(message)
        elif message["content"]:
            waiting.append(message["content"])
    if waiting:
        raise BadRowError("the chat template has no place for a system turn that no user turn follows")
    return folded


def join_turns(messages: list[Message]) -> list[Message]:
    """Merge consecutive turns that have the same role and weight."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else {}
        if message["role"] == "tool" or any(last.get(key) != message.get(key) for key in ("role", "weight")):
            joined.append(message)
            continue
        joined[-1] = as_one_turn(last, message)
    return joined


def as_one_turn(first: Message, second: Message) -> Message:
    merged = first | second
    for key in {"content", "reasoning_content"} & merged.keys():
        merged[key] = "\n\n".join(filter(None, (first.get(key), second.get(key))))
    for key in {"tool_calls", PHOTOS} & merged.keys():
        merged[key] = first.get(key, []) + second.get(key, [])
    return merged


def _number_calls(messages: list[Message]) -> list[Message]:
    """Some templates need an id on each call, and Mistral's must have nine letters and digits."""
    new_ids = (f"call{number:05}" for number in itertools.count(1))
    changed, unanswered = [], []
    for message in messages:
        if "tool_calls" in message:
            calls = [call | {"id": next(new_ids)} for call in message["tool_calls"]]
            unanswered = [(old.get("id"), new) for old, new in zip(message["tool_calls"], calls, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            old_ids, answered = [old for old, _ in unanswered], message.get("tool_call_id")
            _, call = unanswered.pop(old_ids.index(answered) if answered in old_ids else 0)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        changed.append(message)
    return changed


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    def as_text(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        turn | {"tool_calls": list(map(as_text, turn["tool_calls"]))} if "tool_calls" in turn else turn
        for turn in messages
    ]


def _calls_without_content(messages: list[Message]) -> list[Message]:
    return [turn | {"content": turn["content"] or None} if "tool_calls" in turn else turn for turn in messages]


def _content_as_parts(messages: list[Message]) -> list[Message]:
    return [
        turn if turn["content"] is None else turn | {"content": [{"type": "text", "text": turn["content"]}]}
        for turn in messages
    ]
