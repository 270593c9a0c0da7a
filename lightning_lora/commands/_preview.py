"""The preview command: the tokens and loss mask that a fit would use, without loading weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import numpy as np

from lightning_lora._chat.tokenizer import decode
from lightning_lora._forward.batch import IGNORE_INDEX
from lightning_lora._hub.source import ModelSource, max_positions
from lightning_lora._objectives.preference.config import preference_kind
from lightning_lora._stored.run_record import History
from lightning_lora._training.model_builder import base_to_use, open_adapter
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._corpus import Corpus
from lightning_lora.data._tokenized import EVENTS


@dataclass(frozen=True)
class PreviewExample:
    row: int  # counted from 0 over all files; a row can give several examples, or none
    place: str
    input_ids: list[int]
    labels: list[int]  # aligned with the ids; -100 where there is no loss
    desirable: bool | None = None  # under a preference objective. Of a pair, this is the chosen answer
    rejected: "PreviewExample | None" = None  # a pair's other answer


class Preview(Sequence[PreviewExample]):
    """The examples of `train` in the order of their rows, held out or not. They are read from the cache on demand."""

    def __init__(self, corpus: Corpus) -> None:
        self._tokenizer = corpus.renderer.encoder.tokenizer
        self._part = next(iter(corpus.parts.values()))
        self.description = corpus.describe()
        # For each event that occurred, such as "cut": the place and the reason of its first 1,000 rows.
        self.affected = {event: self._part.listed(event) for event in EVENTS if self._part.count(event)}

    def __len__(self) -> int:
        return len(self._part.store)

    def __getitem__(self, index: int) -> PreviewExample:  # type: ignore[override]
        store = self._part.store
        row, source, number = (int(store.column(name)[index]) for name in ("row", "source", "number"))
        place, is_preference = self._part.place(source, number), "preference" in self.description
        first, *second = (
            PreviewExample(row, place, ids.tolist(), labels.tolist(), desirable if is_preference else None)
            for ids, labels, desirable in store.answers(index)
        )
        return replace(first, rejected=second[0]) if second else first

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
        return segments

    def histogram(self, bins: int = 10) -> list[tuple[int, int, int]]:
        """For each bin: its shortest length, its longest length and its number of examples."""
        lengths = self._part.store.longest_rows()
        least = int(lengths.min())
        width = (int(lengths.max()) - least) // bins + 1
        counts = np.bincount((lengths - least) // width).tolist()
        return [(least + index * width, least + (index + 1) * width - 1, count) for index, count in enumerate(counts)]


def preview(
    base: str | None,
    train: object,
    *,
    adapter: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    train_on_bytes: bool = False,
    objective: str = "sft",
    **data_arguments: Any,
) -> Preview:
    """Prepare `train` as a fit of `base` would. `data_arguments` are those of InstructionDataModule."""
    data = InstructionDataModule(train, **data_arguments)
    start = None if adapter is None else open_adapter(adapter, trust_remote_code=trust_remote_code)
    name, revision = base_to_use(base, revision, start)
    source = ModelSource(str(name), revision, trust_remote_code)
    config = source.config()
    tokenizer = None
    if data.tokenizer is None:
        tokenizer = (start and start.own_tokenizer()) or source.tokenizer()
    model = SimpleNamespace(
        tokenizer=tokenizer,
        lora_history=start and History(start.data_records),
        train_on_bytes=train_on_bytes,
        preference_kind=preference_kind(objective),
        max_positions=max_positions(config),
        vocab_size=getattr(config.get_text_config(), "vocab_size", None),
    )
    return Preview(data.prepare_for(model))
