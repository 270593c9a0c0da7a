"""The example's rewards. TRL and lightning-lora call them in the same way."""

import re

Chat = list[dict[str, str]]


def uses_the_word(completions: list[Chat], word: list[str], **_: object) -> list[float]:
    """Not in quotes, which would only repeat the prompt."""
    texts = (completion[0]["content"].lower() for completion in completions)
    return [float(bool(re.search(rf'(?<!")\b{one}s?\b', text))) for text, one in zip(texts, word, strict=True)]


def one_short_sentence(completions: list[Chat], **_: object) -> list[float]:
    """Of 5 to 15 words."""
    texts = (completion[0]["content"].strip().strip('"') for completion in completions)
    return [float(bool(re.fullmatch(r"[^.!?:\n]+[.!?]", text)) and 5 <= len(text.split()) <= 15) for text in texts]
