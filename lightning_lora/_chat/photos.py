"""The pictures that rows name or hold. Each is checked once, and is then known by its file and its content."""

import base64
import hashlib
import io
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import urllib3
from PIL import ExifTags, Image, ImageOps

from lightning_lora._chat.values import BadRowError, UndecidedError, is_empty, kind_of
from lightning_lora._system.cache import cache_root, make_cache_folder
from lightning_lora._system.files import atomic_file
from lightning_lora.errors import UserError

MAX_PIXELS = 80_000_000
MAX_BYTES = 100_000_000
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic")
FETCH_VARIABLE = "LIGHTNING_LORA_FETCH_IMAGES"
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow opens some others by running a program
_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_KEPT = "images"  # in the cache, for those that came in no file of their own
_THUMBNAIL = (192, 192)

Stamp = tuple[int, int] | None  # a file's size and time; None if it is missing


@dataclass(frozen=True)
class Photo:
    """Hashes of rows are taken from its repr, which leaves out where it is."""

    path: str = field(repr=False, compare=False)
    digest: str
    width: int  # when it is upright
    height: int

    @property
    def key(self) -> int:
        """Negative, so that it is no token's id."""
        return -1 - (int(self.digest[:16], 16) >> 1)

    def open(self) -> Image.Image:
        """Upright and in RGB, with white behind what is transparent."""
        content = b""
        with suppress(OSError):
            content = Path(self.path).read_bytes()
        if _digest(content) != self.digest:
            raise UserError(f"The image {self.path} has changed or gone since the data was read. Run this again.")
        with _opened(content, self.path) as image:
            return _as_rgb(ImageOps.exif_transpose(image))

    def thumbnail(self) -> str:
        """A JPEG in base64."""
        image, file = self.open(), io.BytesIO()
        image.thumbnail(_THUMBNAIL)
        image.save(file, "JPEG")
        return base64.b64encode(file.getvalue()).decode()


@dataclass
class PhotoReader:
    folder: Path = Path()  # that paths are relative to
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of each file that was asked for
    is_expected: bool = True  # the model is known to take images, so none may be left out by mistake

    def read(self, source: object) -> Photo:
        """From a path, a URL, bytes, a PIL image, or an object that holds one of those."""
        path = os.path.abspath(self._file_of(source))
        self.stamps[path] = stamp = stamp_of(path)
        if stamp is None:
            raise BadRowError(f"there is no image file {path[:300]}")
        return _checked(path, stamp)

    def _file_of(self, source: object) -> Path:
        if isinstance(source, Mapping):
            return self._file_of(_content_of(source))
        if isinstance(source, Image.Image | bytes):
            return _keep(as_bytes(source))
        if not isinstance(source, str | os.PathLike):
            raise BadRowError(f"an image is {kind_of(source)}, not a path, a URL or an image's bytes")
        name = os.fspath(source).strip()
        if name.startswith("data:"):
            return _keep(_from_base64(name.partition(",")[2]))
        if name.lower().startswith(("http://", "https://")):
            return _fetched(name)
        return self.folder / os.path.expanduser(name.removeprefix("file://").replace("\\", "/"))


def stamp_of(path: str) -> Stamp:
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def as_bytes(image: Image.Image | bytes) -> bytes:
    if isinstance(image, bytes):
        return image
    _check_size(image, "in memory")
    file = io.BytesIO()
    try:
        _as_rgb(ImageOps.exif_transpose(image)).save(file, "PNG", compress_level=1)
    except (OSError, ValueError) as error:
        raise BadRowError(f"an image in memory cannot be read ({error})") from None
    return file.getvalue()


def remove_unused(seconds: float) -> None:
    """The cache's copies that have not been read for that long."""
    for file in (cache_root() / _KEPT).glob("*"):
        with suppress(OSError):
            if time.time() - max(file.stat().st_atime, file.stat().st_mtime) > seconds:
                file.unlink()


def _content_of(holder: Mapping[str, object]) -> object:
    for key in ("base64", "data"):
        if isinstance(text := holder.get(key), str) and not text.startswith("data:"):
            return _from_base64(text)
    for key in ("bytes", "path", "url", "image", "image_url", "source", "base64", "data"):
        if not is_empty(holder.get(key)):
            return holder[key]
    raise BadRowError("an image is an object with no path, url or bytes")


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise BadRowError("an image is not valid base64") from None


def _keep(content: bytes, name: str | None = None) -> Path:
    if len(content) > MAX_BYTES:
        raise BadRowError(f"an image has more than the limit of {MAX_BYTES:,} bytes")
    file = make_cache_folder(_KEPT) / (name or _digest(content))
    if not file.exists():
        with _opened(content, "in the row"), atomic_file(file) as scratch:
            scratch.write_bytes(content)
    return file


def _fetched(url: str) -> Path:
    if os.environ.get(FETCH_VARIABLE) != "1":
        raise UndecidedError(
            "an image is a URL, and nothing that a data file names is fetched unasked",
            f"To allow that, set {FETCH_VARIABLE}=1",
        )
    file = make_cache_folder(_KEPT) / f"url-{_digest(url.encode(errors='replace'))}"
    if file.exists():
        return file
    shown = url.partition("?")[0][:200]  # its query may hold a secret
    try:
        with urllib3.request("GET", url, preload_content=False, timeout=30) as response:
            if response.status != 200:
                raise BadRowError(f"the image {shown} cannot be fetched (status {response.status})")
            return _keep(response.read(MAX_BYTES + 1), file.name)
    except urllib3.exceptions.HTTPError as error:
        raise BadRowError(f"the image {shown} cannot be fetched ({type(error).__name__})") from None


@lru_cache(100_000)
def _checked(path: str, stamp: tuple[int, int]) -> Photo:
    if stamp[0] > MAX_BYTES:
        raise BadRowError(f"the image {path} has more than the limit of {MAX_BYTES:,} bytes")
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise BadRowError(f"the image {path} cannot be read ({error.strerror})") from None
    with _opened(content, path) as image:
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # a camera's second frame is a preview
            raise BadRowError(f"the image {path} has several frames or pages. Save the one that is meant")
        width, height = image.size
        if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _TURNED:  # TIFF's is upright
            width, height = height, width
        image.draft(None, (1, 1))  # a JPEG is then decoded small, which still finds any damage
        _as_rgb(image)
    return Photo(path, _digest(content), width, height)


@contextmanager
def _opened(content: bytes, name: str) -> Iterator[Image.Image]:
    Image.init()
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=[one for one in _FORMATS if one in Image.OPEN])
            _check_size(image, name)
            yield image
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except Image.UnidentifiedImageError:
        raise BadRowError(f"the image {name} is none of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadRowError(f"the image {name} cannot be read ({error})") from None


def _check_size(image: Image.Image, name: str) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)


def _too_large(name: str) -> BadRowError:
    return BadRowError(f"the image {name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ValueError("it has 32 bits for a pixel, with no fixed range. Save it with 8")
    if image.mode.startswith("I;16"):  # Pillow would clip it to white
        image = image.convert("I").point(lambda value: value / 256)
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
