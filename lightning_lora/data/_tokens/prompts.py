"""Telling whether two rows ask the same. Runs store these hashes, so they must not change."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lightning_lora._chat.messages import Message
from lightning_lora.data._formats.row import Content, Tokens, chats_of


class PromptKey(NamedTuple):
    """Of what the user and the tools have said before an answer, ignoring case and spacing."""

    plain: int
    with_system: int  # for data whose system prompts are part of the question, as where they hold a document


def short_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def prompt_keys(content: Content) -> Iterator[PromptKey]:
    """One for each answer that is learned. Plain text has none."""
    if isinstance(content, Tokens):
        yield from (token_key(content.ids[:start]) for start in answer_starts(content))
    for chat in chats_of(content):
        keys = turn_keys(chat.messages)
        yield from (keys[turn] for turn in chat.learned_turns())


def turn_keys(messages: Sequence[Message]) -> list[PromptKey]:
    """For each turn, of what comes before it."""
    speakers = ("user", "tool") if any(message["role"] == "user" for message in messages) else ("system",)
    keys = [PromptKey(0, 0)]
    for message in messages[:-1]:
        plain, with_system = keys[-1]
        if message["role"] in speakers:
            plain = _extended(plain, message)
        if message["role"] in (*speakers, "system"):
            with_system = _extended(with_system, message)
        keys.append(PromptKey(plain, with_system))
    return keys


def token_key(prompt: Sequence[int]) -> PromptKey:
    digest = short_hash(ascii(prompt))
    return PromptKey(digest, digest)


def answer_starts(tokens: Tokens) -> list[int]:
    has_loss = tokens.has_loss
    return [index for index in range(2, len(has_loss)) if has_loss[index] and not has_loss[index - 1]]


def _extended(so_far: int, message: Message) -> int:
    return short_hash(" ".join([str(so_far), *message["content"].casefold().split()]))
