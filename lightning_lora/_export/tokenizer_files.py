"""Saving a tokenizer so that stock AutoTokenizer loads the same one, which `save_pretrained` alone does not ensure."""

import copy
import inspect
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import transformers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from lightning_lora._chat.preamble import exported_templates
from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._chat.prompter import Prompter
from lightning_lora._hub.snapshot import UnavailableError
from lightning_lora._hub.source import ModelSource
from lightning_lora._system.files import read_json, sha256
from lightning_lora._system.logging import notice, quietly
from lightning_lora._system.transformers_internals import is_remote_code
from lightning_lora._system.verdicts import remembered_fault
from lightning_lora.errors import UserError

AnyTokenizer = PreTrainedTokenizerBase
Tokenizer = PreTrainedTokenizerFast | transformers.PreTrainedTokenizer

_SETTINGS_FILE = "tokenizer_config.json"
_SENTENCEPIECE_FILE = "tokenizer.model"
_COMMON_SETTINGS = ("split_special_tokens", "clean_up_tokenization_spaces")
_DROPPED_SETTINGS = ("add_bos_token", "add_eos_token")
_RULES = ("normalizer", "pre_tokenizer", "model", "added_tokens", "decoder")  # of tokenizer.json
_SAMPLES = ("Hello, world! It's 12345.", " two  spaces\n\n\tand a tab ", "naïve cafe\u0301 東京 🙂", "")


def save_tokenizer(
    tokenizer: AnyTokenizer, folder: Path, *, config: PreTrainedConfig | None = None, base: ModelSource | None = None
) -> None:
    """Write the tokenizer's files and load them back. Raises UserError if that gives another tokenizer.

    `config` is that of the model in `folder`, if any: for some models it decides the tokenizer's class.
    `base` is where to look for vocabulary files that are not where the tokenizer came from.
    """
    tokenizer.save_pretrained(folder)
    if not isinstance(tokenizer, Tokenizer):  # such as a processor, which has a format of its own
        return
    _copy_vocabulary_files(tokenizer, folder, base)
    _update_settings(folder, _lost_settings(tokenizer))
    if (folder / _SENTENCEPIECE_FILE).is_file():
        _update_settings(folder, _sentencepiece_settings(tokenizer))
    difference = _difference_on_loading(tokenizer, folder, config)
    if difference and isinstance(tokenizer, PreTrainedTokenizerFast):
        # A model's own class rebuilds the rules. This one takes them from tokenizer.json as they are.
        _update_settings(folder, {"tokenizer_class": "PreTrainedTokenizerFast"})
        difference = _difference_on_loading(tokenizer, folder, config)
    if difference:
        where = f"a merged {config.model_type} model" if config else "the adapter's folder"
        raise UserError(
            f"This {type(tokenizer).__name__} cannot be saved faithfully: loaded from {where} by AutoTokenizer, "
            f"{difference}. Use a tokenizer that AutoTokenizer loads, such as the base's own."
        )


def tokenizer_files(tokenizer: AnyTokenizer | None, config: PreTrainedConfig | None = None) -> dict[str, bytes]:
    """What an adapter's folder gets, by relative path. It is made before training, which then need not load it back.

    Fails if that folder would tokenize differently, and warns if a merged model of `config` would.
    """
    if tokenizer is None:
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_tokenizer(tokenizer, folder)
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        if not (isinstance(config, PreTrainedConfig) and isinstance(tokenizer, Tokenizer)):
            return files
        if _difference_on_loading(tokenizer, folder, config):
            try:
                save_tokenizer(tokenizer, folder, config=config)
            except UserError as error:
                notice(f"The adapter can be exported, but not merged. {error}")
    return files


def write_templates(folder: Path, tokenizer: AnyTokenizer | None, prompt: PromptFormat | None) -> None:
    """Over those that the folder's tokenizer was saved with, so that they prompt as training did. And its processor."""
    if prompt is not None and prompt.images is not None:
        prompt.images.write(folder)
    if prompt is None or not isinstance(tokenizer, Tokenizer) or not (folder / _SETTINGS_FILE).is_file():
        return
    for name, text in exported_templates(Prompter(tokenizer, prompt)).items():
        file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
        write_files({file: text.encode()}, folder)


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    """The inverse of `tokenizer_files`."""
    for name, content in files.items():
        if not (file := (folder / name).resolve()).is_relative_to(folder.resolve()):
            raise UserError(f"The checkpoint is damaged: it names the tokenizer file {name!r}.")
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content)


def _update_settings(folder: Path, changes: dict[str, object]) -> None:
    file = folder / _SETTINGS_FILE
    text = json.dumps(read_json(file) | changes, indent=2, sort_keys=True, ensure_ascii=False)
    file.write_text(text + "\n", encoding="utf-8")


def _lost_settings(tokenizer: Tokenizer) -> dict[str, object]:
    """`save_pretrained` writes only the arguments that a class passes on to its parent, and drops two of those."""
    arguments = inspect.signature(type(tokenizer).__init__).parameters
    names = {name for name in arguments if not name.endswith("_file")}
    names |= {name for name in _COMMON_SETTINGS if getattr(tokenizer, name)}
    names -= {*tokenizer.init_kwargs, *_DROPPED_SETTINGS}
    if not isinstance(tokenizer, PreTrainedTokenizerFast):  # which has them in tokenizer.json
        names |= set(_DROPPED_SETTINGS)
    values = {name: getattr(tokenizer, name, None) for name in names}
    return {name: value for name, value in values.items() if isinstance(value, bool | int | float | str)}


def _sentencepiece_settings(tokenizer: Tokenizer) -> dict[str, object]:
    """What tokenizer.model does not hold, for those who read it in place of tokenizer.json, as llama.cpp does."""
    full, bare = _ids(tokenizer, "a", special=True), _ids(tokenizer, "a", special=False)
    added = tokenizer.added_tokens_decoder.items()
    fields = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
    return {
        "add_bos_token": full != bare and full[0] == tokenizer.bos_token_id,
        "add_eos_token": full != bare and full[-1] == tokenizer.eos_token_id,
        "added_tokens_decoder": {str(at): {name: getattr(token, name) for name in fields} for at, token in added},
    }


def _copy_vocabulary_files(tokenizer: Tokenizer, folder: Path, base: ModelSource | None) -> None:
    names = sorted({_SENTENCEPIECE_FILE, *tokenizer.vocab_files_names.values()} - {"tokenizer.json"})
    for source in filter(None, [_origin(tokenizer), base]):
        files = [file for name in names if not (folder / name).exists() and (file := source.fetch(name))]
        if files and _extends_vocabulary(tokenizer, source):
            for file in files:
                shutil.copyfile(file, folder / file.name)


def _origin(tokenizer: Tokenizer) -> ModelSource | None:
    """The folder that it was loaded from. For a hub id, that is in the cache."""
    files = [tokenizer.init_kwargs.get(name) for name in tokenizer.vocab_files_names]
    folders = [os.path.dirname(file) for file in files if isinstance(file, str)]
    folders.append(tokenizer.init_kwargs.get("name_or_path") or "")
    folder = next(filter(os.path.isdir, folders), None)
    return None if folder is None else ModelSource(os.fspath(folder), trust_remote_code=is_remote_code(type(tokenizer)))


def _extends_vocabulary(tokenizer: Tokenizer, source: ModelSource) -> bool:
    """Whether the source's files describe this vocabulary. A retrained tokenizer still names its ancestor."""
    try:
        with quietly():
            original = source.tokenizer()
    except UnavailableError:
        raise
    except UserError as error:
        notice(f"The vocabulary files of {source.name} are left out, since they cannot be checked: {error}")
        return False
    if original is None:
        return False
    added, vocabulary = original.get_added_vocab(), tokenizer.get_vocab()
    return all(vocabulary.get(token) == number for token, number in original.get_vocab().items() if token not in added)


def _difference_on_loading(tokenizer: Tokenizer, folder: Path, config: PreTrainedConfig | None) -> str | None:
    compare = partial(_load_and_compare, tokenizer, folder, config)
    try:
        if isinstance(tokenizer, PreTrainedTokenizerFast) and type(tokenizer).__module__.startswith("transformers."):
            return remembered_fault([_describe(tokenizer, folder), str(config)], compare)
        return compare()
    except Exception as error:  # whatever it is, the export's users would meet it too
        return f"it fails ({' '.join(str(error).split())[:200]})"


def _describe(tokenizer: PreTrainedTokenizerFast, folder: Path) -> list[object]:
    """All that `_differences` compares, and the files that it is to be loaded from."""
    files = {file.name: sha256(file) for file in folder.iterdir() if file.is_file() and file.suffix != ".safetensors"}
    ids = [_ids(tokenizer, text, special=flag) for text in _sample_texts(tokenizer) for flag in (False, True)]
    return [files, tokenizer.backend_tokenizer.to_str(), ids, tokenizer.bos_token_id, tokenizer.eos_token_id]


def _load_and_compare(tokenizer: Tokenizer, folder: Path, config: PreTrainedConfig | None) -> str | None:
    if config is not None:  # as the folder will give it: transformers goes by the hub id in some
        config = copy.deepcopy(config)
        config.name_or_path = str(folder)
    is_trusted = is_remote_code(type(tokenizer))  # its code is running already
    with quietly():
        loaded = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=is_trusted, mistral_format=False
        )
        return next(_differences(tokenizer, loaded), None)


def _differences(original: Tokenizer, loaded: Tokenizer) -> Iterator[str]:
    if loaded.get_vocab() != original.get_vocab():
        yield "it has another vocabulary"
    for name in ("bos_token_id", "eos_token_id"):
        if getattr(loaded, name) != getattr(original, name):
            yield f"it has another {name}"
    for text in _sample_texts(original):
        if any(_ids(loaded, text, special=flag) != _ids(original, text, special=flag) for flag in (False, True)):
            yield f"it tokenizes {text!r} differently"
    if isinstance(original, PreTrainedTokenizerFast) and isinstance(loaded, PreTrainedTokenizerFast):
        texts = [side.backend_tokenizer.to_str() for side in (original, loaded)]
        if texts[0] == texts[1]:  # parsing them takes seconds
            return
        ours, theirs = map(json.loads, texts)
        yield from (f"its tokenizer.json has another {part}" for part in _RULES if ours[part] != theirs[part])


def _sample_texts(tokenizer: Tokenizer) -> list[str]:
    return [*_SAMPLES, *(f"{token}a{token} a" for token in list(tokenizer.get_added_vocab())[:8])]


def _ids(tokenizer: Tokenizer, text: str, *, special: bool) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=special, verbose=False)
