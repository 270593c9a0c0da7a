"""From a prompt to the token ids that a model was trained to go on from, and from its answer back to text."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from lightning_lora._chat.prompt import PromptRenderer
from lightning_lora.errors import UserError

Prompt = str | Sequence[Mapping[str, Any]]

_END_OF_TEXT = 3  # what ends an answer in training on bytes


class Prompter:
    """Without a tokenizer, tokens are UTF-8 bytes and a chat takes the plain template's form."""

    def __init__(
        self,
        tokenizer: Any,
        template_kwargs: Mapping[str, Any] | None = None,
        stop_token_ids: Sequence[int] = (),
        *,
        date: str | None = None,
        raw: bool = False,
    ) -> None:
        """`date` is the template's today. With `raw`, or without a template, a prompt is text to go on with."""
        self.tokenizer = tokenizer
        self._can_chat = tokenizer is None or bool(getattr(tokenizer, "chat_template", None))
        self.raw = raw or not self._can_chat
        self._arguments = dict(template_kwargs or {})
        self._day = (datetime.now() if date is None else datetime.fromisoformat(date)).date()
        own = _END_OF_TEXT if tokenizer is None else tokenizer.eos_token_id
        self.stops = {token for token in (*stop_token_ids, own) if token is not None}

    @classmethod
    def as_trained(cls, tokenizer: Any, data: Mapping[str, Any], *, raw: bool | None = None) -> "Prompter":
        """`data` is a data module's description."""
        stops, raw = data.get("stop_token_ids", ()), data.get("format") == "text" if raw is None else raw
        return cls(tokenizer, data.get("chat_template_kwargs"), stops, date=data.get("template_date"), raw=raw)

    def encode(self, prompt: Prompt, *, system: str | None = None, tools: Any = None) -> list[int]:
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise UserError("The prompt is empty.")
        if self.raw:
            if not isinstance(prompt, str) or system is not None or tools:
                why = "Raw text has no turns" if self._can_chat else "This model has no chat template"
                raise UserError(f"{why}, so it takes one text: no messages, system prompt or tools.")
            return self._ids(prompt, special=True)
        messages = _messages(prompt)
        if system is not None:
            if messages[0]["role"] == "system":
                raise UserError("The messages begin with a system turn, and another system prompt is given too.")
            messages.insert(0, {"role": "system", "content": system})
        return self._ids(self._render(messages, tools), special=False)

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """In raw text, a token's leading space can depend on those that it comes `after`."""
        if self.tokenizer is None:
            return bytes(token if token < 256 else 0xFF for token in ids).decode(errors="replace")
        context = list(after[-4:]) if self.raw else []
        before, whole = (
            self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False) for tokens in (context, [*context, *ids])
        )
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids)

    def _ids(self, text: str, *, special: bool) -> list[int]:
        try:
            encoded = text.encode()
        except UnicodeError:
            raise UserError("The prompt holds bytes that are not UTF-8.") from None
        if self.tokenizer is None:
            return list(encoded)
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        bos = self.tokenizer.bos_token_id
        wants_bos = special and self.tokenizer.encode("a")[:1] == [bos] and ids[:1] != [bos]
        return [bos, *ids] if wants_bos else ids

    def _render(self, messages: list[dict[str, Any]], tools: Any) -> str:
        if self.tokenizer is None:
            ends = {"assistant": chr(_END_OF_TEXT)}
            turns = (f"### {m['role'].capitalize()}:\n{m['content']}{ends.get(m['role'], '')}\n\n" for m in messages)
            return "".join(turns) + "### Assistant:\n"
        return self._renderer.render(messages, tools)

    @cached_property
    def _renderer(self) -> PromptRenderer:
        return PromptRenderer(self.tokenizer, self._arguments, self._day)


def _messages(prompt: Any) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence) or not all(isinstance(turn, Mapping) and "role" in turn for turn in prompt):
        raise UserError('A prompt is text, or a list of messages such as {"role": "user", "content": "Hello"}.')
    return [dict(turn) for turn in prompt]
