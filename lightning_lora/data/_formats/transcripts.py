"""Conversations that are written as one text, with "Human:" and "Assistant:" before the turns."""

import re

from lightning_lora._chat.messages import Message, assistant_turn, user_turn

_OPENING = re.compile(r"\s*(?:System:.*?\n)?Human:.*\nAssistant:", re.DOTALL)


def is_transcript(text: object) -> bool:
    return isinstance(text, str) and _OPENING.match(text) is not None


def transcript_turns(text: str) -> list[Message]:
    """Where blank lines part the turns, a speaker's name after a single line break is part of a turn."""
    text = text.replace("\r\n", "\n").strip()
    gap = "\n\n" if "\n\nAssistant:" in text else "\n"
    system, *parts = re.split(f"(?:^|{gap})(Human|Assistant):", text)
    turns = [{"role": "system", "content": system.removeprefix("System:").strip()}] if system else []
    for speaker, said in zip(parts[::2], parts[1::2], strict=True):
        turns.append((user_turn if speaker == "Human" else assistant_turn)(said.strip()))
    return turns
