"""Reading an entry that has no columns or system prompt of its own as a trained model's data was read."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._chat.values import BadRowError
from lightning_lora._stored.adapter_record import PreferenceKind
from lightning_lora._system.types import Json
from lightning_lora.data._formats.detect import named_columns
from lightning_lora.data._readers.entries import Entry
from lightning_lora.data._readers.sources import Sources, find_sources
from lightning_lora.data._selection import Selection
from lightning_lora.errors import UserError

_ROWS_TRIED = 20
_PROMPT_ROLES = ("prompt", "messages", "system", "tools", "history", "images")
_USUAL_ANSWERS = ("response", "completion", "answer", "output")


def inherit(
    entry: Entry,
    split: str,
    trained: PromptFormat | None,
    encoding: str | None,
    preference: PreferenceKind | None,
    *,
    prompts: bool = False,
) -> Entry:
    """It takes the columns of a source only if its rows have them."""
    if trained is None:
        return entry
    shaped = [source for source in trained.sources if source.columns]
    shaped.sort(key=lambda source: -len(named_columns(source.columns)))
    columns, system = entry.columns, trained.system
    for source in shaped if columns is None else ():
        if columns := _fitting_columns(
            replace(entry, columns=source.columns, takes_first_rows=True), split, encoding, preference, prompts=prompts
        ):
            system = source.system
            break
    return replace(entry, columns=columns, system=system if entry.system is None else entry.system)


def _fitting_columns(
    entry: Entry, split: str, encoding: str | None, preference: PreferenceKind | None, *, prompts: bool
) -> Json | None:
    try:
        sources = find_sources({split: [entry]}, encoding).get(split, Sources())
        if any(source.kind == "text" for source in sources.found):
            return None
        selection = Selection(sources, preference=preference, prompts=prompts)
        for columns in _variants(dict(entry.columns or {}), preference, prompts=prompts):
            rows = islice(selection.shaped_by(columns, None), _ROWS_TRIED)
            if any(not isinstance(row.content, BadRowError) for row in rows):
                return columns
    except UserError:  # reading the entry as it was given says why
        pass
    return None


def _variants(columns: Json, preference: PreferenceKind | None, *, prompts: bool) -> Iterator[Json]:
    """The prompt is built as it was. The answer may be in other columns, as it is for another objective."""
    prompt = {role: shape for role, shape in columns.items() if role in _PROMPT_ROLES}
    if bool(preference) == ("chosen" in columns):
        yield columns
    if preference and prompt.keys() & {"prompt", "messages"}:
        yield prompt | {"chosen": "chosen", "rejected": "rejected"}
    if preference == "labels" and named_columns(columns) and "chosen" not in columns:
        yield {role: shape for role, shape in columns.items() if shape is not None}
    if preference != "pairs" and "prompt" in prompt:
        yield from (prompt | {"response": name} for name in _USUAL_ANSWERS)
    if prompts and prompt.keys() & {"prompt", "messages"}:
        yield prompt
