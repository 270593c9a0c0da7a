"""Splitting text by the rules in a model's own tokenizer.json.

A model's tokenizer class in transformers builds its rules anew, and they need not be the file's: SmolLM2's lose the
rule for digits. The model was trained with the file's, and SGLang and published GGUF files use them.
"""

import copy
import shutil
import tempfile
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from lightning_lora._system.logging import quietly

_PARTS = ("normalizer", "pre_tokenizer", "model", "decoder")
_REBUILT = "rebuilt_rules"  # the attribute that keeps the parts which the file's have replaced
_SAMPLES = (
    "Steps:\n\n1. Add 1234567 and 3.14159;  12  345 x2 10th\t7\r\n\r\n8",
    "  two spaces, a  b   c \n \n\n\tand the end ",
    "I'm sure they'LL say IT'S camelCase: {\"a\": [x**2, -x]} ==> ok?!...\n//\n/x",
    "Caf\u00e9 cafe\u0301 \ufb01 \u00b2 \u041f\u0440\u0438\u0432\u0435\u0442 \u4e16\u754c\u3002a\u00a0b \U0001f600",
)
_ADDED_TOKENS_TRIED = 4


def use_rules_of_file(tokenizer: PreTrainedTokenizerBase, file: Path) -> None:
    """Changes the tokenizer, if it would split text otherwise than `file` does."""
    if not isinstance(tokenizer, PreTrainedTokenizerFast) or not file.is_file():
        return
    backend = tokenizer.backend_tokenizer
    own = Tokenizer.from_file(str(file))
    if _split_alike(backend, own) or not _can_be_exported(file.with_name("config.json")):
        return
    setattr(tokenizer, _REBUILT, {part: getattr(backend, part) for part in _PARTS})
    for part in _PARTS:
        setattr(backend, part, getattr(own, part))


def has_rebuilt_form(tokenizer: PreTrainedTokenizerBase | None) -> bool:
    return bool(getattr(tokenizer, _REBUILT, None))


def as_rebuilt(tokenizer: PreTrainedTokenizerBase | None) -> PreTrainedTokenizerBase | None:
    """With the rules of transformers' class, for a run that was trained on those."""
    if not isinstance(tokenizer, PreTrainedTokenizerFast) or not has_rebuilt_form(tokenizer):
        return tokenizer
    rebuilt = copy.deepcopy(tokenizer)
    for part, rules in vars(rebuilt).pop(_REBUILT).items():
        setattr(rebuilt.backend_tokenizer, part, rules)
    return rebuilt


def have_same_rules(first: PreTrainedTokenizerBase | None, second: PreTrainedTokenizerBase | None) -> bool:
    if isinstance(first, PreTrainedTokenizerFast) and isinstance(second, PreTrainedTokenizerFast):
        return _split_alike(first.backend_tokenizer, second.backend_tokenizer)
    return type(first) is type(second)


def _can_be_exported(config: Path) -> bool:
    """For some types of model, transformers takes its own class whatever the files say.

    It would do so for a merged model too. Only that class's rules are then the same wherever the model is served.
    """
    with tempfile.TemporaryDirectory() as folder, quietly():
        if config.is_file():
            shutil.copyfile(config, Path(folder, config.name))
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE({"a": 0}, []))).save_pretrained(folder)
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    return type(loaded) is PreTrainedTokenizerFast


def _split_alike(first: Tokenizer, second: Tokenizer) -> bool:
    """The pieces are compared too, since few texts show a different split in their ids."""
    added = [token.content for token in second.get_added_tokens_decoder().values()][:_ADDED_TOKENS_TRIED]
    after_added = [f"{token}a{token} a{token}\na" for token in added]
    if any(_ids(first, text) != _ids(second, text) for text in (*_SAMPLES, *after_added)):
        return False
    return all(_pieces(first, text) == _pieces(second, text) for text in _SAMPLES)


def _ids(backend: Tokenizer, text: str) -> list[int]:
    encoding = backend.encode(text, add_special_tokens=False)
    return [token for token, is_real in zip(encoding.ids, encoding.attention_mask, strict=True) if is_real]


def _pieces(backend: Tokenizer, text: str) -> list[str]:
    if backend.normalizer is not None:
        text = backend.normalizer.normalize_str(text)
    if backend.pre_tokenizer is None:
        return [text]
    return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
