"""The model's own processor, for one image at a time: the text that stands for it, and its pixels."""

import copy
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from PIL import Image
from transformers import PreTrainedTokenizerBase

from lightning_lora._chat.image_format import BOUNDS, ImageFormat
from lightning_lora._chat.photos import Photo
from lightning_lora._chat.values import BadRowError
from lightning_lora._hub.source import ModelSource
from lightning_lora._system.logging import quietly
from lightning_lora._system.spelling import setting
from lightning_lora.errors import UserError

_OWN_FILE, _JOINT_FILE = "preprocessor_config.json", "processor_config.json"
_SAME_FOR_IMAGES = {"smolvlm": "idefics3"}  # SmolVLM's own needs num2words, for video


class Expansion(NamedTuple):
    text: str
    tokens: int  # how many placeholders it has


class ImageProcessing:
    """In a prompt's ids, an image's placeholders are replaced by its key. Prompts are then equal only if those are."""

    def __init__(self, given: ImageFormat | Callable[[], ImageFormat], tokenizer: PreTrainedTokenizerBase) -> None:
        """Nothing loads before the first image."""
        self._given = given
        self._tokenizer = tokenizer
        self._expansions: dict[tuple[int, int], Expansion] = {}
        self._keyed: dict[int, Photo] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._given, self._tokenizer)

    @property
    def given(self) -> ImageFormat:
        return self._given if isinstance(self._given, ImageFormat) else self._given()

    @cached_property
    def format(self) -> ImageFormat:
        """Bounded."""
        given = self.given
        if not given.files:
            raise UserError(
                f"The model has no {_OWN_FILE}, so it is not known how it takes images. "
                f"Give {setting('model.base')} as a folder or a hub id that has its processor."
            )
        if given.is_bounded:
            return given
        with _as_folder(given) as folder:
            own = _image_processor(folder)
        size, changes = BOUNDS[given.model_type](own, given.size)
        settings = json.loads(own.to_json_string()) | changes
        files = given.files | {_OWN_FILE: given.files.get(_OWN_FILE, {}) | settings}
        if "image_processor" in files.get(_JOINT_FILE, {}):  # transformers looks here first
            files[_JOINT_FILE] = files[_JOINT_FILE] | {"image_processor": settings}
        return replace(given, files=files, size=size, is_bounded=True)

    @property
    def token(self) -> str:
        """What a chat template writes for an image."""
        return str(self._processor.image_token)

    @cached_property
    def placeholder(self) -> int:
        """Gemma 3's is not the token that its template writes."""
        name = getattr(self._tokenizer, "image_token", None) or self.token
        return self._tokenizer.get_vocab()[str(name)]

    def inputs(self, image: Image.Image, text: str | None = None, **options: bool) -> Mapping[str, Any]:
        """All that the processor returns for a `text` with that one image."""
        given = [text or self.token]
        with quietly():
            return self._processor(
                text=given, images=[[image]], add_special_tokens=False, return_tensors="pt", **options
            )

    def expansion(self, photo: Photo) -> Expansion:
        """It depends on the size alone."""
        size = photo.width, photo.height
        if size not in self._expansions:
            try:
                inputs = self.inputs(Image.new("RGB", size, "white"), return_text_replacement_offsets=True)
            except UserError:
                raise
            except (ValueError, ZeroDivisionError) as error:
                raise BadRowError(f"the model's processor refuses the image {photo.path} ({error})") from None
            [[found]] = inputs["text_replacement_offsets"]
            tokens = int((inputs["input_ids"] == self.placeholder).sum())
            self._expansions[size] = Expansion(found["replacement"], tokens)
        return self._expansions[size]

    def expanded(self, text: str, photos: Sequence[Photo]) -> str:
        """`text` is the chat template's, which has one token for each image."""
        token = self.token
        first, *others = text.split(token)
        if len(others) > len(photos):
            raise BadRowError(f"the text holds {token} where no image is, and the model would look for one there")
        if len(others) < len(photos):
            raise BadRowError("the chat template would drop an image")
        return first + "".join(self.expansion(photo).text + after for photo, after in zip(photos, others, strict=True))

    def whole_within(self, ids: Sequence[int], photos: Sequence[Photo]) -> tuple[int, Sequence[Photo]]:
        """For a row that may have been cut: its length without any part of an image, and the images in that."""
        places = np.flatnonzero(np.array(ids) == self.placeholder)
        ends = np.cumsum([0, *(self.expansion(photo).tokens for photo in photos)])
        count = int(np.searchsorted(ends, len(places), side="right")) - 1
        return len(ids) if ends[count] == len(places) else int(places[ends[count]]), photos[:count]

    def keyed(self, ids: Sequence[int] | np.ndarray, photos: Sequence[Photo]) -> np.ndarray:
        """The ids may end before some of the images."""
        keyed = np.array(ids, np.int64)
        if photos:
            self._keyed |= {photo.key: photo for photo in photos}
            places = np.flatnonzero(keyed == self.placeholder)
            keys = np.repeat([photo.key for photo in photos], [self.expansion(photo).tokens for photo in photos])
            keyed[places] = keys[: len(places)]
        return keyed

    def photos_in(self, keyed: Sequence[int] | np.ndarray) -> list[Photo]:
        keys = [int(key) for key in keyed if key < 0]
        photos: list[Photo] = []
        start = 0
        while start < len(keys):
            photos.append(self._keyed[keys[start]])
            start += self.expansion(photos[-1]).tokens
        return photos

    def plain(self, keyed: Sequence[int] | np.ndarray) -> np.ndarray:
        return np.where(np.asarray(keyed) < 0, self.placeholder, keyed)

    def shortened(self, text: str, photos: Sequence[Photo]) -> str:
        """For people to read, with a few words in place of each image's tokens."""
        for photo in photos:
            own = self.expansion(photo)
            words = f"[image: {photo.width} x {photo.height} pixels, {own.tokens:,} tokens]"
            text = text.replace(own.text.strip(), words, 1)
        return text

    @cached_property
    def _processor(self) -> Any:
        """Without its parts for video and audio, which need torchvision."""
        with _as_folder(self.format) as folder:
            config = transformers.CONFIG_MAPPING[_SAME_FOR_IMAGES.get(self.format.model_type, self.format.model_type)]
            stock: Any = transformers.PROCESSOR_MAPPING[config]
            if not issubclass(stock, transformers.ProcessorMixin):  # a stand-in, as for Mistral 3's
                raise UserError("This model's processor needs torchvision. Run `pip install torchvision`.")
            images_only: Any = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: None})
            tokenizer = copy.deepcopy(self._tokenizer)  # some processors add to it
            parts = {"tokenizer": tokenizer, "image_processor": _image_processor(folder)}
            settings = stock.get_processor_dict(folder)[0]
            return images_only.from_args_and_dict([parts.get(name) for name in stock.get_attributes()], settings)


def keyed(ids: np.ndarray, photos: Sequence[Photo], processing: ImageProcessing | None) -> np.ndarray:
    return ids if processing is None else processing.keyed(ids, photos)


@contextmanager
def _as_folder(format: ImageFormat) -> Iterator[str]:
    """To load the files as a server would."""
    if not hasattr(transformers.ProcessorMixin, "replace_image_token"):
        raise UserError("Images need transformers 5.27 or later. Upgrade it.")
    with tempfile.TemporaryDirectory() as folder, ModelSource("the model").loading("processor"), quietly():
        format.write(Path(folder))
        yield folder


def _image_processor(folder: str) -> Any:
    """Pillow's gives the same pixels with and without torchvision."""
    return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
