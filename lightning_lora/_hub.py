"""A model's config and tokenizer, from a folder or the Hugging Face hub, without its weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import errors as hub_errors

from lightning_lora.errors import MissingFileError, UserError

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")


@dataclass(frozen=True)
class Source:
    """Where a model's files are."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.name)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for any `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def config(self) -> Any:
        self._check_path()
        with self.explained("config"):
            return transformers.AutoConfig.from_pretrained(self.name, **self.options)

    def commit(self) -> str | None:
        """The hub commit that `revision` stands for; for a folder, `revision` as given."""
        if self.is_folder:
            return self.revision
        with self.explained("config"):
            cached = transformers.utils.cached_file(self.name, "config.json", revision=self.revision)
        return Path(str(cached)).parent.name

    def tokenizer(self) -> Any | None:
        """None where the model comes without one. transformers would make up an empty tokenizer there."""
        self._check_path()
        with self.explained("tokenizer"):
            if not any(self._has(file) for file in ("tokenizer_config.json", *_VOCABULARY_FILES)):
                return None
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **self.options)
        if set(tokenizer.get_vocab()) <= set(tokenizer.get_added_vocab()):
            raise UserError(f"The tokenizer of {self.name} has no vocabulary. Is its tokenizer.json missing?")
        return tokenizer

    @contextmanager
    def explained(self, part: str) -> Iterator[None]:
        """Turn a failure to load `part` of the model into a short message."""
        try:
            yield
        except (UserError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, RuntimeError) and "memory" in str(error):
                raise
            raise UserError(self._explain(part, error)) from error

    def _has(self, file: str) -> bool:
        if self.is_folder:
            return Path(self.name, file).is_file()
        try:
            return transformers.utils.cached_file(self.name, file, revision=self.revision) is not None
        except OSError as error:
            if any(isinstance(cause, hub_errors.EntryNotFoundError) for cause in _causes(error)):
                return False
            raise

    def _check_path(self) -> None:
        if os.path.isfile(self.name):
            raise UserError(f"{self.name} is a file. Give the model's folder, which holds config.json, or a hub id.")
        if not self.is_folder and (self.name.startswith((".", "/", "~")) or self.name.count("/") > 1 or not self.name):
            raise MissingFileError(f"There is no model folder {self.name!r}.")

    def _explain(self, part: str, error: BaseException) -> str:
        causes = _causes(error)
        if self.is_folder and part == "config" and not Path(self.name, "config.json").is_file():
            return f"{self.name} has no config.json, so it is not a transformers model."
        if any(isinstance(cause, hub_errors.GatedRepoError) for cause in causes):
            return (
                f"{self.name} is gated. Ask for access at https://huggingface.co/{self.name}, then run `hf auth login`."
            )
        if any(isinstance(cause, hub_errors.RevisionNotFoundError) for cause in causes):
            return f"{self.name} has no revision {self.revision!r}."
        if any(isinstance(cause, hub_errors.RepositoryNotFoundError) for cause in causes):
            return f"{self.name} is neither a folder nor a model on the hub. If it is private, run `hf auth login`."
        if "trust_remote_code" in str(error):
            return f"{self.name} needs to run code of its own. If you trust it, set trust_remote_code to true."
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        if not self.is_folder and part == "config" and isinstance(error, OSError):
            return (
                f"{self.name} is not a folder, and the hub did not give a model of that name. Check the name and "
                f"the connection; for a gated or private model, run `hf auth login`. ({reason})"
            )
        return f"Cannot load the {part} of {self.name}: {reason}"


def max_positions(config: Any) -> int | None:
    """The longest row that the model is made for, where its config tells."""
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def _causes(error: BaseException | None) -> list[BaseException]:
    chain = []
    while error is not None:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain
