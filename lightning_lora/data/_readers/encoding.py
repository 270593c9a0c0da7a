"""The encoding of a text file. One that its bytes do not settle is refused."""

import codecs
import json
import re
from typing import IO

from charset_normalizer import from_bytes

from lightning_lora._system.spelling import setting
from lightning_lora.data._readers.rows import UnreadableError

_SAMPLE = 1 << 20  # bytes
_SAMPLES_SEARCHED = 64
_LATIN = {"cp1252": "Western European", "cp1250": "Central European", "cp1254": "Turkish"}
_OTHERS = {"cp1251": "Cyrillic", "cp1253": "Greek", "cp932": "Japanese", "gb18030": "Chinese"}
_WORDS_SHOWN = 3


def find_encoding(stream: IO[bytes], given: str | None) -> str:
    """A byte-order mark decides, then the caller, then the first part of the file that is not ASCII."""
    sample = stream.read(_SAMPLE)
    unicode = json.detect_encoding(sample)
    if unicode in ("utf-8-sig", "utf-16", "utf-32"):
        return unicode
    if given or unicode.startswith("utf-16"):
        return given or unicode
    if len(re.findall(rb"[\x00-\x08]", sample[:4096])) > 4 + len(sample[:4096]) / 50:
        raise UnreadableError(
            f"it is binary, or text that is not UTF-8. Save it as UTF-8, or pass {setting('data.encoding')}"
        )
    chunks = (stream.read(_SAMPLE) if number else sample for number in range(_SAMPLES_SEARCHED + 1))
    sample = next((chunk for chunk in chunks if not chunk.isascii()), b"") + stream.read(_SAMPLE)
    if _is_mostly_utf8(sample):
        return "utf-8"
    best = from_bytes(sample, cp_isolation=list(_LATIN), threshold=0.5).best()
    if best is not None and _LATIN.keys() <= set(best.could_be_from_charset):
        return "cp1252"
    raise UnreadableError(
        "it is not UTF-8, and its bytes do not say which encoding it has. Save it as UTF-8, or name the encoding:\n"
        + _readings(sample)
    )


def _is_mostly_utf8(sample: bytes) -> bool:
    """One damaged byte must make one bad row. A detector would read the whole file as another encoding."""
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample)
    invalid = len(text) - len(text.encode("utf-8", "ignore").decode())
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return (non_ascii - invalid) * 10 >= invalid


def _readings(sample: bytes) -> str:
    """The flag of each common encoding, with a few of the file's words as that has them."""
    words = [word[:24] for word in dict.fromkeys(re.findall(rb"[\x40-\xff]+", sample)) if not word.isascii()]
    words.sort(key=lambda word: len({word.decode(encoding, "replace") for encoding in _LATIN}) == 1)
    shown = b" ".join(words[:_WORDS_SHOWN])
    names = _LATIN | _OTHERS
    return "\n".join(
        f"  {setting('data.encoding', name)} ({names[name]}) gives {shown.decode(name, 'replace')!r}" for name in names
    )
