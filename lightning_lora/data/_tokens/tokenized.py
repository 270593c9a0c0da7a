"""The examples of `train` or of `val`, and what a user should know about them."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lightning_lora._chat.template import Template
from lightning_lora._chat.tokenizer import Encoder
from lightning_lora.data._readers.decoding import GUESSED_ENCODING
from lightning_lora.data._readers.sources import Sources
from lightning_lora.data._tokens.build import Builder, Settings
from lightning_lora.data._tokens.cache import cached_store, digest_of
from lightning_lora.data._tokens.store import Store

# What can happen to a row, and what the user is told where it does.
EVENTS = {
    "skipped": "skipped as bad",
    "dropped": "dropped, with nothing to learn within max_length",
    "cut": "cut at max_length",
    "repeated": "the same as an earlier row, and kept",
    "split_by_turn": "made into one example for each assistant turn, as the template shows old turns differently",
    "folded": "given their system prompt inside a user turn, as the template has no place for it",
    "joined": "given one turn where a speaker has several in a row, as the template needs",
    "unprompted": "opened by the assistant, and that first turn is not learned",
    "reasoning_left_out": "trained without their reasoning, which the template leaves out",
    "thinks_twice": "given two <think> blocks, as this template takes reasoning only from a reasoning_content field",
    "call_text_left_out": "trained without the text beside a tool call, which the template leaves out",
    "prompt_differs": (
        "trained without the end of the template's generation prompt, such as an open <think>, which its finished "
        "turns lack (chat_template_kwargs such as enable_thinking may make the two agree)"
    ),
    "unusual_spelling": "written with no-break spaces or detached accents, which give other tokens than typed text",
    "control_tokens": "written with a special token in their text, which the model will read as that token",
}


@dataclass
class Prepared:
    sources: Sources
    store: Store
    digest: str  # of the sources' content

    def place(self, source: int, number: int) -> str:
        return self.sources.found[source].place(number)

    def events(self) -> dict[str, tuple[int, list[tuple[str, str]]]]:
        """For each event, how many rows it befell, and the place and reason of the first ones."""
        report, repeats = self.store.report, self._repeats()
        counts = report["counts"] | {"repeated": len(repeats)}
        first = (self.store.column(name)[repeats[:1000]].tolist() for name in ("source", "number"))
        listed = report["listed"] | {"repeated": [(source, number, "") for source, number in zip(*first, strict=True)]}
        return {
            event: (counts.get(event, 0), [(self.place(*origin), reason) for *origin, reason in listed.get(event, [])])
            for event in EVENTS
        }

    def warnings(self, encoder: Encoder) -> Iterator[str]:
        for source in self.sources.found:
            if source.encoding == GUESSED_ENCODING:
                yield f"{source.name} is not UTF-8, and was read as Windows-1252. --data.encoding names another."
        if left_out := self.sources.left_out:
            yield f"Left out {len(left_out)} of the folder's files, whose names are not those of data: {left_out[:5]}."
        for event, (count, listed) in self.events().items():
            if count and event != "repeated":
                told = f"{count:,} of {self.store.report['rows']:,} rows: {EVENTS[event]}."
                if event == "skipped":
                    lines = [f"  {place}: {reason}." for place, reason in listed[:20]]
                    yield "\n".join([told, *lines, *(["  ..."] if count > 20 else [])])
                else:
                    yield f"{told} The first is {listed[0][0]}."
        stop = self.store.report["stop"]
        if stop == "":
            yield "The chat template ends an answer with no token, so the model will not learn to stop."
        elif stop is not None and stop not in encoder.added:
            yield f"The chat template ends an answer with {stop}, which is no token of this tokenizer to stop at."

    def _repeats(self) -> np.ndarray:
        _, firsts = np.unique(self.store.column("row"), return_index=True)
        _, originals = np.unique(self.store.column("content")[firsts], return_index=True)
        return np.delete(firsts, originals)


def prepare(sources: Sources, encoder: Encoder, template: Template, settings: Settings, tokenizer_key: Any) -> Prepared:
    content = [source.digest() for source in sources.found]
    read_as = [(source.kind, source.encoding) for source in sources.found]
    key = [content, read_as, tokenizer_key, template.source, template.arguments, template.date, asdict(settings)]
    return Prepared(sources, cached_store(key, Builder(sources, encoder, template, settings).build), digest_of(content))
