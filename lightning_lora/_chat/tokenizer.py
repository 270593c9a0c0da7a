"""Text to token ids, with the way from a span of characters to a span of tokens."""

import hashlib
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

from lightning_lora.errors import UserError

Span = tuple[int, int]


def byte_tokenizer() -> Any:
    """UTF-8 bytes as the ids 0 to 255. A turn ends with 3, ASCII's end of text."""
    import tokenizers
    import transformers

    vocabulary = {chr(byte) if byte < 128 else f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="\x03")


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the prefix that the two share."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


class Encoder:
    """Reads a transformers tokenizer and leaves it as it was."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "apply_chat_template"):
            raise UserError(f"tokenizer must be a transformers tokenizer or its name, not {type(tokenizer).__name__}.")
        if type(tokenizer).__name__.startswith("MistralCommon"):
            raise UserError("A mistral-common tokenizer has no chat template. Load it with mistral_format=False.")
        self.tokenizer = tokenizer
        self.added: dict[str, int] = dict(tokenizer.get_added_vocab())
        self.added |= {token: tokenizer.convert_tokens_to_ids(token) for token in tokenizer.all_special_tokens}
        self.added_ids = set(self.added.values())
        self.eos: int | None = tokenizer.eos_token_id
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend is not None and (self._backend.truncation or self._backend.padding):
            self._backend = type(self._backend).from_str(self._backend.to_str())
            self._backend.no_truncation()
            self._backend.no_padding()
        marked = self._backend.encode("a").ids if self._backend is not None else tokenizer.encode("a")
        self.bos: int | None = tokenizer.bos_token_id if marked[:1] == [tokenizer.bos_token_id] else None

    @cached_property
    def control_tokens(self) -> re.Pattern[str]:
        """Matches text that would be read as a special token."""
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, special)) or "(?!)")

    def vocabulary_digest(self) -> str:
        """Stays the same from one version of the libraries to the next."""
        return hashlib.sha256(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()

    def rules_digest(self) -> str:
        rules = self._backend.to_str() if self._backend is not None else repr(self.tokenizer.init_kwargs)
        special = sorted(self.tokenizer.special_tokens_map.items())
        split = getattr(self.tokenizer, "split_special_tokens", False)
        return hashlib.sha256(ascii((type(self.tokenizer).__name__, rules, special, split)).encode()).hexdigest()

    def ids(self, text: str) -> list[int]:
        if self._backend is not None:
            return self._backend.encode(text, add_special_tokens=False).ids
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> list[tuple[list[int], list[Span]]]:
        """Each text's ids, and for each of its spans of characters the tokens that touch it."""
        if self._backend is None:
            return [self._encode_by_prefixes(text, wanted) for text, wanted in zip(texts, spans, strict=True)]
        encoded = []
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        for text, wanted, encoding in zip(texts, spans, encodings, strict=True):
            ids, offsets, found = encoding.ids, encoding.offsets, []
            for start, end in wanted:
                first = bisect_right(offsets, start, key=itemgetter(1))
                if first < len(ids) and offsets[first][0] < start and ids[first] in self.added_ids:
                    first += text[start : offsets[first][1]].isspace()  # a role marker that swallows white space
                found.append((first, bisect_left(offsets, end, key=itemgetter(0))))
            encoded.append((ids, found))
        return encoded

    def _encode_by_prefixes(self, text: str, spans: Sequence[Span]) -> tuple[list[int], list[Span]]:
        """For tokenizers written in Python, which give no offsets."""
        ids = self.ids(text)
        return ids, [(common_length(ids, self.ids(text[:start])), len(self.ids(text[:end]))) for start, end in spans]
