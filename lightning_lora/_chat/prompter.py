"""From a prompt to token ids and back, in the format that training used."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from textwrap import shorten

from transformers import PreTrainedTokenizerBase
from transformers.utils import get_json_schema

from lightning_lora._chat.conversation import Conversation, Prompt
from lightning_lora._chat.image_format import ImageFormat
from lightning_lora._chat.image_processing import ImageProcessing
from lightning_lora._chat.image_turns import image_parts, photos_of
from lightning_lora._chat.messages import Chat, Message, assistant_turn, read_tools, user_turn
from lightning_lora._chat.photos import SUFFIXES
from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._chat.reasoning import CLOSING, OPENING
from lightning_lora._chat.render import ChatRenderer, read_prompt
from lightning_lora._chat.tokenizer import byte_tokenizer, decode
from lightning_lora._chat.values import BadRowError
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

MAX_CHARACTERS = 1_000_000
_ANSWER, _THOUGHT = "\u2603", "\u2604"  # placeholders that no template has


class Prompter:
    """Without a tokenizer, tokens are UTF-8 bytes. With `raw`, or no chat template, a prompt is text to continue."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        format: PromptFormat | None = None,
        *,
        raw: bool | None = None,
        images: Callable[[], ImageFormat] | None = None,
    ) -> None:
        """`images` gives the format for those, where training had none."""
        self.format = format or PromptFormat()
        self.on_bytes = tokenizer is None
        self.tokenizer = byte_tokenizer() if tokenizer is None else tokenizer
        self._can_chat = self.on_bytes or bool(getattr(tokenizer, "chat_template", None))
        self.raw = (self.format.is_text if raw is None else raw) or not self._can_chat
        self.stops = {*self.format.stop_token_ids, self.tokenizer.eos_token_id} - {None}
        image_format = self.format.images or images
        self.images = None if image_format is None else ImageProcessing(image_format, self.tokenizer)

    def encode(self, conversation: Conversation) -> list[int]:
        """The tokens of its prompt, up to where the answer begins. Those of an image are its key."""
        prompt, system, tools = conversation.prompt, conversation.system, conversation.tools
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise UserError("The prompt is empty.")
        if self.format.asks_with_images_alone and isinstance(prompt, str) and prompt.strip().lower().endswith(SUFFIXES):
            raise UserError(
                f"The model would see the name {prompt[-200:]}, not the image. Give it as {setting('image')}."
            )
        if not self.raw:
            messages = _messages(prompt, system, self.format)
            ids = self._ids(self._render(messages, tools, conversation.arguments))
            if self.images is None or not image_parts(messages):
                return ids
            return self.images.keyed(ids, photos_of(read_prompt(messages))).tolist()
        if not isinstance(prompt, str) or system or tools:
            why = "Raw text has no turns" if self._can_chat else "This model has no chat template"
            raise UserError(f"{why}, so it takes one text: no messages, system prompt or tools.")
        ids, bos = self._ids(prompt), self.tokenizer.bos_token_id
        adds_bos = self.tokenizer.encode("a")[:1] == [bos]
        return [bos, *ids] if adds_bos and ids[:1] != [bos] else ids

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """In raw text, a token's leading space can depend on the tokens that it comes `after`."""
        if self.on_bytes:
            return bytes(min(token, 0xFF) for token in ids).decode(errors="replace")
        if self.images is not None and (photos := self.images.photos_in(ids)):
            return self.images.shortened(decode(self.tokenizer, self.images.plain(ids).tolist()), photos)
        context = list(after[-4:]) if self.raw else []
        before, whole = decode(self.tokenizer, context), decode(self.tokenizer, [*context, *ids])
        return whole.removeprefix(before) if whole.startswith(before) else self.decode(ids)

    def before_stop(self, ids: Iterable[int]) -> list[int]:
        return list(takewhile(lambda token: token not in self.stops, ids))

    def count_tokens(self, text: str) -> int:
        return len(self._ids(text))

    def answer_text(self, chat: Chat) -> str:
        """The last turn of a chat. One with tool calls is spelled as the chat template has it."""
        if "tool_calls" not in chat.messages[-1]:
            return (chat if self.raw else self.renderer.without_final_stops(chat)).messages[-1]["content"]
        if self.raw:
            raise UserError("The answer is a tool call, and this model has no chat template that could write one.")
        try:
            return self.decode(self.before_stop(self._ids(self.renderer.render_answer(chat))))
        except BadRowError as error:
            raise UserError(f"The answer cannot be used: {error.cause}.") from None

    def final_text(self, answer: str) -> str:
        """An answer without its reasoning, and without the tags that the template puts around every answer."""
        openings, closing = self._answer_tags
        for opening in openings:
            answer = answer.rpartition(opening)[2]
        return answer.strip().removesuffix(closing).strip()

    @property
    def may_think(self) -> bool:
        has_tag = not self.raw and OPENING in self.renderer.template.text
        return has_tag and self.format.chat_template_kwargs.get("enable_thinking") is not False

    def is_still_thinking(self, text: str) -> bool:
        """Whether a text that was cut off has not reached its answer."""
        if any(opening and opening in text for opening in (CLOSING, *self._thought_tags[1:])):
            return False
        return OPENING in text or text.lstrip().startswith(self._thought_tags[:1])

    @cached_property
    def _thought_tags(self) -> tuple[str, ...]:
        """What the model writes before its reasoning, and between that and the answer. Empty if it has none."""
        with suppress(BadRowError, UserError):
            turn = assistant_turn(_ANSWER) | {"reasoning_content": _THOUGHT}
            text = "" if self.raw else self.renderer.render_answer(Chat([user_turn("-"), turn]))
            if _THOUGHT in text:
                opening, _, rest = text.partition(_THOUGHT)
                return opening.strip(), rest.partition(_ANSWER)[0].strip()
        return ()

    @cached_property
    def _answer_tags(self) -> tuple[list[str], str]:
        """What may come just before an answer, with or without reasoning, and what comes after it."""
        openings, closing = ["</think>"], ""
        for reasoning in () if self.raw else ({"reasoning_content": _THOUGHT}, {}):
            with suppress(BadRowError, UserError):  # a template may refuse a chat that is this plain
                text = self.renderer.render_answer(Chat([user_turn("-"), assistant_turn(_ANSWER) | reasoning]))
                opening, _, closing = text.rpartition(_THOUGHT)[2].rpartition("</think>")[2].partition(_ANSWER)
                openings.append(opening.strip())
        return list(filter(None, openings)), self.decode(self.before_stop(self._ids(closing))).strip()

    def _ids(self, text: str) -> list[int]:
        if len(text) > MAX_CHARACTERS:
            raise UserError(f"The prompt or its answer is longer than the limit of {MAX_CHARACTERS:,} characters.")
        try:
            text.encode()
        except UnicodeError:
            raise UserError("The prompt holds bytes that are not UTF-8.") from None
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _render(self, messages: list[Message], tools: Sequence[object] | None, arguments: Json | None) -> str:
        schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools or ()]
        try:
            return self.renderer.render_prompt(messages, read_tools(schemas, "tools"), arguments)
        except BadRowError as error:
            raise UserError(f"The prompt cannot be used: {error.cause}.") from None

    @cached_property
    def renderer(self) -> ChatRenderer:
        return ChatRenderer(self.tokenizer, self.format.day, self.format.chat_template_kwargs, images=self.images)


def _messages(prompt: Prompt, system: str | None, trained: PromptFormat) -> list[Message]:
    turns = [user_turn(prompt)] if isinstance(prompt, str) else prompt
    if not isinstance(turns, Sequence) or not all(isinstance(turn, Mapping) and "role" in turn for turn in turns):
        raise UserError('A prompt is text, or a list of messages such as {"role": "user", "content": "Hello"}.')
    messages: list[Message] = [dict(turn) for turn in turns]
    if system is None and messages[0]["role"] != "system":
        if trained.needs_system:
            known = " or ".join(dict.fromkeys(repr(shorten(one.system or "", 60)) for one in trained.sources))
            raise UserError(
                f"Each source in training had its own system prompt ({known}), and this prompt has none. "
                'Give one as `system`, or "" for none.'
            )
        system = trained.system
    if not system:
        return messages
    if messages[0]["role"] == "system":
        raise UserError("The messages begin with a system turn, and another system prompt is given too.")
    return [{"role": "system", "content": system}, *messages]
