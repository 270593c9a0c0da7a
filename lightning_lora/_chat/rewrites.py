"""The ways in which templates differ in what they take, and how a chat is put to each."""

import itertools
import json
from collections.abc import Callable, Iterator

from lightning_lora._chat.messages import Chat, Message
from lightning_lora._chat.values import BadRowError

Change = Callable[[list[Message]], list[Message]]
Dialect = tuple[Change, ...]


def in_dialect(chat: Chat, dialect: Dialect) -> Chat:
    messages = chat.messages
    for change in dialect:
        messages = change(messages)
    return Chat(messages, chat.tools)


def dialects_for(chat: Chat) -> Iterator[Dialect]:
    """Every combination of the changes that bear on this chat, the fewest first."""
    roles = [message["role"] for message in chat.messages]
    changes: list[Change] = [fold_system] if "system" in roles else []
    if any(first == second != "tool" for first, second in itertools.pairwise(roles)):
        changes.append(join_turns)
    if any("tool_calls" in message for message in chat.messages):
        changes += [_nine_character_ids, _arguments_as_text, _calls_without_content]
    changes.append(_content_as_parts)
    for count in range(len(changes) + 1):
        yield from sorted(itertools.combinations(changes, count), key=lambda dialect: fold_system in dialect)


def fold_system(messages: list[Message]) -> list[Message]:
    """Put each system turn at the head of the next user turn."""
    folded, waiting = [], []
    for message in messages:
        if message["role"] == "system":
            waiting += [message["content"]] if message["content"] else []
        elif message["role"] == "user":
            folded.append(message | {"content": "\n\n".join([*waiting, message["content"]])})
            waiting = []
        else:
            folded.append(message)
    if waiting:
        raise BadRowError("the chat template has no place for a system turn that no user turn follows")
    return folded


def join_turns(messages: list[Message]) -> list[Message]:
    """Make one turn of neighbours that have the same speaker and weight."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else {}
        if message["role"] == "tool" or any(last.get(key) != message.get(key) for key in ("role", "weight")):
            joined.append(message)
            continue
        joined[-1] = last | message
        for key in {"content", "reasoning_content"} & joined[-1].keys():
            joined[-1][key] = "\n\n".join(filter(None, (last.get(key), message.get(key))))
        if "tool_calls" in joined[-1]:
            joined[-1]["tool_calls"] = last.get("tool_calls", []) + message.get("tool_calls", [])
    return joined


def _nine_character_ids(messages: list[Message]) -> list[Message]:
    """Number the calls, for templates that need an id on each, or one of exactly nine letters and digits."""
    numbers = (f"call{number:05}" for number in itertools.count(1))
    changed, unanswered = [], []
    for message in messages:
        if "tool_calls" in message:
            calls = [call | {"id": next(numbers)} for call in message["tool_calls"]]
            unanswered = [(old.get("id"), new) for old, new in zip(message["tool_calls"], calls, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            ids = [old for old, _ in unanswered]
            _, call = unanswered.pop(
                ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in ids else 0
            )
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        changed.append(message)
    return changed


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    def spelled(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        message | {"tool_calls": list(map(spelled, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def _calls_without_content(messages: list[Message]) -> list[Message]:
    return [
        message | {"content": message["content"] or None} if "tool_calls" in message else message
        for message in messages
    ]


def _content_as_parts(messages: list[Message]) -> list[Message]:
    return [
        message if message["content"] is None else message | {"content": [{"type": "text", "text": message["content"]}]}
        for message in messages
    ]
