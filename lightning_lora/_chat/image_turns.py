"""Images in a turn. Its text has a mark for each, with the image's digest, so equal texts have equal images."""

import re
from collections.abc import Iterable, Mapping, Sequence

from lightning_lora._chat.photos import Photo, PhotoReader
from lightning_lora._chat.values import BadRowError
from lightning_lora._system.types import Json

PHOTOS = "lightning_lora_photos"  # a turn's key for them, in the order of its marks
ONLY_TEXT = "this model takes only text"
IMAGE_PARTS = ("image", "image_url", "input_image")
SLOT = "\ufdd0\ufdd1"  # a mark whose image is not read yet. Unicode keeps these two for a program's own use
_MARK = re.compile("\ufdd0[0-9a-f]*\ufdd1")
_TAG = re.compile(r"\n?<image>\n?")  # as LLaVA and LlamaFactory write one
_TAG_ON_ITS_OWN = re.compile("^<image>|<image>$", re.MULTILINE)
SOURCE_KEYS = ("image", "image_url", "url", "path", "base64", "source")


def source_of(part: Mapping[str, object]) -> object:
    """None for a part that only says where one of the row's images goes."""
    return {key: part[key] for key in SOURCE_KEYS if part.get(key) is not None} or None


def with_photos(messages: Sequence[Json], listed: Sequence[object] | None, reader: PhotoReader) -> list[Json]:
    """With each turn's images read. `listed` are the row's own, and None if it has no column for them."""
    turns = list(messages)
    waiting = list(listed or ())
    if listed is not None and not any(PHOTOS in turn for turn in turns):
        turns = _with_slots(turns, len(listed))
    places = sum(source is None for turn in turns for source in turn.get(PHOTOS, ()))
    if places != len(waiting):
        raise BadRowError(
            f"the row has {_count(len(waiting), 'image')}, but its text has {_count(places, 'place')} for one"
        )

    def read(turn: Json) -> Json:
        if turn["role"] != "user":
            raise BadRowError(f"a turn of the {turn['role']} has an image, and only the user's can")
        first, *texts = _MARK.split(turn["content"])
        if len(texts) != len(turn[PHOTOS]):
            raise BadRowError("a turn with images holds the character U+FDD0, which is not meant for text")
        photos = [reader.read(waiting.pop(0) if source is None else source) for source in turn[PHOTOS]]
        marked = (f"\ufdd0{photo.digest}\ufdd1{text}" for photo, text in zip(photos, texts, strict=True))
        return turn | {"content": first + "".join(marked), PHOTOS: photos}

    return [read(turn) if PHOTOS in turn else turn for turn in turns]


def photos_of(messages: Iterable[Json]) -> list[Photo]:
    return [photo for turn in messages for photo in turn.get(PHOTOS, ())]


def has_question(turn: Json) -> bool:
    return turn["role"] == "user" and bool(_MARK.sub("", turn["content"]).strip())


def placed(images: Sequence[object], text: str) -> list[Json]:
    """The parts of a question, with its images where the tags are, or else before it."""
    first, *texts = _TAG.split(text)
    if len(texts) != len(images):
        first, texts = "", [*[""] * (len(images) - 1), text]
    return _interleaved(first, [{"type": "image", "image": image} for image in images], texts)


def in_parts(turn: Json, *, with_paths: bool) -> Json:
    """As transformers takes it. A turn without images stays as it is."""
    if PHOTOS not in turn:
        return turn
    content = turn["content"]
    first, *texts = _MARK.split(content if isinstance(content, str) else content[0]["text"])
    images = [{"type": "image", "image": photo.path} if with_paths else {"type": "image"} for photo in turn[PHOTOS]]
    parts = _interleaved(first, images, texts)
    return {key: value for key, value in turn.items() if key != PHOTOS} | {"content": parts}


def image_parts(turns: Iterable[Mapping[str, object]]) -> list[Json]:
    """Those of turns that are `in_parts`."""
    contents = [content for turn in turns if isinstance(content := turn.get("content"), list | tuple)]
    return [part for parts in contents for part in parts if isinstance(part, dict) and part.get("type") in IMAGE_PARTS]


def _interleaved(first: str, images: Sequence[Json], texts: Sequence[str]) -> list[Json]:
    """`texts` has what comes after each image. An empty text makes no part."""
    parts: list[Json] = [{"type": "text", "text": first}]
    for image, after in zip(images, texts, strict=True):
        parts += [image, {"type": "text", "text": after}]
    return [part for part in parts if part.get("text") != ""]


def _with_slots(turns: list[Json], images: int) -> list[Json]:
    """Where the tags are, or else before the first question."""
    tag = _TAG if images else _TAG_ON_ITS_OWN  # without an image, a text may be about that word
    counts = [len(tag.findall(turn["content"])) * (turn["role"] != "assistant") for turn in turns]
    if any(counts):
        return [
            turn | {"content": _TAG.sub(SLOT, turn["content"]), PHOTOS: [None] * count} if count else turn
            for turn, count in zip(turns, counts, strict=True)
        ]
    first = next((index for index, turn in enumerate(turns) if turn["role"] == "user"), None)
    if images and first is not None:
        turns[first] = turns[first] | {"content": SLOT * images + turns[first]["content"], PHOTOS: [None] * images}
    return turns


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
