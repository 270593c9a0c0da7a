"""The one chat renderer: training examples and prompts come from the same template and rewrites."""

from collections.abc import Hashable, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Literal, NamedTuple

from transformers import PreTrainedTokenizerBase

from lightning_lora._chat.messages import Chat, Message, assistant_turn, is_known_role, read_messages
from lightning_lora._chat.rewrites import Rewrite, apply_rewrites, fold_system, join_turns
from lightning_lora._chat.template import Template
from lightning_lora._chat.template_check import check_ending, find_rewrites, shape_of
from lightning_lora._chat.tokenizer import Encoder, Span
from lightning_lora._chat.turns import Ending, Turn, find_turn
from lightning_lora._chat.values import BadRowError
from lightning_lora._system.types import Json

TrainOn = Literal["assistant", "last", "all"]

_MAX_CACHED_SHAPES = 1024


class Rendering(NamedTuple):
    text: str
    spans: list[Span]  # the characters with loss: each is an assistant turn with its stop token


class ChatRenderer:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        day: date,
        arguments: Mapping[str, object] | None = None,
        template: str | None = None,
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
        if not all(is_known_role(message["role"]) for message in given):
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
        rewrites = self._rewrites_by_shape.get(shape)
        if rewrites is None:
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
