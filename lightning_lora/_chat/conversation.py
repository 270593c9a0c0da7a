"""One prompt, with its answer where the row has one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self, cast

from lightning_lora._chat.image_turns import in_parts, placed
from lightning_lora._chat.messages import Chat, Message
from lightning_lora._system.types import Json

Prompt = str | Sequence[Mapping[str, object]]


@dataclass(frozen=True)
class Conversation:
    prompt: Prompt  # a text stands for one turn of the user's
    answer: Message | None = None
    columns: Mapping[str, object] = field(default_factory=dict)  # of its row, that go with it into any output
    system: str | None = None  # for a prompt that has none; "" for none at all, and None for that of training
    tools: Sequence[object] | None = None
    arguments: Json | None = None  # for the chat template

    @classmethod
    def of(cls, chat: Chat, columns: Mapping[str, object] | None = None) -> Self:
        """The chat's last turn is the answer, if it is the assistant's."""
        turns = [{key: value for key, value in turn.items() if key != "weight"} for turn in chat.messages]
        turns = [in_parts(turn, with_paths=True) for turn in turns]
        answer = turns.pop() if turns[-1]["role"] == "assistant" else None
        is_one_question = [turn["role"] for turn in turns] == ["user"] and isinstance(turns[0]["content"], str)
        prompt = turns[0]["content"] if is_one_question else turns
        return cls(prompt, answer, columns or {}, tools=chat.tools, arguments=chat.arguments)

    @classmethod
    def about(cls, images: Sequence[object], prompt: Prompt) -> Self:
        """The images come before the last question, which may be empty."""
        *earlier, last = cls(prompt).turns
        own = last.get("content") or []
        parts = placed(images, own) if isinstance(own, str) else [*placed(images, ""), *cast(list[Json], own)]
        return cls([*earlier, {**last, "content": parts}])

    @property
    def turns(self) -> Sequence[Mapping[str, object]]:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt


def is_one_prompt(given: object) -> bool:
    """As opposed to a list of them."""
    if isinstance(given, list | tuple):
        return bool(given) and all(isinstance(turn, Mapping) and "role" in turn for turn in given)
    return isinstance(given, str)
