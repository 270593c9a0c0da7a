"""The one chat renderer: training examples and prompts come from the same template and rewrites."""

import copy
import json
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

from transformers import PreTrainedTokenizerBase

from lightning_lora._chat.calls import RESULT_TAG, standard_chat, untagged_results
from lightning_lora._chat.image_processing import ImageProcessing
from lightning_lora._chat.image_turns import with_photos
from lightning_lora._chat.messages import ROLES, Chat, Message, assistant_turn, read_messages, user_turn
from lightning_lora._chat.photos import PhotoReader
from lightning_lora._chat.reasoning import CLOSING, reasoning_field, with_reasoning_in
from lightning_lora._chat.rewrites import Rewrite, apply_rewrites, fold_system, join_turns
from lightning_lora._chat.template import Template, other_template
from lightning_lora._chat.template_check import check_ending, find_rewrites, shape_of
from lightning_lora._chat.tokenizer import Encoder, Span
from lightning_lora._chat.turns import Ending, Turn, end_of_turn, find_turn, text_of_turn
from lightning_lora._chat.values import BadRowError
from lightning_lora._system.spelling import setting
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
        self,
        tokenizer: PreTrainedTokenizerBase,
        day: date,
        arguments: Json | None = None,
        template: str | None = None,
        images: ImageProcessing | None = None,
    ) -> None:
        """`day` is the date that the template sees. `template` defaults to the tokenizer's own."""
        self.encoder = Encoder(tokenizer)
        self.images = images
        self.template = Template(self.encoder, template, arguments or {}, day, images)
        self._choice, self._day, self._arguments = template, day, arguments or {}
        self._by_arguments: dict[str, ChatRenderer] = {}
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

    @cached_property
    def markers(self) -> list[str]:
        """The special tokens with which the template parts the turns of a plain chat."""
        with suppress(BadRowError):
            text = self.render_prompt([user_turn("-"), assistant_turn("-"), user_turn("-")])
            return [
                token
                for token in dict.fromkeys(self.encoder.control_tokens.findall(text))
                if "think" not in token.lower()
            ]
        return []

    def check_stop(self) -> None:
        """A model that is trained without a stop token never ends an answer."""
        if (stop := self.ending.stop) not in self.encoder.added:
            ending = f"{stop}, which is not a special token of this tokenizer" if stop else "no token"
            raise UserError(
                f"The chat template ({self.template.name}) ends an answer with {ending}, so the model would not learn "
                f"to stop. End each answer with {{ eos_token }} in the template, "
                f"or pass {setting('data.chat_template', 'plain')}."
            )

    def without_final_stops(self, chat: Chat) -> Chat:
        """The template ends each answer itself, so a stop token in the text would be a second one."""

        def trimmed(turn: Message) -> Message:
            text = turn["content"].rstrip() if turn["role"] == "assistant" else ""
            stop = next((stop for stop in self.stops if text.endswith(stop) and text != stop), None)
            return turn if stop is None else trimmed(turn | {"content": text.removesuffix(stop)})

        return chat._replace(messages=[trimmed(turn) for turn in chat.messages])

    def render_prompt(
        self, given: list[Message], tools: list[Json] | None = None, arguments: Json | None = None
    ) -> str:
        """The text that training puts before an answer to these messages."""
        if arguments:
            return self._with_arguments(arguments).render_prompt(given, tools)
        if not all(str(message["role"]).strip().lower() in ROLES for message in given):
            return self.template.render(given, tools, prompt=True)  # the template may know the role
        chat = self._as_read(standard_chat(Chat(read_prompt(given), tools)))
        rewrites = self._rewrites(chat._replace(messages=[*chat.messages, assistant_turn("-")]))
        return self.template.render(apply_rewrites(chat.messages, rewrites), chat.tools, prompt=True)

    def render_answer(self, given: Chat) -> str:
        """The last turn as the model should write it, without its stop token."""
        if given.arguments:
            return self._with_arguments(given.arguments).render_answer(given._replace(arguments=None))
        given = self._as_read(given)
        chat = Chat(apply_rewrites(given.messages, self._rewrites(given)), given.tools)
        turn = find_turn(self.template, chat, len(chat.messages) - 1, self.ending)
        answer = turn.text[turn.start : turn.end]
        if "tool_calls" not in chat.messages[-1] or answer.endswith(self.ending.stop):
            return answer.removesuffix(self.ending.stop)
        last = self.encoder.ids(answer)[-1]  # a call may have a stop token of its own
        return answer.removesuffix(next((text for text, token in self.encoder.added.items() if token == last), ""))

    def render_examples(self, given: Chat, train_on: TrainOn, max_length: int, events: set[str]) -> list[Rendering]:
        """One text for the chat, or one for each answer if the template shows old turns differently.

        Whatever the user should be warned of is added to `events`.
        """
        if given.arguments:
            own = self._with_arguments(given.arguments)
            return own.render_examples(given._replace(arguments=None), train_on, max_length, events)
        given = self._as_read(given)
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
            loses_reasoning = last.text.count(CLOSING) > longer.count(CLOSING)
            if (train_on == "all" and not loses_reasoning) or longer.startswith(last.text[: last.end]):
                whole = longer

        if train_on == "all":
            return [Rendering(whole, [(0, last.end)] if whole.startswith(last.text) else [])]
        holds_all = all(whole.startswith(turn.text[: turn.end]) for turn in turns)
        if holds_all and self._parts_at(whole, [turn.start for turn in turns]):
            return [Rendering(whole, [(turn.start, turn.end) for turn in turns])]
        events.add("split_by_turn")
        return [Rendering(turn.text, [(turn.start, turn.end)]) for turn in turns]

    def _with_arguments(self, arguments: Json) -> "ChatRenderer":
        if (key := json.dumps(arguments, sort_keys=True)) not in self._by_arguments:
            if len(self._by_arguments) >= _MAX_CACHED_SHAPES:
                self._by_arguments.clear()
            self._by_arguments[key] = other = copy.copy(self)
            other.template = Template(self.encoder, self._choice, self._arguments | arguments, self._day, self.images)
            other._rewrites_by_shape = {}
            vars(other).pop("_reasoning_field", None)
        return self._by_arguments[key]

    @cached_property
    def _reasoning_field(self) -> str | None:
        return reasoning_field(self.template)

    def _as_read(self, chat: Chat) -> Chat:
        """With reasoning where this template looks for it, and without the tags that it puts around a result."""
        messages = [with_reasoning_in(self._reasoning_field, turn) for turn in chat.messages]
        return chat._replace(
            messages=untagged_results(messages) if f"<{RESULT_TAG}>" in self.template.text else messages
        )

    def _parts_at(self, text: str, starts: list[int]) -> bool:
        """Only the last answer of an example can be tokenized apart from its prompt."""
        return all(self.encoder.parts_at(text, start) for start in starts[:-1])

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
            turns.append(self._checked_turn(chat, index))
            # A template may drop the reasoning between tool calls once the user has spoken again.
            may_shrink = chat.messages[index - 1]["role"] != "user" and index < last_user
        return turns

    def _render_long(self, chat: Chat, indices: list[int], max_length: int, events: set[str]) -> Rendering | None:
        """In linear time: each answer is found in a short chat that leaves out the middle.

        None if those pieces do not add up to the template's own text for the whole chat.
        """
        opening, budget = chat.messages[: indices[0]], _Budget(self.encoder, max_length)
        last = self._checked_turn(chat, indices[0])
        text, spans, shown = last.text[: last.end], [(last.start, last.end)], len(chat.messages)
        for before, index in pairwise(indices):
            if budget.is_spent(text, spans[-1][0]):
                shown = before + 1
                break
            short = Chat([*opening, *chat.messages[before : index + 1]], chat.tools)
            try:
                earlier = self.template.render(short.messages[: len(opening) + 1], chat.tools)
                last = self._checked_turn(short, len(short.messages) - 1)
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
        if not (whole.startswith(text) and self._parts_at(whole, [start for start, _ in spans])):
            return None
        if len(spans) < len(indices):
            events.add("cut")
        return Rendering(whole, spans)

    def _checked_turn(self, chat: Chat, index: int) -> Turn:
        turn = find_turn(self.template, chat, index, self.ending)
        _check_answer(chat.messages[index], turn.text[turn.start : turn.end])
        return turn


def read_prompt(given: list[Message]) -> list[Message]:
    """With a weight of 0, an earlier answer may be empty."""
    messages = read_messages([message | {"weight": 0} for message in given], "messages")
    return with_photos(messages, None, PhotoReader())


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


def _check_answer(message: Message, rendered: str) -> None:
    """A template may trim an answer, but all of its text must be there."""
    if not all(_contains(rendered, part) for part in re.split("</?think>", text_of_turn(message))):
        part = "the text beside a tool call" if "tool_calls" in message else "part of an answer"
        raise BadRowError(f"the chat template would drop or alter {part}", other_template())


def _contains(text: str, part: str) -> bool:
    """Whitespace is ignored."""
    return part in text or "".join(part.split()) in "".join(text.split())
