"""From rendered chats and plain text to examples no longer than `max_length`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lightning_lora._chat.render import Rendering
from lightning_lora._chat.tokenizer import Encoder, Span
from lightning_lora.data._readers.rows import Passage


class Example(NamedTuple):
    ids: list[int]
    spans: list[Span]  # of tokens to learn; empty where the cut left none
    cut: bool = False
    needs: int = 0  # the length at which its first turn would be whole, as far as it was tokenized
    stops: Sequence[int] = ()  # the last token of each whole turn


def chat_examples(
    encoder: Encoder, renderings: Sequence[Rendering], max_length: int, everything: bool
) -> list[Example]:
    """Labels come first and the cut second, so that a cut answer keeps its loss and gains no stop token."""
    enough = max(32 * max_length, 1 << 16)  # characters; the rest of a huge row need not be tokenized
    encoded = encoder.encode([text[:enough] for text, _ in renderings], [spans for _, spans in renderings])
    examples = []
    for (text, wanted), (ids, spans) in zip(renderings, encoded, strict=True):
        reach = enough
        while reach < len(text) and len(ids) < 2 * max_length:
            reach *= 4
            [(ids, spans)] = encoder.encode([text[:reach]], [wanted])
        stops = [ids[end - 1] for start, end in spans if start < end <= max_length]
        needs = spans[0][1] if spans else len(ids)
        if everything:
            spans = [(0, len(ids))]
        # The first token has nothing before it to be predicted from.
        kept = [(max(start, 1), min(end, max_length)) for start, end in spans]
        cut = any(end > max_length for _, end in spans)
        examples.append(Example(ids[:max_length], [span for span in kept if span[0] < span[1]], cut, needs, stops))
    return examples


class Windows:
    """Splits documents so that every token after the first is learned once.

    Each window starts with the tokenizer's BOS token or, where it adds none, with the last token of the one before.
    """

    def __init__(self, encoder: Encoder, max_length: int) -> None:
        self._bos, self._eos = encoder.bos, encoder.eos
        self._max_length = max_length
        self._held: list[int] = []

    def add(self, passage: Passage, ids: list[int]) -> Iterator[Example]:
        if passage.first:
            self._held = [] if self._bos is None or ids[:1] == [self._bos] else [self._bos]
        ids = self._held + ids
        if passage.last and self._eos is not None and ids[-1:] != [self._eos]:
            ids.append(self._eos)
        step, start = self._max_length - 1, 1
        lead = ids[:1]
        while len(ids) - start >= step or (passage.last and start < len(ids)):
            window = lead + ids[start : start + step]
            start += step
            stops = window[-1:] if passage.last and start >= len(ids) and self._eos is not None else []
            yield Example(window, [(1, len(window))], stops=stops)
            lead = window[-1:] if self._bos is None else [self._bos]
        self._held = lead + ids[start:]
