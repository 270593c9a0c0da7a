"""Tokenizing text, and mapping spans of characters to spans of tokens."""

import hashlib
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter

from tokenizers import Encoding, Tokenizer, decoders, models
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from lightning_lora.errors import UserError

Span = tuple[int, int]
_BEFORE, _AFTER = 48, 12  # characters that can have a say in where a token ends
_MAX_KNOWN = 4096


def byte_tokenizer() -> PreTrainedTokenizerBase:
    """UTF-8 bytes as the ids 0 to 255. EOS is 3, ASCII's end of text."""
    vocabulary = {chr(byte) if byte < 128 else f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="\x03")


def decode(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the shared prefix."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


class Encoder:
    """Wraps a transformers tokenizer without changing it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not hasattr(tokenizer, "apply_chat_template"):
            raise UserError(f"tokenizer must be a transformers tokenizer or its name, not {type(tokenizer).__name__}.")
        if type(tokenizer).__name__.startswith("MistralCommon"):
            raise UserError("A mistral-common tokenizer has no chat template. Load it with mistral_format=False.")
        self.tokenizer = tokenizer
        self.added: dict[str, int] = dict(tokenizer.get_added_vocab())
        self.added |= zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
        self.added_ids = set(self.added.values())
        self._known_ids: dict[str, list[int]] = {}
        self.eos: int | None = tokenizer.eos_token_id
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend is not None and (self._backend.truncation or self._backend.padding):
            self._backend = type(self._backend).from_str(self._backend.to_str())
            self._backend.no_truncation()
            self._backend.no_padding()
        sample = tokenizer.encode("a") if self._backend is None else self._backend.encode("a").ids
        adds_bos = sample[:1] == [tokenizer.bos_token_id]
        self.bos: int | None = tokenizer.bos_token_id if adds_bos else None

    @cached_property
    def control_tokens(self) -> re.Pattern[str]:
        """Matches text that would be read as a special token."""
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, special)) or "(?!)")

    @cached_property
    def vocabulary_digest(self) -> str:
        """Stable across library versions, so checkpoints store it."""
        return hashlib.sha256(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()

    @cached_property
    def rules_digest(self) -> str:
        """May change with a library's version, so only the cache key uses it."""
        rules = self._backend.to_str() if self._backend is not None else repr(self.tokenizer.init_kwargs)
        special = sorted(self.tokenizer.special_tokens_map.items())
        split = getattr(self.tokenizer, "split_special_tokens", False)
        return hashlib.sha256(ascii((type(self.tokenizer).__name__, rules, special, split)).encode()).hexdigest()

    def ids(self, text: str) -> list[int]:
        if self._backend is not None:
            return self._backend.encode(text, add_special_tokens=False).ids
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode(self, texts: Sequence[str], spans: Sequence[list[Span]]) -> list[tuple[list[int], list[Span]]]:
        """Each text's ids, and for each of its character spans the tokens that overlap it."""
        if self._backend is None:
            return list(map(self._encode_by_prefixes, texts, spans))
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return list(map(self._encode_by_offsets, texts, spans, encodings))

    def _encode_by_offsets(self, text: str, spans: list[Span], encoding: Encoding) -> tuple[list[int], list[Span]]:
        ids, offsets, token_spans = encoding.ids, encoding.offsets, []
        for start, end in spans:
            first = bisect_right(offsets, start, key=itemgetter(1))
            straddles = first < len(ids) and offsets[first][0] < start
            if straddles and ids[first] in self.added_ids and text[start : offsets[first][1]].isspace():
                first += 1  # a role marker that absorbs the whitespace after it
            token_spans.append((first, bisect_left(offsets, end, key=itemgetter(0))))
        if not spans or not 0 < (start := spans[-1][0]) < len(text):
            return ids, token_spans
        nearest = range(token_spans[-1][0] - 1, max(-1, token_spans[-1][0] - 8), -1)
        marker = next((offsets[at][0] for at in nearest if ids[at] in self.added_ids), 0)
        if self.parts_at(text, start, since=marker):
            return ids, token_spans
        return self._after_prompt(self.ids(text[:start]), ids, token_spans)

    def parts_at(self, text: str, start: int, since: int = 0) -> bool:
        """Whether what follows `start` leaves the tokens before it as they are. A token begins at `since`."""
        before = text[max(since, start - _BEFORE) : start]
        own = self._short_ids(before)
        return self._short_ids(before + text[start : start + _AFTER])[: len(own)] == own

    def _short_ids(self, text: str) -> list[int]:
        if text not in self._known_ids:
            if len(self._known_ids) > _MAX_KNOWN:
                self._known_ids.clear()
            self._known_ids[text] = self.ids(text)
        return self._known_ids[text]

    def _after_prompt(self, prompt: list[int], ids: list[int], spans: list[Span]) -> tuple[list[int], list[Span]]:
        """The same text, beginning with the `prompt`'s own tokens. The token that straddles its end is taken apart."""
        assert self._backend is not None
        shared = end = common_length(prompt, ids)
        tail, spelled = "".join(map(self._backend.id_to_token, prompt[shared:])), ""
        while len(spelled) < len(tail) and end < len(ids):
            spelled += self._backend.id_to_token(ids[end])
            end += 1
        if not tail or not spelled.startswith(tail):
            return ids, spans
        rest = [token.id for token in self._backend.model.tokenize(spelled[len(tail) :])] if spelled != tail else []
        parted = prompt + rest + ids[end:]
        return parted, [*spans[:-1], (len(prompt), spans[-1][1] + len(parted) - len(ids))]

    def _encode_by_prefixes(self, text: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
        """For tokenizers written in Python, which give no offsets."""
        ids = self.ids(text)
        return ids, [(common_length(ids, self.ids(text[:start])), len(self.ids(text[:end]))) for start, end in spans]
