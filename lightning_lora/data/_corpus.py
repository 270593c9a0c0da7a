"""A run's examples, on both sides of the split."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_lora._chat.template import Template
from lightning_lora._chat.tokenizer import Encoder
from lightning_lora.data._tokens.build import Settings
from lightning_lora.data._tokens.store import Store
from lightning_lora.data._tokens.tokenized import EVENTS, Prepared


@dataclass
class Corpus:
    encoder: Encoder
    on_bytes: bool
    template: Template
    settings: Settings
    vocabulary: str  # a digest
    parts: dict[str, Prepared]  # by argument: "train", "val" or both
    train: Store | None
    val: Store | None

    def describe(self) -> dict[str, Any]:
        parts = list(self.parts.values())
        reports, events = [part.store.report for part in parts], [part.events() for part in parts]
        formats = sum((Counter(report["formats"]) for report in reports), Counter())
        measured = self.train or parts[0].store
        lengths = measured.column("length")
        return {
            "format": ", ".join(name for name, _ in formats.most_common()),
            "files": [{"name": source.name, "kind": source.kind} for part in parts for source in part.sources.found],
            "unused_columns": list(dict.fromkeys(name for report in reports for name in report["unused_columns"])),
            "rows": sum(report["rows"] for report in reports),
            "train_examples": len(self.train or ()),
            "val_examples": len(self.val or ()),
            "tokens": int(lengths.sum(dtype=np.int64)),
            "supervised_tokens": int(measured.column("supervised").sum(dtype=np.int64)),
            "longest": max(int(part.store.column("length").max()) for part in parts),
            "median_length": int(np.median(lengths)),
            "max_length": self.settings.max_length,
            "train_on": self.settings.train_on,
            **{event: sum(found[event][0] for found in events) for event in EVENTS},
            "chat_template": self.template.name,
            "chat_template_kwargs": dict(self.template.arguments),
            "template_date": self.template.date,
            "stop_token_ids": sorted({token for report in reports for token in report["stop_token_ids"]}),
        }

    def warnings(self) -> Iterator[str]:
        for part in self.parts.values():
            yield from part.warnings(self.encoder)
        for name in self.template.arguments:
            if not re.search(rf"\b{re.escape(name)}\b", self.template.text):
                yield f"chat_template_kwargs sets {name!r}, which the chat template never reads."
        if (
            self.train
            and self.val
            and (shared := np.isin(self.val.column("prompt"), self.train.column("prompt")).sum())
        ):
            yield (
                f"{shared:,} of {len(self.val):,} validation examples have a prompt that is also trained on, "
                "so the validation loss will flatter the model."
            )
