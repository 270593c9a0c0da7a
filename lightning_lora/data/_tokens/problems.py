"""A prompt that the model answers itself, as it is stored: its tokens and an empty answer, and its row beside them."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from lightning_lora._chat.messages import Chat
from lightning_lora._chat.render import ChatRenderer
from lightning_lora._system.types import Json
from lightning_lora.data._formats.convert_prompts import Problem
from lightning_lora.data._formats.row import Tokens

PROBLEM = "problem"  # the key in a row's extras, and in a batch
COLUMN_NAMES = "column_names"  # in a batch: those of all rows of the data


class StoredProblem(NamedTuple):
    row: int  # counted from 0 over all sources
    source: str  # its file's name
    place: str
    problem: Problem

    @classmethod
    def read(cls, extra: list[Json]) -> Self:
        """JSON has made a list of each tuple."""
        row, source, place, (chat, prompt, columns) = extra
        return cls(row, source, place, Problem(Chat(*chat), prompt, columns))  # type: ignore[arg-type]


def prompt_tokens(renderer: ChatRenderer, chat: Chat) -> Tokens:
    """The stop token after them is how the run knows where an answer ends."""
    ids = renderer.encoder.ids(renderer.render_prompt(chat.messages[:-1], chat.tools, chat.arguments))
    return Tokens([*ids, renderer.encoder.added[renderer.ending.stop]], [*[False] * len(ids), True])


def without_places(extras: Mapping[str, object]) -> dict[str, object]:
    """For the digest by which a resume knows its data, which may have moved."""
    return {name: one.problem if isinstance(one, StoredProblem) else one for name, one in extras.items()}
