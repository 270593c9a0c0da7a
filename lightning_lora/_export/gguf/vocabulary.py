"""A tokenizer under llama.cpp's keys.

llama.cpp has its pre-tokenizers built in, by name. One is chosen only if its rules are those that training ran.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence

from gguf import Keys, TokenType
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerBase

from lightning_lora._export.gguf.family import UnsupportedError
from lightning_lora._export.gguf.file import Metadata
from lightning_lora._system.types import Json

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_WORDS = (_CONTRACTIONS, _LEAD + r"\p{L}+")
_MARKED_WORDS = (_CONTRACTIONS, _LEAD + r"[\p{L}\p{M}]+")
_SIGNS_BUT_MARKS = r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"


def _pattern(words: Sequence[str], digits: str, signs: str) -> str:
    return "|".join([*words, digits, signs, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


_LLAMA3 = _pattern(_WORDS, r"\p{N}{1,3}", _SIGNS)
_GPT4O = _pattern([f"{word}{_CONTRACTIONS}?" for word in _CASED_WORDS], r"\p{N}{1,3}", _SIGNS_AND_SLASHES)
# By the steps that split the text, and by whether a word that is in the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "dbrx",
    ((_pattern(_WORDS, r"\p{N}", _SIGNS), "bytes"), False): "qwen2",
    ((_pattern(_MARKED_WORDS, r"\p{N}", _SIGNS_BUT_MARKS), "bytes"), False): "qwen35",
    ((_pattern(_CASED_WORDS, r"\p{N}", _SIGNS_AND_SLASHES), "bytes"), True): "tekken",
    ((_GPT4O, "bytes"), False): "gpt-4o",
}
_SPACE = "\u2581"  # as SentencePiece writes it
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_UNUSED_MERGE = "[NO MERGES]"  # llama.cpp insists on at least one
# llama.cpp drops the whitespace after special tokens if a model's name matches, and then needs these tokens.
_PHI3_NAME, _PHI3_TOKENS = re.compile("(phi)-?(3)", re.IGNORECASE), {"<unk>", "<s>", "</s>", "<|endoftext|>"}


def vocabulary_metadata(
    tokenizer: PreTrainedTokenizerBase, rows: int, name: str, *, hidden: Collection[int], starts_with_marker: bool
) -> Metadata:
    """For embeddings of so many `rows`. It includes the model's `name`, on which llama.cpp's tokenizer depends.

    Args:
        hidden: The added tokens that llama.cpp is to leave out of an answer's text.
        starts_with_marker: Whether prompts begin with an added token.
    """
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise UnsupportedError(f"its {type(tokenizer).__name__} has no tokenizer.json")
    rules = json.loads(backend.to_str())
    model = rules["model"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise UnsupportedError(f"its tokenizer is a {model['type']} model of a kind that is not known")
    is_sentencepiece = bool(model.get("byte_fallback")) and _SPACE in model["vocab"]
    texts, types = _tokens(rules, rows, hidden, is_sentencepiece=is_sentencepiece)
    strips_spaces = any(token["rstrip"] for token in rules["added_tokens"]) and _PHI3_TOKENS.issubset(texts)
    metadata: Metadata = {
        Keys.General.NAME: _PHI3_NAME.sub(r"\1 \2", name) + " (phi3 tokenizer)" * strips_spaces,
        Keys.Tokenizer.LIST: texts,
        Keys.Tokenizer.TOKEN_TYPE: types,
    }
    return metadata | (_sentencepiece(rules, texts, starts_with_marker) if is_sentencepiece else _byte_level(rules))


def splitting_rules(tokenizer: PreTrainedTokenizerBase, *, starts_with_marker: bool) -> Metadata:
    """The one setting in which files of the same vocabulary differ. Empty for a tokenizer that is not known."""
    try:
        metadata = vocabulary_metadata(tokenizer, 0, "", hidden=(), starts_with_marker=starts_with_marker)
    except UnsupportedError:
        return {}
    key = Keys.Tokenizer.ADD_PREFIX if Keys.Tokenizer.ADD_PREFIX in metadata else Keys.Tokenizer.PRE
    return {key: metadata[key]}


def overrides(metadata: Metadata) -> str:
    """As the value of llama-server's --override-kv."""
    spelled = {key: str(value).lower() if isinstance(value, bool) else value for key, value in metadata.items()}
    return ",".join(f"{key}={type(metadata[key]).__name__}:{value}" for key, value in spelled.items())


def _tokens(rules: Json, rows: int, hidden: Collection[int], *, is_sentencepiece: bool) -> tuple[list[str], list[int]]:
    found = {
        number: (text, TokenType.BYTE if is_sentencepiece and _BYTE.fullmatch(text) else TokenType.NORMAL)
        for text, number in rules["model"]["vocab"].items()
    }
    for token in rules["added_tokens"]:
        number, text = token["id"], token["content"]
        if number in hidden:
            found[number] = text, TokenType.CONTROL
        elif not (is_sentencepiece and _SPACE in text and number in found):  # runs of spaces come from merges
            found[number] = text, TokenType.USER_DEFINED
    listed = [found.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(rows)]
    return [text for text, _ in listed], [int(kind) for _, kind in listed]


def _byte_level(rules: Json) -> Metadata:
    for step in _steps(rules["normalizer"]):
        if step["type"] != "NFC":  # which llama.cpp leaves out, and most text is in already
            raise UnsupportedError(f"its tokenizer has the normalizer {step['type']}")
    steps = tuple(map(_splitting, _steps(rules["pre_tokenizer"])))
    skips_merges = bool(rules["model"].get("ignore_merges"))
    name = _PRE_TOKENIZERS.get((steps, skips_merges))
    if name is None and (steps, not skips_merges) in _PRE_TOKENIZERS and _merges_reach_every_word(rules):
        name = _PRE_TOKENIZERS[steps, not skips_merges]
    if name is None:
        raise UnsupportedError(f"its pre-tokenizer is not one of {', '.join(_PRE_TOKENIZERS.values())}")
    merges = [" ".join(pair) for pair in rules["model"]["merges"]]
    return {Keys.Tokenizer.MODEL: "gpt2", Keys.Tokenizer.PRE: name, Keys.Tokenizer.MERGES: merges or [_UNUSED_MERGE]}


def _merges_reach_every_word(rules: Json) -> bool:
    """If so, it makes no difference whether a word of the vocabulary skips them."""
    vocabulary = rules["model"]["vocab"]
    merging = BPE(vocabulary, [tuple(pair) for pair in rules["model"]["merges"]])
    words = vocabulary.keys() - {token["content"] for token in rules["added_tokens"]}
    return all(len(merging.tokenize(word)) == 1 for word in words)


def _splitting(step: Json) -> str:
    """A pre-tokenizer's step as `_PRE_TOKENIZERS` names it, or else "other"."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "gpt-2" if step["use_regex"] else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return step["pattern"].get("Regex", "other").replace("\r", r"\r").replace("\n", r"\n")
    return "other"


def _sentencepiece(rules: Json, texts: list[str], starts_with_marker: bool) -> Metadata:
    """llama.cpp joins the pair whose result has the highest score, so the scores follow the order of the merges."""
    adds_space = marks_spaces = False
    for step in (*_steps(rules["normalizer"]), *_steps(rules["pre_tokenizer"])):
        kind, is_on_spaces = step["type"], step.get("pattern") == {"String": " "}
        if kind == "Prepend" and step["prepend"] == _SPACE:
            adds_space = True
        elif kind == "Replace" and is_on_spaces and step["content"] == _SPACE:
            marks_spaces = True
        elif kind == "Metaspace" and step["replacement"] == _SPACE and not step["split"]:
            # llama.cpp adds a space either never, or at the start and after every marker.
            scheme, marks_spaces = step["prepend_scheme"], True
            adds_space |= scheme == "always" or (scheme == "first" and not starts_with_marker)
        elif not (kind == "Split" and is_on_spaces and marks_spaces):  # that one finds no space left
            raise UnsupportedError(f"its SentencePiece tokenizer has a step of the kind {kind}")
    merges = rules["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return {
        Keys.Tokenizer.MODEL: "llama",
        Keys.Tokenizer.PRE: "default",
        Keys.Tokenizer.SCORES: [-float(ranks.get(text, len(merges))) for text in texts],
        Keys.Tokenizer.ADD_PREFIX: adds_space,
    }


def _steps(part: Json | None) -> Iterator[Json]:
    if part is not None and part["type"] == "Sequence":
        for inner in part["normalizers" if "normalizers" in part else "pretokenizers"]:
            yield from _steps(inner)
    elif part is not None:
        yield part
