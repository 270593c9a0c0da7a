"""Rows that would teach the wrong thing: chats without their answer, and questions about media."""

import re
from collections.abc import Mapping
from functools import lru_cache

from lightning_lora._chat.messages import read_messages
from lightning_lora._chat.values import BadRowError, is_empty
from lightning_lora._system.types import Json
from lightning_lora.data._formats.advice import columns_flag
from lightning_lora.data._formats.builtin import CHAT_COLUMNS, PROMPTS, RESPONSES
from lightning_lora.data._formats.preferences import pair_columns
from lightning_lora.data._formats.providers import standard_turns
from lightning_lora.data._formats.row import normalize_name

_MEDIA = re.compile(
    r"(decoded_)?(image|img|photo|picture|audio|speech|wav|video)s?(_?(url|path|file|name|bytes|data|base64|\d+)s?)?"
    r"|pixel_values"
)


def refuse_media(unread: Mapping[str, object]) -> None:
    for column, value in unread.items():
        is_absent = (
            is_empty(value) or isinstance(value, bool) or (isinstance(value, str | list) and value in ([], "[]"))
        )
        if not is_absent and _MEDIA.fullmatch(normalize_name(column)):
            raise BadRowError(
                f'the row comes with "{column}", and only text can be trained on. If the text makes sense without it, '
                "name the text's columns with --data.columns"
            )


def refuse_preference(row: Json) -> None:
    """Call it for a row that has no ordinary answer."""
    filled = {normalize_name(name): name for name, value in row.items() if not is_empty(value)}
    if (pair := pair_columns(filled)) is None:
        return
    chosen, rejected = (filled[name] for name in pair)
    refuse_media(row)
    present = {normalize_name(name): name for name in row}
    options = ([present[name] for name in names if name in filled] for names in (CHAT_COLUMNS, PROMPTS, ["input"]))
    prompts = next(filter(None, options), [])
    columns: Json | None = None
    if _is_whole_chat(row[chosen]):
        columns = {"messages": chosen}
    elif len(prompts) == 1:
        context = [present[name] for name in ("input", "context") if name in present and present[name] != prompts[0]]
        columns = {"prompt": [*prompts, *context] if context else prompts[0], "response": chosen}
        columns |= {"history": present["history"]} if "history" in present else {}
    advice = f"pass {columns_flag(**columns)}" if columns else "use --data.columns"
    raise BadRowError(
        f'this is preference data, with "{chosen}" and "{rejected}" and no ordinary answer. '
        f"To learn from the preference, pass --model.objective dpo. To fine-tune on the chosen answers, {advice}"
    )


@lru_cache(1000)
def names_a_pair(names: tuple[str, ...]) -> bool:
    return pair_columns(set(map(normalize_name, names))) is not None


def refuse_separate_answer(row: Json) -> None:
    """Call it for a chat that does not end with an answer."""
    filled = {normalize_name(name): name for name, value in row.items() if not is_empty(value)}
    chats, answers = ([filled[name] for name in names if name in filled] for names in (CHAT_COLUMNS, RESPONSES))
    if chats and answers:
        columns = {"prompt": chats[0], "response": answers[0]}
        raise BadRowError(
            f'"{chats[0]}" does not end with an answer, and the row has "{answers[0]}". '
            f"If that is the answer, pass {columns_flag(**columns)}"
        )


def _is_whole_chat(value: object) -> bool:
    try:
        return any(turn["role"] == "user" for turn in read_messages(standard_turns(value, ""), ""))
    except BadRowError:
        return False
