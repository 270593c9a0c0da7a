"""Rows that would teach the wrong thing: chats without their answer, and questions about media."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from lightning_lora._chat.messages import read_messages
from lightning_lora._chat.values import BadRowError, UndecidedError, is_empty
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.data._formats.advice import columns_setting
from lightning_lora.data._formats.builtin import CHAT_COLUMNS, PROMPTS, RESPONSES
from lightning_lora.data._formats.images import image_columns, possible_images
from lightning_lora.data._formats.preferences import pair_columns
from lightning_lora.data._formats.providers import standard_turns
from lightning_lora.data._formats.row import RowView, normalize_name

_MEDIA = re.compile(
    r"(decoded_)?(image|img|photo|picture|audio|speech|wav|video)s?(_?(url|path|file|name|bytes|data|base64|\d+)s?)?"
    r"|pixel_values"
)
_MEDIA_FILE = re.compile(
    r".{1,2000}\.(png|jpe?g|webp|gif|bmp|tiff?|heic|wav|mp3|flac|ogg|m4a|mp4|mov|avi|webm)(\?\S*)?", re.IGNORECASE
)


def refuse_media(unread: Mapping[str, object]) -> None:
    for column, value in unread.items():
        is_absent = (
            is_empty(value) or isinstance(value, bool) or (isinstance(value, str | list) and value in ([], "[]"))
        )
        if not is_absent and (_MEDIA.fullmatch(normalize_name(column)) or _names_media(value)):
            way_in = "Only text and images are read"
            if image_columns({"image": value}) and not re.search("audio|speech|wav|video", normalize_name(column)):
                way_in = f"To show it, use a vision-language model, and name it as in {columns_setting(images=column)}"
            raise BadRowError(
                f'the row comes with "{column}", which the model would never see. {way_in}. If the text makes '
                f"sense without it, name the text's columns with {setting('data.columns')}"
            )


def refuse_unseen(row: RowView, columns: Mapping[str, Any]) -> None:
    """For a model that takes images, and `columns` that say nothing of them."""
    if row.format.is_chat and (found := possible_images(row.unread)):
        shown, hidden = (columns_setting(**columns, images=name) for name in (found[0], None))
        raise UndecidedError(
            f'"{found[0]}" holds an image, which would not be read. To show it to the model, pass {shown}. '
            f"To leave it out, pass {hidden}"
        )


def refuse_caption(unread: Mapping[str, object]) -> None:
    """For a row of plain text, where a column's name alone says too little."""
    refuse_media({column: value for column, value in unread.items() if _names_media(value)})


def refuse_media_as_prompt(row: RowView) -> None:
    """A file's name in a template is text on purpose."""
    for column in row.format.columns.get("prompt", ()):
        name = normalize_name(column)
        if (name == "file_name" or _MEDIA.fullmatch(name)) and _names_media(row.values.get(column)):
            raise BadRowError(
                f'"{column}" names a file that the model would never see. To show it an image, give that column '
                f'as "images". To learn from the name itself, give the prompt as "{{{column}}}"'
            )


def _names_media(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, str) and _MEDIA_FILE.fullmatch(first.strip()) is not None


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
    advice = f"pass {columns_setting(**columns)}" if columns else f"use {setting('data.columns')}"
    raise BadRowError(
        f'this is preference data, with "{chosen}" and "{rejected}" and no ordinary answer. '
        f"To learn from the preference, pass {setting('model.objective', 'dpo')}. To fine-tune on the chosen answers, "
        f"{advice}"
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
            f"If that is the answer, pass {columns_setting(**columns)}"
        )


def _is_whole_chat(value: object) -> bool:
    try:
        return any(turn["role"] == "user" for turn in read_messages(standard_turns(value, ""), ""))
    except BadRowError:
        return False
