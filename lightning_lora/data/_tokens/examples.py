"""From rendered chats, documents and tokenized rows to examples of at most `max_length` tokens."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lightning_lora._chat.image_processing import ImageProcessing
from lightning_lora._chat.photos import Photo
from lightning_lora._chat.render import Rendering, TrainOn
from lightning_lora._chat.tokenizer import Encoder, Span
from lightning_lora._forward.batch import IGNORE_INDEX
from lightning_lora.data._formats.row import Tokens
from lightning_lora.data._readers.text import TextChunk

_SETTLED = 1000  # tokens before the end of a text, which cutting it there leaves as they are


class Example(NamedTuple):
    ids: list[int]
    spans: list[Span]  # the tokens with loss; empty if truncation left none
    cut: bool = False
    needed_length: int = 0  # to hold its first answer, as far as that was tokenized
    stops: Sequence[int] = ()  # the last token of each whole turn
    photos: Sequence[Photo] = ()

    def coded(self) -> np.ndarray:
        """Each token's id if it has loss, and otherwise the complement of its id."""
        plain = np.array(self.ids, "<i4")
        coded = ~plain
        for start, end in self.spans:
            coded[start:end] = plain[start:end]
        return coded


def ids_and_labels(coded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    coded = np.array(coded, np.int64)
    return np.where(coded < 0, ~coded, coded), np.where(coded < 0, IGNORE_INDEX, coded)


def chat_examples(
    encoder: Encoder, renderings: Sequence[Rendering], max_length: int, train_on: TrainOn
) -> Iterator[Example]:
    """Labels are built before truncation, so a cut answer keeps its loss and gains no stop token."""
    enough = max(8 * max_length, 1 << 16)  # characters; the rest of a huge row need not be tokenized
    encoded = encoder.encode([text[:enough] for text, _ in renderings], [spans for _, spans in renderings])
    for (text, character_spans), (ids, spans) in zip(renderings, encoded, strict=True):
        characters = enough
        while characters < len(text) and len(ids) < max_length + _SETTLED:
            characters *= 2
            [(ids, spans)] = encoder.encode([text[:characters]], [character_spans])
        yield _truncated(ids, spans, max_length, train_on)


def with_whole_photos(example: Example, photos: Sequence[Photo], processing: ImageProcessing | None) -> Example:
    """`photos` are those of its whole chat. It ends before one that `max_length` would cut."""
    if processing is None or not photos:
        return example
    length, kept = processing.whole_within(example.ids, photos)
    spans = [(start, min(end, length)) for start, end in example.spans if start < length]
    return example._replace(ids=example.ids[:length], spans=spans, photos=kept)


def token_example(tokens: Tokens, max_length: int, train_on: TrainOn) -> Example:
    runs = [list(run) for has_loss, run in groupby(range(len(tokens.ids)), tokens.has_loss.__getitem__) if has_loss]
    spans = [(run[0], run[-1] + 1) for run in runs]
    return _truncated(tokens.ids, spans[-1:] if train_on == "last" else spans, max_length, train_on)


def _truncated(ids: list[int], spans: list[Span], max_length: int, train_on: TrainOn) -> Example:
    stops = [ids[end - 1] for start, end in spans if start < end <= max_length]
    needed_length = spans[0][1] if spans else len(ids)
    if train_on == "all":
        spans = [(0, len(ids))]
    cut = any(end > max_length for _, end in spans)
    clipped = [(max(start, 1), min(end, max_length)) for start, end in spans]  # nothing predicts token 0
    kept = [(start, end) for start, end in clipped if start < end]
    return Example(ids[:max_length], kept, cut, needed_length, stops)


class TextWindows:
    """Splits documents so that every token after the first has loss exactly once.

    A window starts with BOS or, if the tokenizer adds none, with the last token of the window before.
    """

    def __init__(self, encoder: Encoder, max_length: int, stops: tuple[str, ...]) -> None:
        """A document that ends with one of `stops`, whitespace aside, gets no EOS."""
        self._encoder, self._stops = encoder, stops
        self._step = max_length - 1
        self._pending: list[int] = []  # the start of a window that the next chunk will fill

    def add(self, chunk: TextChunk) -> Iterator[Example]:
        bos, eos, ids = self._encoder.bos, self._encoder.eos, self._encoder.ids(chunk.text)
        if chunk.first:
            self._pending = [] if bos is None or ids[:1] == [bos] else [bos]
        ids = self._pending + ids
        stop = next((stop for stop in self._stops if chunk.text.rstrip().endswith(stop)), None)
        if stop is not None:
            eos = self._encoder.added.get(stop, eos)
        elif chunk.last and eos is not None and ids[-1:] != [eos]:
            ids.append(eos)
        lead, start = ids[:1], 1
        while len(ids) - start >= self._step or (chunk.last and start < len(ids)):
            window = lead + ids[start : start + self._step]
            start += self._step
            is_end = chunk.last and start >= len(ids)
            yield Example(window, [(1, len(window))], stops=[eos] if is_end and eos is not None else [])
            lead = window[-1:] if bos is None else [bos]
        self._pending = lead + ids[start:]
