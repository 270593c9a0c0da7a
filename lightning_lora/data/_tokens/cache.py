"""The token cache: examples on disk, written as a stream and read through memory maps."""

import hashlib
import json
import os
import shutil
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from lightning_lora._chat.image_turns import PHOTOS, has_question
from lightning_lora._chat.messages import Chat
from lightning_lora._chat.photos import Photo, Stamp, remove_unused, stamp_of
from lightning_lora._system.cache import PRIVATE_FILE, PRIVATE_FOLDER, cache_root, make_cache_folder
from lightning_lora._system.files import atomic_folder, sha256
from lightning_lora._system.types import Json
from lightning_lora.data._tokens.examples import Example, ids_and_labels
from lightning_lora.data._tokens.prompts import PromptKey
from lightning_lora.errors import UserError

_PACKAGE = Path(__file__).parents[2]
_KEEP_SECONDS = 30 * 24 * 3600
_ENTRY = np.dtype(
    [
        ("first", "<i8"),  # of its rows, in the file of those
        ("count", "<i4"),
        ("tokens", "<i4"),
        ("longest", "<i4"),
        ("supervised", "<i4"),
        ("row", "<i8"),  # counted from 0 over all sources
        ("source", "<i4"),
        ("number", "<i8"),  # the row's line or position in its source
        ("prompt", "<u8"),  # a hash; examples that share it stay on one side of the split
        ("content", "<u8"),  # a hash of the whole row
        ("answer", "<u4"),  # a hash of the tokens with loss
    ]
)
_ROW = np.dtype([("start", "<i8"), ("length", "<i4"), ("extras_start", "<i8"), ("extras_length", "<i4")])
_FILES = ("tokens.bin", "rows.bin", "extras.jsonl", "index.bin", "prompts.bin")
_PROMPT_KEY = np.dtype([("row", "<i8"), ("plain", "<u8"), ("with_system", "<u8")])
FEW_SYSTEMS = 20  # the system prompts of a source that are counted one by one
OTHER_SYSTEMS = "\0"  # stands for the rest
_COUNTED_AT_ONCE = 2**22
_TOKEN = np.dtype("<i4")  # as `Example.coded` gives them


class StoredRow(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    extras: Json
    photos: Sequence[Photo] = ()


@dataclass
class BuildStats:
    """What building an entry found. It is stored with the entry, so that a cached run warns of the same."""

    rows: int = 0
    formats: dict[str, int] = field(default_factory=Counter)
    unused_columns: dict[str, None] = field(default_factory=dict)  # an ordered set
    counts: dict[str, int] = field(default_factory=Counter)  # of rows, by event
    listed: dict[str, list[tuple[int, int, str]]] = field(default_factory=dict)  # source, number and reason, by event
    stop_token_ids: list[int] = field(default_factory=list)
    systems: dict[str, dict[str, int]] = field(default_factory=dict)  # by source, the chats with each; "" for none
    template_arguments: Json | None = None  # those that every chat has; None if there are no chats
    has_tools: bool = False
    column_names: dict[str, None] = field(default_factory=dict)  # an ordered set, where rewards read the columns
    largest_id: int = 0
    longest_group: int = 0  # of the examples with several rows, whose common beginning is counted once
    digest: str = ""  # of the tokens
    images: int = 0
    has_questions: bool = False  # some chat's user says anything beside images
    image_tokens: int = 0
    largest_image: int = 0  # in tokens
    image_files: dict[str, Stamp] = field(default_factory=dict)  # all that rows name, as they were then

    def count_chat(self, source: int, chat: Chat) -> None:
        own = chat.arguments or {}
        shared = own if self.template_arguments is None else self.template_arguments
        self.template_arguments = {name: value for name, value in shared.items() if name in own and own[name] == value}
        self.has_tools |= bool(chat.tools) or any("tool_calls" in message for message in chat.messages)
        self.has_questions = self.has_questions or any(map(has_question, chat.messages))
        system = chat.messages[0]["content"] if chat.messages[0]["role"] == "system" else ""
        counts = self.systems.setdefault(str(source), {})
        if system and system not in counts and len(counts) >= FEW_SYSTEMS:
            system = OTHER_SYSTEMS
        counts[system] = counts.get(system, 0) + 1


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _checksum(folder: Path) -> bytes:
    return "".join(sha256(folder / name) for name in (*_FILES, "report.json")).encode()


class StoreWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        files = [self.enter_context((folder / name).open("wb")) for name in _FILES]
        self._tokens, self._rows, self._extras, self._index, self._prompts = files
        self._digest = hashlib.sha256()
        self._row_count = self._extras_size = 0
        self.tokens = 0

    def add(self, rows: Sequence[Example], extras: Sequence[Json], origin: tuple[int, ...], mark: bytes) -> None:
        """One example. `origin` is its row, source, number, prompt and content. `mark` goes into the digest."""
        supervised = answer = 0
        for row, own in zip(rows, extras, strict=True):
            coded = row.coded()
            text = json.dumps(own).encode() + b"\n" if own else b""
            self._tokens.write(coded.data)
            self._digest.update(coded.data)
            self._extras.write(text)
            self._rows.write(np.array((self.tokens, len(coded), self._extras_size, len(text)), _ROW).tobytes())
            self.tokens += len(coded)
            self._extras_size += len(text)
            learned = coded[coded >= 0]
            supervised += len(learned)
            answer = zlib.crc32(learned.data, answer)
        self._digest.update(mark)
        lengths = [len(row.ids) for row in rows]
        entry = self._row_count, len(rows), sum(lengths), max(lengths), supervised, *origin, answer
        self._index.write(np.array(entry, _ENTRY).tobytes())
        self._row_count += len(rows)

    def add_prompts(self, row: int, keys: Iterable[PromptKey]) -> None:
        self._prompts.write(np.array([(row, *key) for key in keys], _PROMPT_KEY).tobytes())

    def finish(self, report: BuildStats) -> None:
        report.digest = self._digest.hexdigest()
        (self._folder / "report.json").write_text(json.dumps(vars(report)), encoding="utf-8")
        self.close()
        (self._folder / "checksum").write_bytes(_checksum(self._folder))


class Store:
    """A cache entry's examples, or the `chosen` ones. It pickles without its tokens."""

    def __init__(self, folder: Path, chosen: np.ndarray | None = None) -> None:
        self.folder = folder
        self._chosen = chosen

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.folder, self._chosen)

    def __len__(self) -> int:
        return len(self._index if self._chosen is None else self._chosen)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the labels of the example's first row."""
        row = self._rows[self._entry(index)["first"]]
        return ids_and_labels(self._tokens[row["start"] :][: row["length"]])

    def rows(self, index: int) -> list[StoredRow]:
        entry = self._entry(index)
        return list(map(self._stored_row, self._rows[entry["first"] :][: entry["count"]]))

    def extra(self, name: str) -> list[object]:
        """That value of each example's first row."""
        return [self._extras_of(row).get(name) for row in self._rows[self.column("first")]]

    def column(self, name: str) -> np.ndarray:
        values = np.asarray(self._index[name])
        return values if self._chosen is None else values[self._chosen]

    def prompt_keys(self) -> np.ndarray:
        """The `row`, and the fields of a PromptKey, for each answer in the rows of these examples."""
        keys = np.fromfile(self.folder / "prompts.bin", _PROMPT_KEY)
        return keys[np.isin(keys["row"], self.column("row"))]

    def split(self, mask: np.ndarray) -> tuple["Store", "Store"]:
        """The examples where `mask` is false, and those where it is true."""
        own = np.arange(len(self)) if self._chosen is None else self._chosen
        return Store(self.folder, own[~mask]), Store(self.folder, own[mask])

    def token_counts(self, size: int) -> np.ndarray:
        """(3, size): how often each id occurs, is followed by another, and has loss, in the whole cache entry."""
        coded = np.zeros(2 * size, np.int64)
        for start in range(0, len(self._tokens), _COUNTED_AT_ONCE):
            coded += np.bincount(self._tokens[start : start + _COUNTED_AT_ONCE] + size, minlength=2 * size)
        anywhere = coded[size:] + coded[:size][::-1]
        last = self._tokens[self._rows["start"] + self._rows["length"] - 1]
        return np.stack(
            [anywhere, anywhere - np.bincount(np.where(last < 0, ~last, last), minlength=size), coded[size:]]
        )

    def is_complete(self) -> bool:
        """And made from the images that are there now."""
        try:
            if (self.folder / "checksum").read_bytes() != _checksum(self.folder):
                return False
            return all(stamp_of(path) == (then and tuple(then)) for path, then in self.report.image_files.items())
        except OSError:
            return False

    def _stored_row(self, row: np.void) -> StoredRow:
        extras = self._extras_of(row)
        photos = [Photo(*fields) for fields in extras.pop(PHOTOS, ())]
        return StoredRow(*ids_and_labels(self._tokens[row["start"] :][: row["length"]]), extras, photos)

    def _entry(self, index: int) -> np.void:
        return self._index[index if self._chosen is None else self._chosen[index]]

    def _extras_of(self, row: np.void) -> Json:
        if not row["extras_length"]:
            return {}
        return json.loads(self._extras[row["extras_start"] :][: row["extras_length"]].tobytes())

    @cached_property
    def _rows(self) -> np.ndarray:
        return np.memmap(self.folder / "rows.bin", _ROW, mode="r")

    @cached_property
    def _extras(self) -> np.ndarray:
        return np.memmap(self.folder / "extras.jsonl", np.uint8, mode="r")

    @cached_property
    def report(self) -> BuildStats:
        return BuildStats(**json.loads((self.folder / "report.json").read_text(encoding="utf-8")))

    @cached_property
    def _index(self) -> np.ndarray:
        return np.memmap(self.folder / "index.bin", _ENTRY, mode="r")

    @cached_property
    def _tokens(self) -> np.ndarray:
        return np.memmap(self.folder / "tokens.bin", _TOKEN, mode="r")


def cached_store(key: object, build: Callable[[Path], None]) -> Store:
    """One process builds a missing entry, while the others wait for it. Users do not share entries."""
    root = cache_root()
    folder = root / f"tokens-{digest_of([key, reader_digest(), os.path.expanduser('~')])[:32]}"
    try:
        if not Store(folder).is_complete():
            make_cache_folder()
            with FileLock(f"{folder}.lock"):
                if not Store(folder).is_complete():
                    shutil.rmtree(folder, ignore_errors=True)
                    _tidy(root)
                    with atomic_folder(folder) as scratch:
                        scratch.chmod(PRIVATE_FOLDER)
                        build(scratch)
                        for file in scratch.iterdir():
                            file.chmod(PRIVATE_FILE)
    except UserError:  # a MissingFileError is an OSError too
        raise
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {root}: {error.strerror or error}. "
            "Set LIGHTNING_LORA_CACHE to another folder."
        ) from error
    with suppress(OSError):
        os.utime(folder)
    return Store(folder)


def reader_digest() -> str:
    return _code_digest(_PACKAGE)


@cache
def _code_digest(package: Path) -> str:
    """A digest of all the code that decides the tokens."""
    code = b"".join(path.read_bytes() for part in ("data", "_chat") for path in sorted((package / part).rglob("*.py")))
    return hashlib.sha256(code + metadata.version("transformers").encode()).hexdigest()


def _tidy(root: Path) -> None:
    """Removes the entries that are no longer used, and closes the rest to other users."""
    remove_unused(_KEEP_SECONDS)
    for folder in [*root.glob(f"tokens-{'?' * 32}"), *root.glob(f".tokens-{'?' * 32}.partial-*")]:
        with suppress(OSError):
            folder.chmod(PRIVATE_FOLDER)
            if time.time() - folder.stat().st_mtime > _KEEP_SECONDS:
                shutil.rmtree(folder)
                Path(f"{folder}.lock").unlink(missing_ok=True)
