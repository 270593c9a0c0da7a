"""The one chat renderer: training examples and prompts come from the same template and rewrites."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

from transformers import PreTrainedTokenizerBase

from lightning_lora._chat.messages import ROLES, Chat, Message, assistant_turn, read_messages
from lightning_lora._chat.rewrites import Rewrite, apply_rewrites, fold_system, join_turns
from lightning_lora._chat.template import Template
from lightning_lora._chat.template_check import check_ending, find_rewrites, shape_of
from lightning_lora._chat.tokenizer import Encoder, Span
from lightning_lora._chat.turns import Ending, Turn, end_of_turn, find_turn
from lightning_lora._chat.values import BadRowError
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

TrainOn = Literal["assistant", "last", "all"]

_MAX_CACHED_SHAPES = 1024
_FEW_ANSWERS = 8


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

    @cached_property
    def stops(self) -> tuple[str, ...]:
        """The special tokens that end an answer or a document."""
        found = [self.encoder.tokenizer.eos_token, "<|endoftext|>", "<|end_of_text|>"]
        with suppress(UserError):  # plain text needs no template
            found.append(self.ending.stop)
        return tuple(stop for stop in found if stop and stop.strip() and stop in self.encoder.added)

    def without_final_stops(self, chat: Chat) -> Chat:
        """The template ends each answer itself, so a stop token in the text would be a second one."""

        def trimmed(turn: Message) -> Message:
            text = turn["content"].rstrip() if turn["role"] == "assistant" else ""
            stop = next((stop for stop in self.stops if text.endswith(stop) and text != stop), None)
            return turn if stop is None else trimmed(turn | {"content": text.removesuffix(stop)})

        return Chat([trimmed(turn) for turn in chat.messages], chat.tools)

    def render_prompt(self, given: list[Message], tools: list[Json] | None = None) -> str:
        """The text that training puts before an answer to these messages."""
        if not all(str(message["role"]).strip().lower() in ROLES for message in given):
            return self.template.render(given, tools, prompt=True)  # the template may know the role
        # With a weight of 0, an earlier answer may be empty.
        messages = read_messages([message | {"weight": 0} for message in given], "messages")
        rewrites = self._rewrites(Chat([*messages, assistant_turn("-")], tools))
        return self.template.render(apply_rewrites(messages, rewrites), tools, prompt=True)

    def render_answer(self, given: Chat) -> str:
        """The last turn as the model should write it, without its stop token."""
        chat = Chat(apply_rewrites(given.messages, self._rewrites(given)), given.tools)
        turn = find_turn(self.template, chat, len(chat.messages) - 1, self.ending)
        return turn.text[turn.start : turn.end].removesuffix(self.ending.stop)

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
        if len(answers) > _FEW_ANSWERS and (joined := self._render_long(chat, answers, max_length, events)):
            return [joined]
        turns = self._find_turns(chat, answers, _Budget(self.encoder, max_length), events)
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

    def _find_turns(self, chat: Chat, indices: list[int], budget: "_Budget", events: set[str]) -> list[Turn]:
        """Each turn renders the chat before it again, so this stops once the turns start beyond max_length."""
        turns: list[Turn] = []
        last_user = max((index for index, turn in enumerate(chat.messages) if turn["role"] == "user"), default=0)
        may_shrink = False
        for index in indices:
            if turns and budget.is_spent(turns[-1].text, turns[-1].start, may_shrink=may_shrink):
                events.add("cut")
                break
            turns.append(self._checked_turn(chat, index, events))
            # A template may drop the reasoning between tool calls once the user has spoken again.
            may_shrink = chat.messages[index - 1]["role"] != "user" and index < last_user
        return turns

    def _render_long(self, chat: Chat, indices: list[int], max_length: int, events: set[str]) -> Rendering | None:
        """In linear time: each answer is found in a short chat that leaves out the middle.

        None if those pieces do not add up to the template's own text for the whole chat.
        """
        found: set[str] = set()
        opening, budget = chat.messages[: indices[0]], _Budget(self.encoder, max_length)
        last = self._checked_turn(chat, indices[0], found)
        text, spans, shown = last.text[: last.end], [(last.start, last.end)], len(chat.messages)
        for before, index in pairwise(indices):
            if budget.is_spent(text, spans[-1][0]):
                found.add("cut")
                shown = before + 1
                break
            short = Chat([*opening, *chat.messages[before : index + 1]], chat.tools)
            try:
                earlier = self.template.render(short.messages[: len(opening) + 1], chat.tools)
                last = self._checked_turn(short, len(short.messages) - 1, found)
            except BadRowError:
                return None
            end = end_of_turn(earlier, self.ending)
            if not last.text.startswith(earlier[:end]):
                return None
            spans.append((len(text) + last.start - end, len(text) + last.end - end))
            text += last.text[end : last.end]
        whole = self.template.render(chat.messages[:shown], chat.tools)
        if self.ending.opens_next_turn and (shown < len(chat.messages) or indices[-1] == shown - 1):
            whole += text[len(whole) :]  # the next speaker's marker
        if not whole.startswith(text):
            return None
        events |= found
        return Rendering(whole, spans)

    def _checked_turn(self, chat: Chat, index: int, events: set[str]) -> Turn:
        turn = find_turn(self.template, chat, index, self.ending)
        _check_answer(chat.messages[index], turn.text[turn.start : turn.end], events)
        if not turn.starts_with_prompt:
            events.add("prompt_differs")
        return turn


class _Budget:
    """Tells when the text before an answer has passed `max_length` tokens, and seldom tokenizes it to find out."""

    def __init__(self, encoder: Encoder, max_length: int) -> None:
        self._encoder = encoder
        self._max_length = max_length
        self._near, self._far = 2 * max_length, 8 * max_length  # characters at which to count again

    def is_spent(self, text: str, start: int, *, may_shrink: bool = False) -> bool:
        is_far = start > self._far
        if not is_far and (may_shrink or start <= self._near):
            return False
        tokens = len(self._encoder.ids(text[: min(start, 8 * self._far)]))
        self._near = start * self._max_length // max(1, tokens)
        self._far *= 2 if is_far else 1
        return tokens > self._max_length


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
