"""Where an assistant turn starts and ends in a template's text.

A turn starts after the generation prompt and ends with its stop token. Both positions come from
comparing renderings, not from searching for markers, so a row's text cannot mislead them.
"""

import re
from typing import NamedTuple

from lightning_lora._chat.messages import REASONING_FIELDS, Chat, Message
from lightning_lora._chat.reasoning import CLOSING, closes_reasoning, open_tag, split_thought, thinking_first
from lightning_lora._chat.template import Template, other_template
from lightning_lora._chat.tokenizer import Encoder, common_length
from lightning_lora._chat.values import BadRowError
from lightning_lora._system.spelling import setting

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_UNCLOSED_TAG = re.compile(r"<[^<>\s]{0,40}\Z")
_UNLIKELY_TEXT = "\u2603"  # cannot match the generation prompt by chance


class Turn(NamedTuple):
    text: str  # the prompt that a server would send, and then this turn
    start: int
    end: int


class Ending(NamedTuple):
    """How a template ends an answer."""

    stop: str  # empty where it has no stop token
    trailer: str = ""  # what a finished chat has after the stop token
    opens_next_turn: bool = False  # the stop token is the next speaker's marker, as in GLM


def find_ending(finished: str, continued: str, after_user: str | None, encoder: Encoder) -> Ending:
    """Compare the text after an answer in a `finished` chat and in a `continued` one.

    `after_user` is the text after a user turn, if the template always adds its generation prompt.
    """
    known = sorted((token for token in encoder.added if token.strip() and token in finished + continued), key=len)
    marker = re.compile("|".join([*map(re.escape, reversed(known)), _TAG]))
    if not (markers := list(marker.finditer(finished))):
        opener = marker.match(continued, len(finished)) if continued.startswith(finished) else None
        return Ending(opener.group(), opens_next_turn=True) if opener else Ending("")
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
    start, lacking = len(prompt), ""
    if not text.startswith(prompt):
        start, lacking = _find_start(template, chat, index, prompt, text, ending)
    answer = _with_reasoning(template, turn, prompt, lacking, text[start:])
    text = prompt + answer + (_next_opener(template, chat, index, ending) if ending.opens_next_turn else "")
    return Turn(text, len(prompt), end_of_turn(text, ending))


def text_of_turn(turn: Message) -> str:
    content = turn["content"] or ""
    return content if isinstance(content, str) else content[0]["text"]


def _with_reasoning(template: Template, turn: Message, prompt: str, lacking: str, answer: str) -> str:
    """`lacking` is the end of the prompt that the finished chat does not have before its `answer`."""
    thought = turn.get("reasoning_content") or split_thought(text_of_turn(turn))[0]
    is_shown = _shows(answer, thought, turn)
    if (closing := open_tag(prompt)) is not None:
        if is_shown and closing in answer:
            return answer
        return thinking_first(prompt, thought, answer.removeprefix(closing))
    if thought and (lacking.strip() or closes_reasoning(prompt)):
        raise BadRowError(
            "it has reasoning, and the chat template's prompt tells the model to answer without",
            f"Turn thinking on, as with {setting('data.chat_template_kwargs', {'enable_thinking': True})}",
        )
    if is_shown:
        return answer
    has_other_tags = "reasoning_content" in template.text and CLOSING not in template.text
    is_bare_call = "tool_calls" in turn and answer.lstrip().startswith("{")  # servers look for it at the very start
    if has_other_tags or is_bare_call:
        raise BadRowError("the chat template would drop the reasoning of an answer", other_template())
    return thinking_first(prompt, thought, answer)


def _shows(answer: str, thought: str, turn: Message) -> bool:
    """A short thought may be in the answer's own text too."""
    if not thought.strip():
        return True
    packed, own = "".join(thought.split()), "".join(split_thought(text_of_turn(turn))[1].split())
    calls = "".join(repr([call["function"] for call in turn.get("tool_calls", ())]).split())
    return "".join(answer.split()).count(packed) > own.count(packed) + (packed in calls)


def end_of_turn(text: str, ending: Ending) -> int:
    """Where the answer ends that a chat's text finishes with."""
    if ending.trailer and text.endswith(ending.trailer):
        return len(text) - len(ending.trailer)
    return len(text.rstrip()) if ending.stop.strip() else len(text)


def _find_start(template: Template, chat: Chat, index: int, prompt: str, text: str, ending: Ending) -> tuple[int, str]:
    """Where the turn starts if the text does not begin with the prompt, and the end of the prompt that it lacks."""
    history, turn = chat.messages[:index], chat.messages[index]
    other = template.render([*history, _reworded(turn)], chat.tools)
    header = prompt[common_length(prompt, template.render(history, chat.tools)) :]
    start = min(common_length(prompt, text), common_length(prompt, other))
    reopened = not header and (ending.stop + ending.trailer).endswith(prompt[start:])  # continues a closed turn
    if start < len(prompt) - len(header) and not reopened:
        # The earlier turns changed too, so find the header again: the last one before the answer.
        start = text.rfind(header, 0, common_length(text, other)) if header.strip() and text != other else -1
        if start < 0:
            raise BadRowError("the chat template rewrites the prompt once it is answered, so the answer has no start")
        return start + len(header), ""
    half_tag = _UNCLOSED_TAG.search(text, max(0, start - 41), start)
    start = half_tag.start() if half_tag else start
    return start, "" if reopened else prompt[start:]


def _reworded(turn: Message) -> Message:
    """A turn of the same shape that differs from its first word on."""
    changed = turn | {key: _UNLIKELY_TEXT for key in ("content", *REASONING_FIELDS) if turn.get(key)}
    if "tool_calls" in turn:
        first, *others = turn["tool_calls"]
        changed["tool_calls"] = [first | {"function": first["function"] | {"name": _UNLIKELY_TEXT}}, *others]
    return changed


def _next_opener(template: Template, chat: Chat, index: int, ending: Ending) -> str:
    """Where a model with no end-of-turn token stops: the user's marker or, after a call, the tool's."""
    if "tool_calls" not in chat.messages[index]:
        return ending.stop
    result = {"role": "tool", "content": _UNLIKELY_TEXT}
    before = template.render(chat.messages[: index + 1], chat.tools)
    after = template.render([*chat.messages[: index + 1], result], chat.tools)
    opener = re.compile(_TAG).match(after, len(before)) if after.startswith(before) else None
    if opener is None:
        raise BadRowError("the chat template has no token that ends a tool call")
    return opener.group()
