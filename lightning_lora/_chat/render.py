"""From a chat to the texts that the model learns, with the spans that carry the loss."""

from functools import lru_cache, partial
from typing import Literal, NamedTuple

from lightning_lora._chat.messages import Chat, Message
from lightning_lora._chat.rewrites import fold_system, in_dialect, join_turns
from lightning_lora._chat.template import Template
from lightning_lora._chat.template_check import find_dialect, rehearse_ending, shape_of
from lightning_lora._chat.tokenizer import Encoder, Span
from lightning_lora._chat.turns import Turn, find_turn
from lightning_lora._chat.values import BadRowError

TrainOn = Literal["assistant", "last", "all"]


class Rendering(NamedTuple):
    text: str
    spans: list[Span]  # of characters; each is an assistant turn, with its stop token


class Renderer:
    def __init__(self, template: Template, encoder: Encoder, train_on: TrainOn, max_length: int) -> None:
        self.ending = rehearse_ending(template, encoder)
        self._template = template
        self._encoder = encoder
        self._train_on = train_on
        self._max_length = max_length
        self._dialect = lru_cache(maxsize=1024)(partial(find_dialect, template, ending=self.ending))

    def render(self, given: Chat, events: set[str]) -> list[Rendering]:
        """One text where it shows each turn as the model will meet it, else one a turn. Adds to `events`."""
        dialect = self._dialect(shape_of(given))
        if isinstance(dialect, BadRowError):
            raise BadRowError(str(dialect))
        chat = in_dialect(given, dialect)
        events.update(name for name, change in (("folded", fold_system), ("joined", join_turns)) if change in dialect)

        learned = [index for index, message in enumerate(chat.messages) if index and message.get("weight")]
        if self._train_on == "assistant" and chat.messages[0].get("weight"):
            events.add("unprompted")
        turns = self._turns(chat, learned if self._train_on == "assistant" else learned[-1:], events)
        whole = turns[-1].text
        if learned[-1] < len(chat.messages) - 1 and "cut" not in events:
            # Nothing is learned from the closing turns, so they stay only where they leave the answers as they are.
            longer = self._template.render(chat.messages, chat.tools)
            whole = longer if self._train_on == "all" or longer.startswith(whole[: turns[-1].end]) else whole
        if self._train_on == "all":
            return [Rendering(whole, [(0, turns[-1].end)] if whole.startswith(turns[-1].text) else [])]
        if all(whole.startswith(turn.text[: turn.end]) for turn in turns):
            return [Rendering(whole, [(turn.start, turn.end) for turn in turns])]
        events.add("split_by_turn")
        return [Rendering(turn.text, [(turn.start, turn.end)]) for turn in turns]

    def _turns(self, chat: Chat, indices: list[int], events: set[str]) -> list[Turn]:
        turns: list[Turn] = []
        measure_at = 8 * self._max_length
        for index in indices:
            # Each turn renders the chat anew, so stop once the turns start beyond the cut.
            if turns and (start := turns[-1].start) > measure_at:
                if len(self._encoder.ids(turns[-1].text[: min(start, 8 * measure_at)])) > self._max_length:
                    events.add("cut")
                    break
                measure_at *= 2
            turn = find_turn(self._template, chat, index, self.ending)
            _check_words(chat.messages[index], turn.text[turn.start : turn.end], events)
            if not turn.as_prompted:
                events.add("prompt_differs")
            turns.append(turn)
        return turns


def _check_words(message: Message, shown: str, events: set[str]) -> None:
    """Templates edit what they are given. They may trim it or leave reasoning out, but the answer must be there."""
    content = message["content"] or ""
    before, _, answer = (content if isinstance(content, str) else content[0]["text"]).rpartition("</think>")
    if not _shows(answer, shown):
        if "tool_calls" not in message:
            raise BadRowError("the chat template would drop or alter part of an answer")
        events.add("call_text_left_out")
    thoughts = [message.get("reasoning_content", ""), *before.replace("</think>", "<think>").split("<think>")]
    if not all(_shows(thought, shown) for thought in thoughts):
        events.add("reasoning_left_out")
    elif before.lstrip().startswith("<think>") and shown.count("</think>") > before.count("</think>") + 1:
        events.add("thinks_twice")


def _shows(words: str, shown: str) -> bool:
    return words in shown or "".join(words.split()) in "".join(shown.split())
