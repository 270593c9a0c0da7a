"""Where an assistant turn starts and ends in a template's text.

A turn starts where the prompt that asks for it ends, and ends with its stop token. Both come from comparing renderings
of the chat, never from searching it, so that no text in a row can mislead them.
"""

import re
from typing import NamedTuple

from lightning_lora._chat.messages import Chat, Message
from lightning_lora._chat.template import Template
from lightning_lora._chat.tokenizer import Encoder, common_length
from lightning_lora._chat.values import BadRowError

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_OPEN_TAG = re.compile(r"<[^<>\s]{0,40}\Z")


class Turn(NamedTuple):
    text: str  # the chat up to and with this turn
    start: int
    end: int
    as_prompted: bool  # the text starts with the whole generation prompt


class Ending(NamedTuple):
    """How a template closes an answer."""

    stop: str  # empty where it has no stop token
    trailer: str = ""  # what a finished chat has after the stop token
    borrowed: bool = False  # the stop token is the one that opens the next turn


def find_ending(finished: str, continued: str, after_user: str | None, encoder: Encoder) -> Ending:
    """Compare what follows an answer in a `finished` chat with what follows it where the chat is `continued`.

    `after_user` is what follows a user's turn, for a template that always ends with its generation prompt.
    """
    known = sorted((token for token in encoder.added if token.strip() and token in finished + continued), key=len)
    marker = re.compile("|".join([*map(re.escape, reversed(known)), _TAG]))
    markers = list(marker.finditer(finished))
    if not markers:
        opener = marker.match(continued, len(finished)) if continued.startswith(finished) else None
        return Ending(opener.group(), borrowed=True) if opener else Ending("")
    if after_user is not None:
        shared = len(finished) - common_length(finished[::-1], after_user[::-1])
        markers = markers[: sum(match.start() < shared for match in markers) + 1]
    # Some templates add an end-of-text token to finished chats only. The turn's own is the one that stays.
    lasting = [match for match in markers if match.end() <= common_length(finished, continued)]
    stop = next((match for match in lasting if match.group() == encoder.tokenizer.eos_token), (lasting or markers)[-1])
    return Ending(stop.group(), finished[stop.end() :])


def find_turn(template: Template, chat: Chat, index: int, ending: Ending) -> Turn:
    history, turn = chat.messages[:index], chat.messages[index]
    prompt = template.render(history, chat.tools, prompt=True)
    text = template.render([*history, turn], chat.tools)
    as_prompted = text.startswith(prompt)
    start = len(prompt) if as_prompted else _start_despite(template, chat, index, prompt, text, ending)
    if ending.borrowed:
        text += _next_opener(template, chat, index, ending)
    if ending.trailer and text.endswith(ending.trailer):
        end = len(text) - len(ending.trailer)
    else:
        end = len(text.rstrip()) if ending.stop.strip() else len(text)
    return Turn(text, start, end, as_prompted)


def _start_despite(template: Template, chat: Chat, index: int, prompt: str, text: str, ending: Ending) -> int:
    """Where the turn starts though the finished text lacks some of the prompt, such as an open <think>."""
    history, turn = chat.messages[:index], chat.messages[index]
    other = template.render([*history, _with_other_start(turn)], chat.tools)
    header = prompt[common_length(prompt, template.render(history, chat.tools)) :]
    start = min(common_length(prompt, text), common_length(prompt, other))
    reopened = not header and (ending.stop + ending.trailer).endswith(prompt[start:])  # it carries on a closed turn
    if start < len(prompt) - len(header) and not reopened:
        # The earlier turns changed too, so find the header again: the last one before the turn's own words.
        start = text.rfind(header, 0, common_length(text, other)) if header.strip() and text != other else -1
        if start < 0:
            raise BadRowError("the chat template rewrites the prompt once it is answered, so the answer has no start")
        return start + len(header)
    half_tag = _OPEN_TAG.search(text, max(0, start - 41), start)
    return half_tag.start() if half_tag else start


def _with_other_start(turn: Message) -> Message:
    """The same turn with words that cannot be taken for the prompt's by chance."""
    return turn | {"content": "\u2603"} if turn["content"] else turn


def _next_opener(template: Template, chat: Chat, index: int, ending: Ending) -> str:
    """The token at which a model with no end-of-turn token stops: the user's marker or, after a call, the tool's."""
    if "tool_calls" not in chat.messages[index]:
        return ending.stop
    result = {"role": "tool", "content": "\u2603"}
    before = template.render(chat.messages[: index + 1], chat.tools)
    after = template.render([*chat.messages[: index + 1], result], chat.tools)
    opener = re.compile(_TAG).match(after, len(before)) if after.startswith(before) else None
    if opener is None:
        raise BadRowError("the chat template has no token that ends a tool call")
    return opener.group()
