"""The columns that hold a row's images, and rows that are only an image and its label or caption."""

import os
import re
from collections.abc import Mapping, Set

from PIL import Image

from lightning_lora._chat.messages import Chat, assistant_turn, user_turn
from lightning_lora._chat.photos import SUFFIXES
from lightning_lora._chat.values import BadRowError, is_empty
from lightning_lora.data._formats.builtin import PROMPTS, convert_messages
from lightning_lora.data._formats.labelling import SPELLED_OUT, number_as_label
from lightning_lora.data._formats.row import CHAT_EXTRAS, RowFormat, RowView, normalize_name

CAPTION_FORMAT = "image/answer"
_IMAGE_NAME = re.compile(r"(decoded_)?(image|img|photo|picture)s?(_?(url|path|file|name|bytes|data|\d+)s?)?")
_FILE_NAME = re.compile(r"(file_?(name|path)?|path)s?")
_NO_ANSWERS = {"id", "image_id", "width", "height", "split", *PROMPTS}
_NO_ANSWERS |= {name for names in CHAT_EXTRAS.values() for name in names}


def image_columns(row: Mapping[str, object]) -> tuple[str, ...]:
    """A column's name alone says too little, and so does a value that is only text."""
    takes_links = "text" not in map(normalize_name, row)  # beside a document, a link is no image unless it ends as one
    return tuple(name for name, value in row.items() if _holds_images(normalize_name(name), value, takes_links))


def possible_images(row: Mapping[str, object]) -> list[str]:
    """Also the columns of any name that hold an image's file name."""
    certain = image_columns(row)
    return [name for name, value in row.items() if name in certain or _holds_images("path", value, False)]


def detect_caption(names: Set[str]) -> RowFormat | None:
    """`names` are those beside the images."""
    answers = names - _NO_ANSWERS
    if "texts" in answers:  # The Cauldron's turns
        return RowFormat("messages", {"messages": ["texts"]}, convert_messages)
    if answers & SPELLED_OUT:
        answers -= {"label"}
    if len(answers) != 1 or not names.isdisjoint(PROMPTS):
        return None
    return RowFormat(CAPTION_FORMAT, {"response": list(answers)}, convert_caption)


def convert_caption(row: RowView) -> list[Chat]:
    """The prompt is the image alone."""
    if not row.images:
        raise BadRowError(f'"{row.column("images")}" is empty')
    cells = [value for _, value in row.cells("response") if not is_empty(value)]
    if not (cells or row.needs_answer):
        return [row.chat([user_turn("")])]
    is_number = len(cells) == 1 and isinstance(cells[0], int | float)
    answer = number_as_label(cells[0]) if is_number else row.text("response", required=True)
    return [row.chat([user_turn(""), assistant_turn(answer)])]


def _holds_images(name: str, value: object, takes_links: bool) -> bool:
    is_named = _IMAGE_NAME.fullmatch(name) is not None
    if not (is_named or _FILE_NAME.fullmatch(name)):
        return isinstance(value, Image.Image)
    if isinstance(value, list | tuple):
        return bool(value) and _holds_images(name, value[0], takes_links)
    if not isinstance(value, str | os.PathLike):
        return is_named and isinstance(value, Image.Image | bytes | Mapping)
    text = os.fspath(value).strip().lower()
    is_link = text.startswith(("http://", "https://"))
    if is_named and (text.startswith("data:image") or (is_link and takes_links)):
        return True
    return "\n" not in text and (text.partition("?")[0] if is_link else text).rstrip("\"'] ").endswith(SUFFIXES)
