"""Where a template takes an answer's reasoning from, and writing it in where the template leaves it out."""

import re
from contextlib import suppress

from lightning_lora._chat.messages import REASONING_FIELDS, Message, user_turn
from lightning_lora._chat.rewrites import apply_rewrites, candidate_rewrites
from lightning_lora._chat.template import Template
from lightning_lora._chat.values import BadRowError

OPENING, CLOSING = "<think>", "</think>"
_THOUGHT = "zqthoughtqz"
_OPEN_TAG = re.compile(r"<([\w:]*think\w*)>\s*\Z")
_CLOSED = re.compile(r"</[\w:]*think\w*>\s*\Z")


def reasoning_field(template: Template) -> str | None:
    """The key of an assistant's turn whose text the template shows."""
    for key in (key for key in REASONING_FIELDS if key in template.text):
        chat: list[Message] = [user_turn("-"), {"role": "assistant", "content": "-", key: _THOUGHT}]
        for rewrites in candidate_rewrites(chat):
            with suppress(BadRowError):
                if _THOUGHT in template.render(apply_rewrites(chat, rewrites), None):
                    return key
    return None


def split_thought(text: str) -> tuple[str, str]:
    """A <think> block with which a text begins, and the rest."""
    thought, closing, rest = text.partition(CLOSING)
    if not closing or not text.lstrip().startswith(OPENING):
        return "", text
    return thought.lstrip().removeprefix(OPENING).strip(), rest.lstrip("\n")


def with_reasoning_in(key: str | None, turn: Message) -> Message:
    """Reasoning in the text moves to `reasoning_content`, and is under the template's own `key` too."""
    if key is None or turn["role"] != "assistant":
        return turn
    thought, rest = split_thought(turn["content"])
    if not (thought := "\n\n".join(filter(None, (turn.get("reasoning_content"), thought)))):
        return turn | {"content": rest}
    return turn | {"content": rest, "reasoning_content": thought, key: thought}


def open_tag(prompt: str) -> str | None:
    """The closing tag that a prompt waits for, if it has opened the reasoning."""
    return f"</{match[1]}>" if (match := _OPEN_TAG.search(prompt[-40:])) else None


def closes_reasoning(prompt: str) -> bool:
    return _CLOSED.search(prompt[-40:]) is not None


def thinking_first(prompt: str, thought: str, answer: str) -> str:
    """What the model writes after the prompt, for an `answer` that has no place for reasoning."""
    closing = open_tag(prompt)
    opening = f"{OPENING}\n" if closing is None else ""
    return f"{opening}{thought}\n{closing or CLOSING}\n\n{answer.lstrip()}"
