"""The split that each file of a folder or a glob is named for."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SPLIT_OF_WORD = {  # as `datasets` has them
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_FILLER = {"", "split", "part", "shard"}
_SHARD = re.compile(r"-\d+-of-\d+[-0-9a-f]*")
_SUFFIXES = re.compile(r"\.\w+(\.(gz|bz2|xz))?\Z")
_JARGON = re.compile(r"[-._ ](val|eval)[-_]?\d*\.")  # no subject ends in these
_PROSE = {".txt", ".text", ".md"}


class NamedSplit(NamedTuple):
    split: str | None
    is_certain: bool = True  # false if the word may be part of a subject, as in blood_test.jsonl


class _Name(NamedTuple):
    word: str | None  # that names a split
    rest: tuple[str, ...]  # the other words of the file's or the folder's name


def named_splits(relative: Sequence[Path]) -> list[NamedSplit]:
    """A word names a split where it stands alone, or where the training data has the same name otherwise."""
    names = [_read(path) for path in relative]
    of_training = {name.rest for name in names if name.word == "train"}
    of_others = {name.rest for name in names if name.word in (None, "training")}
    found = []
    for path, (word, rest) in zip(relative, names, strict=True):
        suffixes = {suffix.lower() for suffix in path.suffixes}
        is_clear = rest in of_training or (".md" not in suffixes and (not rest or rest in of_others))
        is_clear |= not suffixes & _PROSE and _JARGON.search(path.name.lower()) is not None
        split = SPLIT_OF_WORD.get(word or "")
        if split in (None, "train") or is_clear:
            found.append(NamedSplit(split))
        else:
            found.append(NamedSplit(None) if suffixes & _PROSE else NamedSplit(split, is_certain=False))
    return found


def _read(relative: Path) -> _Name:
    """A folder with just a split's name decides, or else the last such word, as in training_data_test.jsonl."""
    *folders, name = (part.lower() for part in relative.parts)
    exact = next((part for part in folders if part in SPLIT_OF_WORD and part != "training"), None)
    if exact and (exact != "train" or name.partition(".")[0] not in SPLIT_OF_WORD):
        return _Name(exact, ())
    own = _words(_SUFFIXES.sub("", _SHARD.sub("", name)))
    for words in (own, *map(_words, reversed(folders))):
        if word := next((word for word in reversed(words) if word in SPLIT_OF_WORD), None):
            return _Name(word, tuple(other for other in words if other not in SPLIT_OF_WORD))
    return _Name(None, tuple(own))


def _words(name: str) -> list[str]:
    words = (re.sub("(data)?(set)?$", "", word) for word in re.split(r"[-._ 0-9]+", name))
    return [word for word in words if word not in _FILLER]
