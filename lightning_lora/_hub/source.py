"""A model's config, tokenizer and weights, from a folder or from one commit on the Hugging Face hub.

transformers is only ever given a folder. Given a hub id, it would treat a file that it cannot fetch as absent,
resolve a branch again for each part, and ask the hub to convert a pickle.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora._hub.files import ModelFiles
from lightning_lora._hub.snapshot import Snapshot, UnavailableError
from lightning_lora._hub.tokenizer_rules import use_rules_of_file
from lightning_lora._system.logging import quietly
from lightning_lora.errors import MissingFileError, UserError

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
# A tokenizer loads without any one of these, but then behaves differently.
_OPTIONAL_TOKENIZER_FILES = ["tokenizer_config.json", "tokenizer.json", "chat_template.jinja"]
_OPTIONAL_TOKENIZER_FILES += ["special_tokens_map.json", "added_tokens.json"]
_TOKENIZER_FILE = re.compile(
    r"[^/]*(token|vocab|merges|tekken|emoji|normalizer)[^/]*\.(json|txt)"
    r"|[^/]*\.(model(\.v\d+)?|tiktoken|spm|codes|jinja)|dict\.txt|additional_chat_templates/[^/]*\.jinja"
)
# Each in the order that transformers looks for them.
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_GGUF_ADVICE = (
    "llama-server runs such a file, and verify and evaluate take it from this disk. "
    "Here, give the run, adapter or model that it was made from."
)


@dataclass(frozen=True)
class ModelSource(ModelFiles):
    """What transformers makes of a model's files."""

    trust_remote_code: bool = False
    allow_pickle: bool = False
    with_vision: bool = False  # also where AutoModelForCausalLM would load only the text part

    def seeing(self) -> Self:
        """With vision, at the same commit."""
        other = replace(self, with_vision=True)
        vars(other).update({name: value for name, value in vars(self).items() if name == "snapshot"})
        return other

    def fetch_all(self, files: Sequence[str]) -> list[Path]:
        """Those of them that the model has. Several are downloaded at once."""
        if not self.is_folder:
            self._fetch_listed(files)
        return list(filter(None, map(self.fetch, files)))

    def folder(self) -> str:
        """The folder that holds the config, any trusted code, and whatever else has been fetched."""
        if (config := self.fetch("config.json")) is None:
            self.refuse_gguf()
            raise UserError(f"{self.name} has no config.json, so it is not a transformers model.")
        self._fetch_code()
        return self.name if self.is_folder else str(config.parent)

    def refuse_gguf(self) -> None:
        """For a source that has no config, as a better message if it has a GGUF file."""
        if any(file.lower().endswith(".gguf") for file in self.listing()):
            raise UserError(f"{self.name} holds a GGUF file. {_GGUF_ADVICE}")

    def config(self) -> PreTrainedConfig:
        folder = self.folder()
        with self.loading("config"):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=self.trust_remote_code)
        config.name_or_path = self.name
        return config

    def tokenizer_folder(self) -> str | None:
        """The folder that holds all of the tokenizer's files. None where the model comes without one."""
        optional = [file for file in _OPTIONAL_TOKENIZER_FILES if self.has(file)]
        found = next((file for file in ("tokenizer_config.json", *_VOCABULARY_FILES) if self.has(file)), None)
        if found is None:
            return None
        if self.is_folder:
            return self.name
        self._fetch_listed([*optional, *filter(_TOKENIZER_FILE.fullmatch, self.snapshot.files), "config.json"])
        self._fetch_code()
        return str(self.snapshot.download(found).parent)

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """None where the model comes without one. transformers would make up an empty tokenizer there."""
        if (folder := self.tokenizer_folder()) is None:
            return None
        with self.loading("tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder,
                config=self._config_for_tokenizer(),
                trust_remote_code=self.trust_remote_code,
                mistral_format=False,  # mistral-common's tokenizer, where that is installed, has no chat template
            )
            use_rules_of_file(tokenizer, Path(folder, "tokenizer.json"))
        if set(tokenizer.get_vocab()) <= set(tokenizer.get_added_vocab()):
            raise UserError(f"The tokenizer of {self.name} has no vocabulary. Is its tokenizer.json missing?")
        tokenizer.name_or_path = self.name
        return tokenizer

    def model(self, auto_class: type[transformers.AutoModel], **options: Any) -> tuple[PreTrainedModel, list[str]]:
        """What `from_pretrained` gives with `options`, and the weights that it found missing."""
        folder = self.folder()
        self.fetch_weights()
        self.fetch_companions()
        options |= {"trust_remote_code": self.trust_remote_code, "use_safetensors": None if self.allow_pickle else True}
        with self.loading("weights"):
            model, report = auto_class.from_pretrained(folder, output_loading_info=True, **options)
        model.name_or_path = model.config.name_or_path = self.name
        return model, sorted(report["missing_keys"])

    def fetch_companions(self) -> None:
        """The small files that go with the weights, so that whatever comes next also works offline."""
        if self.is_folder:
            return
        self.fetch("generation_config.json")
        self._fetch_listed(["adapter_config.json", "adapter_model.safetensors"])  # transformers applies these
        with suppress(UnavailableError):  # whoever needs one of these asks for it again, and fails then
            self._fetch_listed(["README.md", *PROCESSOR_FILES, *filter(_TOKENIZER_FILE.fullmatch, self.snapshot.files)])

    @contextmanager
    def loading(self, part: str) -> Iterator[None]:
        """Turn a failure to load `part` of the model into a short message."""
        try:
            yield
        except (UserError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, RuntimeError) and "memory" in str(error):
                raise
            if "trust_remote_code" in str(error):
                message = f"{self.name} needs to run code of its own. If you trust it, set trust_remote_code to true."
                raise UserError(message, setting="trust_remote_code") from error
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise UserError(f"Cannot load the {part} of {self.name}: {reason}") from error

    @cached_property
    def snapshot(self) -> Snapshot:
        if os.path.isfile(self.name) and self.name.lower().endswith(".gguf"):
            raise UserError(f"{self.name} is a GGUF file. {_GGUF_ADVICE}")
        if os.path.isfile(self.name):
            raise UserError(f"{self.name} is a file. Give the folder of a model or an adapter, or a hub id.")
        if not may_be_hub_id(self.name):
            raise MissingFileError(f"There is no folder {self.name!r}.")
        return Snapshot.of(self.name, self.revision)

    def _config_for_tokenizer(self) -> PreTrainedConfig | None:
        """transformers chooses the tokenizer of some models by the hub id in their config."""
        if self.is_folder or "config.json" not in self.snapshot.files:
            return None
        try:
            return self.config()
        except UserError:  # a tokenizer is useful even where its model cannot be loaded
            return None

    def fetch_weights(self) -> None:
        """Raises UserError if there are none that may be loaded."""
        named = getattr(self.config(), "transformers_weights", None)
        first = next(filter(self.has, [named] if named else [*_SAFETENSORS, *_PICKLES]), None)
        if first and first.removesuffix(".index.json").endswith(".bin") and not self.allow_pickle:
            raise UserError(f"{self.name} has weights only as a pickle. If you trust it, set allow_pickle to true.")
        if first is None:
            raise MissingFileError(f"Cannot load the weights of {self.name}: it has no {named or _SAFETENSORS[0]}.")
        if self.is_folder:
            return
        file = self.snapshot.download(first)
        if first.endswith(".index.json"):
            with self.loading("weights"):
                shards = sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
            if lost := [shard for shard in shards if not self.has(shard)]:
                raise MissingFileError(f"{self.name} is missing {len(lost)} of its shards, such as {lost[0]}.")
            self._fetch_listed(shards)

    def _fetch_code(self) -> None:
        if self.trust_remote_code and not self.is_folder:
            self._fetch_listed(file for file in self.snapshot.files if file.endswith(".py"))

    def _fetch_listed(self, files: Iterable[str]) -> None:
        pool = ThreadPoolExecutor(8)
        try:
            list(pool.map(self.snapshot.download, sorted(self.snapshot.files.intersection(files))))
        finally:
            pool.shutdown(cancel_futures=True)  # after a failure or Ctrl-C, no further download starts


def may_be_hub_id(name: str) -> bool:
    return bool(name) and not name.startswith((".", "/", "~")) and name.count("/") <= 1


def max_positions(config: PreTrainedConfig) -> int | None:
    """The longest row that the model is made for, if its config says."""
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def cached_config(base: str | None, revision: str | None) -> transformers.PreTrainedConfig | None:
    """The base's config if it is on this disk. An export may name a base that does not exist."""
    if not base:
        return None
    try:
        with quietly():
            return transformers.AutoConfig.from_pretrained(
                base, revision=revision, local_files_only=True, trust_remote_code=False
            )
    except (OSError, ValueError):
        return None
