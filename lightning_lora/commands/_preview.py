"""The preview command: the tokens and loss mask that a fit would use, without loading weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch

from lightning_lora._chat.photos import Photo
from lightning_lora._chat.tokenizer import decode
from lightning_lora._context import DESIRABLE
from lightning_lora._forward.batch import IGNORE_INDEX
from lightning_lora.commands._run_settings import ModuleSettings, split_arguments
from lightning_lora.data._corpus import Corpus
from lightning_lora.data._module import prepare_for
from lightning_lora.data._tokenized import event_wordings


@dataclass(frozen=True)
class PreviewImage:
    path: str
    width: int
    height: int
    tokens: int


@dataclass(frozen=True)
class PreviewExample:
    row: int  # counted from 0 over all files; a row can give several examples, or none
    place: str
    input_ids: list[int]
    labels: list[int]  # aligned with the ids; -100 where there is no loss
    desirable: bool | None = None  # under a preference objective. Of a pair, this is the chosen answer
    rejected: "PreviewExample | None" = None  # a pair's other answer
    images: Sequence[PreviewImage] = ()


class Preview(Sequence[PreviewExample]):
    """The examples of `train` in the order of their rows, held out or not. They are read from the cache on demand."""

    def __init__(self, corpus: Corpus) -> None:
        self._tokenizer = corpus.renderer.encoder.tokenizer
        self._images = corpus.renderer.images
        self._part = next(iter(corpus.parts.values()))
        self.description = corpus.describe()
        self._has_labels = corpus.has_labels
        self._stops = self.description["stop_token_ids"]
        # For each event that occurred, such as "cut": the place and the reason of its first 1,000 rows.
        self.affected = {event: self._part.listed(event) for event in event_wordings() if self._part.count(event)}

    @classmethod
    def of(cls, settings: ModuleSettings) -> "Preview":
        data = settings.data_class(**settings.data)
        with torch.random.fork_rng(devices=[]):
            module = settings.model_class(**settings.model)
        return cls(prepare_for(data, module))

    def __len__(self) -> int:
        return len(self._part.store)

    def __getitem__(self, index: int) -> PreviewExample:  # type: ignore[override]
        store = self._part.store
        row, source, number = (int(store.column(name)[index]) for name in ("row", "source", "number"))
        place = self._part.place(source, number)
        first, *second = (
            PreviewExample(row, place, ids.tolist(), labels.tolist(), extras.get(DESIRABLE), None, self._shown(photos))
            for ids, labels, extras, photos in store.rows(index)
        )
        return replace(first, rejected=second[0]) if second else first

    def _shown(self, photos: Sequence[Photo]) -> tuple[PreviewImage, ...]:
        if self._images is None:
            return ()
        return tuple(
            PreviewImage(one.path, one.width, one.height, self._images.expansion(one).tokens) for one in photos
        )

    def segments(self, example: PreviewExample) -> list[tuple[str, bool]]:
        """The example's text in segments, each with whether it has loss."""
        segments, shown, end = [], "", 0
        for learned, run in groupby(label != IGNORE_INDEX for label in example.labels):
            end += len(list(run))
            # Decoded from the start, since a token's leading space can depend on what is before it.
            text = decode(self._tokenizer, example.input_ids[:end])
            text = text if end == len(example.input_ids) else text.rstrip("\ufffd")
            segments.append((text[len(shown) :], learned))
            shown = text
        if self._images is None or not example.images:
            return segments
        photos = [
            Photo(image.path, f"{at:015x}0", image.width, image.height) for at, image in enumerate(example.images)
        ]
        keyed = self._images.keyed(example.input_ids, photos)
        starts = np.flatnonzero(np.diff(np.array(example.labels) != IGNORE_INDEX)) + 1
        return [
            (self._images.shortened(text, self._images.photos_in(ids)), learned)
            for (text, learned), ids in zip(segments, np.split(keyed, starts), strict=True)
        ]

    def label_counts(self) -> dict[str, int]:
        """The examples with each label, the commonest first. Empty where the answers are no labels."""
        if not self._has_labels:
            return {}
        _, firsts, counts = np.unique(self._part.store.column("answer"), return_index=True, return_counts=True)
        found: Counter[str] = Counter()
        for first, count in zip(firsts.tolist(), counts.tolist(), strict=True):
            learned = [label for label in self[first].labels if label not in (IGNORE_INDEX, *self._stops)]
            found[decode(self._tokenizer, learned).strip()] += count
        return dict(found.most_common())

    def histogram(self, bins: int = 10) -> list[tuple[int, int, int]]:
        """For each bin: its shortest length, its longest length and its number of examples."""
        lengths = self._part.store.column("longest")
        least = int(lengths.min())
        width = (int(lengths.max()) - least) // bins + 1
        counts = np.bincount((lengths - least) // width).tolist()
        return [(least + index * width, least + (index + 1) * width - 1, count) for index, count in enumerate(counts)]


def preview(base: str | None, train: object, **arguments: Any) -> Preview:
    """Prepare `train` as a fit of `base` would. `arguments` are those of LoRAModule and InstructionDataModule."""
    model, data = split_arguments({"base": base, "train": train} | arguments, "preview")
    return Preview.of(ModuleSettings(model=model, data=data))
