"""The one chat renderer: training examples and prompts come from the same template and rewrites."""

from collections.abc import Hashable, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Literal, NamedTuple

from transformers import PreTrainedTokenizerBase
from transformers.utils import get_json_schema

from lightning_lora._chat.messages import ROLES, Chat, Message, assistant_turn, read_messages, read_tools, user_turn
from lightning_lora._chat.rewrites import Rewrite, apply_rewrites, fold_system, join_turns
from lightning_lora._chat.template import Template
from lightning_lora._chat.template_check import check_ending, find_rewrites, shape_of
from lightning_lora._chat.tokenizer import Encoder, Span, byte_tokenizer, decode
from lightning_lora._chat.turns import Ending, Turn, find_turn
from lightning_lora._chat.values import BadRowError
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

TrainOn = Literal["assistant", "last", "all"]

_MAX_CACHED_SHAPES = 1024
Prompt = str | Sequence[Mapping[str, object]]


class Rendering(NamedTuple):
    text: str
    spans: list[Span]  # the characters with loss: each is an assistant turn with its stop token


class ChatRenderer:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, day: date, arguments: Json | None = None, template: str | None = None
    ) -> None:
        """`day` is the date that the template sees. `template` defaults to the tokenizer's own."""
        self.encoder = Encoder(tokenizer)
        self.template = Template(self.encoder, template, arguments or {}, day)
        self._rewrites_by_shape: dict[Hashable, Sequence[Rewrite] | BadRowError] = {}

    @cached_property
    def ending(self) -> Ending:
        return check_ending(self.template, self.encoder)

    def render_prompt(self, given: list[Message], tools: list[Json] | None = None) -> str:
        """The text that training puts before an answer to these messages."""
        if not all(str(message["role"]).strip().lower() in ROLES for message in given):
            return self.template.render(given, tools, prompt=True)  # the template may know the role
        # With a weight of 0, an earlier answer may be empty.
        messages = read_messages([message | {"weight": 0} for message in given], "messages")
        rewrites = self._rewrites(Chat([*messages, assistant_turn("-")], tools))
        return self.template.render(apply_rewrites(messages, rewrites), tools, prompt=True)

    def render_examples(self, given: Chat, train_on: TrainOn, max_length: int, events: set[str]) -> list[Rendering]:
        """One text for the chat, or one for each answer if the template shows old turns differently.

        Whatever the user should be warned of is added to `events`.
        """
        rewrites = self._rewrites(given)
        chat = Chat(apply_rewrites(given.messages, rewrites), given.tools)
        if fold_system in rewrites:
            events.add("folded")
        if join_turns in rewrites:
            events.add("joined")
        if train_on == "assistant" and chat.messages[0].get("weight"):
            events.add("unprompted")

        answers = chat.learned_turns() if train_on == "assistant" else chat.learned_turns()[-1:]
        turns = self._find_turns(chat, answers, max_length, events)
        last = turns[-1]
        whole = last.text
        if answers[-1] < len(chat.messages) - 1 and "cut" not in events:
            # Turns after the last answer have no loss, so they stay only if they leave the answers unchanged.
            longer = self.template.render(chat.messages, chat.tools)
            if train_on == "all" or longer.startswith(last.text[: last.end]):
                whole = longer

        if train_on == "all":
            return [Rendering(whole, [(0, last.end)] if whole.startswith(last.text) else [])]
        if all(whole.startswith(turn.text[: turn.end]) for turn in turns):
            return [Rendering(whole, [(turn.start, turn.end) for turn in turns])]
        events.add("split_by_turn")
        return [Rendering(turn.text, [(turn.start, turn.end)]) for turn in turns]

    def _rewrites(self, chat: Chat) -> Sequence[Rewrite]:
        shape = shape_of(chat)
        if (rewrites := self._rewrites_by_shape.get(shape)) is None:
            if len(self._rewrites_by_shape) >= _MAX_CACHED_SHAPES:
                self._rewrites_by_shape.clear()
            rewrites = self._rewrites_by_shape[shape] = find_rewrites(self.template, chat, self.ending)
        if isinstance(rewrites, BadRowError):
            raise BadRowError(str(rewrites))
        return rewrites

    def _find_turns(self, chat: Chat, indices: list[int], max_length: int, events: set[str]) -> list[Turn]:
        turns: list[Turn] = []
        check_after = 8 * max_length  # characters
        for index in indices:
            # Each turn renders the whole chat again, so stop once the turns start beyond max_length.
            if turns and turns[-1].start > check_after:
                context = turns[-1].text[: min(turns[-1].start, 8 * check_after)]
                if len(self.encoder.ids(context)) > max_length:
                    events.add("cut")
                    break
                check_after *= 2
            turn = find_turn(self.template, chat, index, self.ending)
            _check_answer(chat.messages[index], turn.text[turn.start : turn.end], events)
            if not turn.starts_with_prompt:
                events.add("prompt_differs")
            turns.append(turn)
        return turns


def _check_answer(message: Message, rendered: str, events: set[str]) -> None:
    """A template may trim an answer or leave out its reasoning, but the answer must be there."""
    content = message["content"] or ""
    text = content if isinstance(content, str) else content[0]["text"]
    thinking, _, answer = text.rpartition("</think>")
    if not _contains(rendered, answer):
        if "tool_calls" not in message:
            raise BadRowError("the chat template would drop or alter part of an answer")
        events.add("call_text_left_out")
    thoughts = [message.get("reasoning_content", ""), *thinking.replace("</think>", "<think>").split("<think>")]
    if not all(_contains(rendered, thought) for thought in thoughts):
        events.add("reasoning_left_out")
    elif thinking.lstrip().startswith("<think>") and rendered.count("</think>") > text.count("</think>"):
        events.add("thinks_twice")


def _contains(text: str, part: str) -> bool:
    """Whitespace is ignored."""
    return part in text or "".join(part.split()) in "".join(text.split())


class Prompter:
    """Without a tokenizer, tokens are UTF-8 bytes. With `raw`, or no chat template, a prompt is text to continue."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase | None, data: Json | None = None, *, raw: bool | None = None
    ) -> None:
        """`data` is what the data module's `describe` returned in training."""
        self._data = data = data or {}
        self.on_bytes = tokenizer is None
        self._tokenizer = byte_tokenizer() if tokenizer is None else tokenizer
        self._can_chat = self.on_bytes or bool(getattr(tokenizer, "chat_template", None))
        self.raw = (data.get("format") == "text" if raw is None else raw) or not self._can_chat
        self.stops = {*data.get("stop_token_ids", ()), self._tokenizer.eos_token_id} - {None}

    def encode(self, prompt: Prompt, *, system: str | None = None, tools: Sequence[object] | None = None) -> list[int]:
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise UserError("The prompt is empty.")
        if not self.raw:
            return self._ids(self._render(_messages(prompt, system), tools))
        if not isinstance(prompt, str) or system is not None or tools:
            why = "Raw text has no turns" if self._can_chat else "This model has no chat template"
            raise UserError(f"{why}, so it takes one text: no messages, system prompt or tools.")
        ids, bos = self._ids(prompt), self._tokenizer.bos_token_id
        adds_bos = self._tokenizer.encode("a")[:1] == [bos]
        return [bos, *ids] if adds_bos and ids[:1] != [bos] else ids

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """In raw text, a token's leading space can depend on the tokens that it comes `after`."""
        if self.on_bytes:
            return bytes(min(token, 0xFF) for token in ids).decode(errors="replace")
        context = list(after[-4:]) if self.raw else []
        before, whole = decode(self._tokenizer, context), decode(self._tokenizer, [*context, *ids])
        return whole.removeprefix(before) if whole.startswith(before) else self.decode(ids)

    def _ids(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise UserError("The prompt holds bytes that are not UTF-8.") from None
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _render(self, messages: list[Message], tools: Sequence[object] | None) -> str:
        schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools or ()]
        try:
            return self._renderer.render_prompt(messages, read_tools(schemas, "tools"))
        except BadRowError as error:
            reason = str(error).partition(". Choose a template")[0]  # advice for training only
            raise UserError(f"The prompt cannot be used: {reason}.") from None

    @cached_property
    def _renderer(self) -> ChatRenderer:
        day = date.fromisoformat(self._data.get("template_date") or date.today().isoformat())
        return ChatRenderer(self._tokenizer, day, self._data.get("chat_template_kwargs"))


def _messages(prompt: Prompt, system: str | None) -> list[Message]:
    turns = [user_turn(prompt)] if isinstance(prompt, str) else prompt
    if not isinstance(turns, Sequence) or not all(isinstance(turn, Mapping) and "role" in turn for turn in turns):
        raise UserError('A prompt is text, or a list of messages such as {"role": "user", "content": "Hello"}.')
    messages: list[Message] = [dict(turn) for turn in turns]
    if system is None:
        return messages
    if messages[0]["role"] == "system":
        raise UserError("The messages begin with a system turn, and another system prompt is given too.")
    return [{"role": "system", "content": system}, *messages]
