"""What a checkpoint keeps of its data, and whether a run may go on with the data as it is now."""

import json
import os
from dataclasses import dataclass

from lightning_lora._stored.run_record import EarlierStage
from lightning_lora._system.checkpoint_io import FORMAT_VERSION
from lightning_lora._system.types import Json
from lightning_lora.data._corpus import Corpus
from lightning_lora.data._formats.detect import Columns
from lightning_lora.data._tokens.cache import digest_of
from lightning_lora.errors import UserError, refuse_changes

_ENTRIES_KEY = "the entries' settings"
# With these a user answers a row that is now refused.
_WAYS_TO_READ = ("columns", "on_bad_row")


@dataclass(frozen=True)
class DataState:
    date: str  # that the chat template sees
    settings: Json  # by the words for them in an error. A key that a checkpoint lacks is not compared
    tokens: str
    reader: str | None  # a digest of the code that read the rows
    earlier: EarlierStage | None
    rebuilt_tokenizer: bool
    takes_first_rows: bool = False
    format_version: int = FORMAT_VERSION


def fixed_settings(corpus: Corpus) -> Json:
    """Those with which the corpus gives the same batches."""
    parts = corpus.parts
    own = [entry for part in parts.values() for entry in part.entries if entry.has_settings]
    entries = [
        {
            "weight": float(one.weight),
            "columns": compared_columns(one.columns),
            "system": one.system,
            "max_rows": one.max_rows,
        }
        for one in own
    ]
    return {
        **{_content_key(name): part.content_digest[:16] for name, part in parts.items()},
        "val": "given" if "val" in parts else "held out",
        "the tokenizer": corpus.renderer.encoder.vocabulary_digest[:16],
        "the chat template": digest_of(corpus.renderer.template.source)[:16],
        "max_length": corpus.settings.max_length if corpus.settings.truncates else None,
        "image_size": corpus.prompt_format.images and corpus.prompt_format.images.size,
        "train_on": corpus.settings.train_on,
        _ENTRIES_KEY: json.dumps(entries),
        "on_bad_row": corpus.settings.on_bad_row,
        "the objective's kind of data": corpus.settings.preference or "supervised",
    }


def compared_columns(columns: Columns | None) -> Json | None:
    """Named columns read no images, whether or not they say so."""
    return None if columns is None else {role: names for role, names in columns.items() if names or role != "images"}


def tokens_digest(corpus: Corpus) -> str:
    return digest_of([part.store.report.digest for part in corpus.parts.values()])[:16]


def check_resume(corpus: Corpus, saved: DataState, now: DataState) -> bool:
    """Refuses data or settings that the user has changed. True if another release reads the same data otherwise."""
    has_other_reader = saved.reader != now.reader
    is_reread = has_other_reader and saved.tokens != now.tokens
    may_differ = [*_WAYS_TO_READ] if has_other_reader else []
    may_differ += [_ENTRIES_KEY, *_chosen_by_reader(corpus)] if is_reread else []
    compared = {key: value for key, value in now.settings.items() if key not in may_differ}
    files = {_content_key(name): part.sources.name for name, part in corpus.parts.items()}

    def with_file_names(settings: Json) -> Json:
        return {f"{key} ({files[key]})" if key in files else key: value for key, value in settings.items()}

    refuse_changes(with_file_names(saved.settings), with_file_names(compared))
    if saved.tokens != now.tokens and not is_reread:
        raise UserError(
            f"Cannot resume from this checkpoint: {', '.join(files.values())} now gives other tokens, because the "
            "tokenizer's rules, an image, the encoding or a library changed. Change it back, or start a new run."
        )
    return is_reread


def _chosen_by_reader(corpus: Corpus) -> list[str]:
    """Which of a folder's files are read, and for which split, is not the user's choice alone."""
    keys = []
    for name, part in corpus.parts.items():
        paths = [entry.path for entry in part.entries if isinstance(entry.path, str | os.PathLike)]
        if not all(os.path.isfile(os.path.expanduser(path)) for path in paths):
            keys += [_content_key(name), "val"]
    return keys


def _content_key(split: str) -> str:
    return f"the content of {split}"
