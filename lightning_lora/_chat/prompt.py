"""From a chat that awaits its answer to the text that training put before such an answer."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property, lru_cache

from transformers import PreTrainedTokenizerBase
from transformers.utils import get_json_schema

from lightning_lora._chat.messages import Chat, Message, is_known_role, read_messages, read_tools
from lightning_lora._chat.rewrites import Dialect, in_dialect
from lightning_lora._chat.template import Template
from lightning_lora._chat.template_check import Shape, find_dialect, rehearse_ending, shape_of
from lightning_lora._chat.tokenizer import Encoder
from lightning_lora._chat.turns import Ending
from lightning_lora._chat.values import BadRowError
from lightning_lora.errors import UserError

_ANSWER: Message = {"role": "assistant", "content": "-", "weight": 1}  # stands in for the one that is asked for


class PromptRenderer:
    """Uses training's own reading of messages and its own rewrites for the template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, arguments: Mapping[str, object], day: date) -> None:
        self._encoder = Encoder(tokenizer)
        self._template = Template(self._encoder, None, arguments, day)
        self._dialect = lru_cache(maxsize=1024)(self._find_dialect)

    def render(self, given: Sequence[Message], tools: Sequence[object] | None) -> str:
        try:
            schemas = read_tools([_schema(tool) for tool in tools], "tools") if tools else None
            if not all(is_known_role(message["role"]) for message in given):  # the template's own, and never trained on
                return self._template.render(list(given), schemas, prompt=True)
            # An earlier answer is only context, and may be empty.
            messages = read_messages([{**message, "weight": 0} for message in given], "messages")
            dialect = self._dialect(shape_of(Chat([*messages, _ANSWER], schemas)))
            return self._template.render(in_dialect(Chat(messages, schemas), dialect).messages, schemas, prompt=True)
        except BadRowError as error:
            reason = str(error).partition(". Choose a template")[0]  # that is advice for training
            raise UserError(f"The prompt cannot be used: {reason}.") from None

    @cached_property
    def _ending(self) -> Ending:
        return rehearse_ending(self._template, self._encoder)

    def _find_dialect(self, shape: Shape) -> Dialect:
        dialect = find_dialect(self._template, shape, self._ending)
        if isinstance(dialect, BadRowError):
            raise dialect
        return dialect


def _schema(tool: object) -> object:
    """transformers takes a Python function for its schema."""
    return get_json_schema(tool) if callable(tool) else tool
