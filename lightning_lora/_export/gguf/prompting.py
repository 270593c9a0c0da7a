"""How a model was prompted and where its answers end, in the forms that llama.cpp takes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from gguf import Keys
from transformers import PreTrainedTokenizerBase

from lightning_lora._chat.conversation import Conversation
from lightning_lora._chat.messages import Message
from lightning_lora._chat.preamble import served_templates
from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._chat.prompter import Prompter
from lightning_lora._chat.values import BadRowError
from lightning_lora._export.gguf.family import UnsupportedError
from lightning_lora._export.gguf.file import Metadata
from lightning_lora._export.saved import GENERATION_FILE, SavedModel
from lightning_lora._hub.source import max_positions
from lightning_lora._system.files import read_json
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

STOP_KEYS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
_ANY_CONTEXT = 2**17
_SET_BY_THE_SERVER = {"date_string": "01 Jan 2000", "datetime": "Jan 01 2000", "enable_thinking": True}


def chat(*texts: str, system: str | None = None) -> list[Message]:
    """The user and the assistant take turns."""
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


class Prompting:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt: PromptFormat | None,
        generation: Json | None = None,
        positions: Callable[[], int | None] = lambda: None,
    ) -> None:
        self.tokenizer = tokenizer
        self.prompter = Prompter(tokenizer, prompt)
        self.format = self.prompter.format
        self.system = self.format.system
        self._generation = generation or {}
        self._positions = positions
        self.repeat_penalty = float(self._generation.get("repetition_penalty") or 1)

    @classmethod
    def of(cls, saved: SavedModel) -> "Prompting":
        if saved.tokenizer is None:
            raise UserError(f"{saved.name} has no tokenizer, and llama.cpp needs one.")
        file = saved.source.fetch(GENERATION_FILE) or (saved.base.fetch(GENERATION_FILE) if saved.is_adapter else None)
        generation = read_json(file) if file else None
        return cls(saved.tokenizer, saved.record.prompt, generation, lambda: max_positions(saved.whole_model.config()))

    def render(self, messages: list[Message], tools: list[Json] | None = None) -> str | None:
        """With no system prompt but their own. None if the template refuses them."""
        try:
            return self.prompter.renderer.render_prompt(messages, tools)
        except BadRowError:
            return None

    @cached_property
    def trained_stops(self) -> list[int]:
        """Those that ended the answers in training or, where that is unknown, in the template."""
        stops: Sequence[int | None] = self.format.stop_token_ids
        if not stops and not self.prompter.raw:
            with suppress(UserError):
                renderer = self.prompter.renderer
                stops = [renderer.encoder.added.get(renderer.ending.stop)]
        return [token for token in stops or [self.tokenizer.eos_token_id] if token is not None]

    @cached_property
    def stops(self) -> list[int]:
        """All that `generate` stops at. The tokenizer's own is first: llama.cpp gives templates that as `eos_token`."""
        configured = self._generation.get("eos_token_id")
        listed = configured if isinstance(configured, list) else [configured]
        stops = dict.fromkeys([self.tokenizer.eos_token_id, *self.trained_stops, *listed])
        return [token for token in stops if token is not None]

    @cached_property
    def _first_token(self) -> int | None:
        if self.prompter.raw:
            return self.prompter.encode(Conversation("a"))[0]
        text = self.render(chat("a", system=self.system))
        return self.tokenizer.encode(text, add_special_tokens=False)[0] if text else None

    @property
    def adds_bos(self) -> bool:
        """Whether the server is to add it. llama.cpp then takes the template's own away."""
        bos = self.tokenizer.bos_token_id
        return bos is not None and self._first_token == bos and self.tokenizer.encode("a")[:1] == [bos]

    @property
    def starts_with_marker(self) -> bool:
        return not self.prompter.raw and self._first_token in self.tokenizer.added_tokens_decoder

    def metadata(self) -> Metadata:
        """Call it once: it warns of what the file has no room for."""
        tokenizer, named, unnamed = self.tokenizer, self.stops[: len(STOP_KEYS)], self.stops[len(STOP_KEYS) :]
        if not named or set(unnamed) & set(self.trained_stops):
            raise UnsupportedError(f"it has {len(self.stops)} stop tokens, and a file names one to three")
        if unnamed:
            lost = ", ".join(tokenizer.convert_ids_to_tokens(unnamed))
            notice(f"A GGUF file names three stop tokens. llama.cpp may go on after {lost}, which training never used.")
        special = {
            Keys.Tokenizer.BOS_ID: named[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id,
            Keys.Tokenizer.UNK_ID: tokenizer.unk_token_id,
            Keys.Tokenizer.PAD_ID: tokenizer.pad_token_id,
        }
        metadata: Metadata = {key: token for key, token in special.items() if token is not None}
        metadata |= dict(zip(STOP_KEYS, named, strict=False))
        metadata |= {Keys.Tokenizer.ADD_BOS: self.adds_bos, Keys.Tokenizer.ADD_EOS: False}
        metadata[Keys.General.SAMPLING_TEMP] = 0.0
        if self.repeat_penalty != 1:  # transformers applies it over the whole context
            metadata[Keys.General.SAMPLING_PENALTY_REPEAT] = self.repeat_penalty
            metadata[Keys.General.SAMPLING_PENALTY_LAST_N] = self._positions() or _ANY_CONTEXT
        templates = self.templates()
        if "default" in templates:
            metadata[Keys.Tokenizer.CHAT_TEMPLATE] = templates.pop("default")
        return metadata | {Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name): text for name, text in templates.items()}

    def templates(self) -> dict[str, str]:
        """The Jinja of training, by name, after lines that fix what training gave it: arguments, date and system."""
        if self.prompter.raw:
            return {"default": "{%- for message in messages -%}{{- message['content'] -}}{%- endfor -%}"}
        template = self.prompter.renderer.template
        arguments = dict(template.arguments)
        if self.tokenizer.bos_token is None and "bos_token" in template.text:
            arguments.setdefault("bos_token", "")
        unset = [name for name in _SET_BY_THE_SERVER if name not in arguments and self._depends_on(name)]
        return served_templates(self.prompter, arguments, unset)

    def _depends_on(self, variable: str) -> bool:
        """Whether a prompt changes with a variable that llama-server sets, and that training left undefined."""
        if variable not in self.prompter.renderer.template.text:
            return False
        value, messages = _SET_BY_THE_SERVER[variable], chat("a", system=self.system)
        changed = replace(self.format, chat_template_kwargs=self.format.chat_template_kwargs | {variable: value})
        with suppress(BadRowError):
            return Prompter(self.tokenizer, changed).renderer.render_prompt(messages) != self.render(messages)
        return True
