"""Choosing a run's chat template, and applying it with fixed arguments and a fixed date."""

import inspect
import json
import os
import re
import string
from contextlib import suppress
from datetime import date
from functools import cached_property
from pathlib import Path

from lightning_lora._chat.image_processing import ImageProcessing
from lightning_lora._chat.image_turns import ONLY_TEXT, in_parts, photos_of
from lightning_lora._chat.messages import Message
from lightning_lora._chat.tokenizer import Encoder
from lightning_lora._chat.values import BadRowError
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.errors import MissingFileError, UserError

_DATE_ARGUMENT = re.compile(r"""date_string\s*=\s*strftime_now\(\s*(["'])(.+?)\1""")

# For a model that has no template, or whose own cannot show tools. Checkpoints store a digest of this text.
# `$open` and `$close` are Jinja expressions for what surrounds a turn of the speaker `role`.
_BUILTIN = string.Template("""\
{%- macro opening(role) %}{{ $open }}{% endmacro -%}
{%- macro closing(role) %}{{ $close }}{% endmacro -%}
$start
{%- if tools -%}
    {{- opening('system') + 'Tools that you can call, one on each line:' -}}
    {%- for tool in tools -%}
        {{- '\\n' + (tool.function if tool.function is defined else tool) | tojson -}}
    {%- endfor -%}
    {{- closing('system') -}}
{%- endif -%}
{%- for message in messages -%}
    {{- opening(message.role) -}}
    {%- if message.reasoning_content -%}
        {{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n' -}}
    {%- endif -%}
    {{- message.content or '' -}}
    {%- for call in message.tool_calls or [] -%}
        {{- '\\n' if message.content or not loop.first else '' -}}
        {{- '<tool_call>{"name": ' + call.function.name | tojson + ', "arguments": ' -}}
        {{- call.function.arguments if call.function.arguments is string else call.function.arguments | tojson -}}
        {{- '}</tool_call>' -}}
    {%- endfor -%}
    {{- closing(message.role) -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- opening('assistant') -}}
{%- endif -%}
""")

_BUILTIN_STYLES = {
    "plain": {
        "open": "'### ' + role | capitalize + ':\\n'",
        "close": "(eos_token if role == 'assistant' else '') + '\\n\\n'",
    },
    "chatml": {"open": "'<|im_start|>' + role + '\\n'", "close": "'<|im_end|>\\n'"},
}


_WITH_IMAGE = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "-"}]}


class NoPlaceForImagesError(UserError):
    """The template is for text alone."""


class Template:
    def __init__(
        self, encoder: Encoder, choice: str | None, arguments: Json, day: date, images: ImageProcessing | None = None
    ) -> None:
        self._tokenizer = encoder.tokenizer
        self._images = images
        self.name, self.source = _choose(encoder, choice)
        self.sources = sources = self.source if isinstance(self.source, dict) else {"default": self.source}
        self.text = "\n".join(sources.values())
        reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}
        if clash := reserved & arguments.keys():
            raise UserError(f"chat_template_kwargs cannot set {min(clash)!r}, which is not a variable of the template.")
        self.arguments = dict(arguments)
        self.date = day.isoformat() if "strftime_now" in self.text else None
        if own_date := _DATE_ARGUMENT.search(self.text):
            self.arguments.setdefault("date_string", day.strftime(own_date[2]))
        self.clock = _fixed_clock(day) if self.date else ""
        self._without_tools = self.clock + sources["default"]
        self._with_tools = self.clock + sources.get("tool_use", sources["default"])

    def render(self, messages: list[Message], tools: list[Json] | None, *, prompt: bool = False) -> str:
        """Each image becomes the text that the model's processor writes for it."""
        if not (photos := photos_of(messages)):
            return self._apply(messages, tools, prompt=prompt)
        if self._images is None:
            raise BadRowError(f"it has an image, and {ONLY_TEXT}")
        if not self._shows_images:
            raise NoPlaceForImagesError(
                f"The chat template ({self.name}) has no place for an image. Use the one of the model's processor, "
                f"whose file {setting('data.chat_template')} takes."
            )
        turns = [in_parts(turn, with_paths=False) for turn in messages]
        text = self._apply(turns, tools, prompt=prompt)
        return self._images.expanded(text, photos)

    @cached_property
    def _shows_images(self) -> bool:
        with suppress(BadRowError):
            return self._images is not None and self._images.token in self._apply([_WITH_IMAGE], None, prompt=True)
        return False

    def _apply(self, messages: list[Message], tools: list[Json] | None, *, prompt: bool) -> str:
        source = self._with_tools if tools else self._without_tools
        options: Json = {"tools": tools, "add_generation_prompt": prompt, **self.arguments}
        try:
            return str(self._tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options))
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            reason = " ".join(str(error).split())[:300].rstrip(".")
            if line := getattr(error, "lineno", None):
                raise UserError(f"The chat template ({self.name}) is not valid Jinja, line {line}: {reason}.") from None
            raise BadRowError(f"the chat template refuses it: {reason}") from None


def _fixed_clock(day: date) -> str:
    """A Jinja macro that shadows `strftime_now`. It is prepended for rendering, and is in no adapter's template."""
    values = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpSTUwWxXyYzZ"}
    values |= {"%-d": str(day.day), "%-m": str(day.month)}
    filters = "".join(f" | replace({json.dumps(code)}, {json.dumps(text)})" for code, text in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _choose(encoder: Encoder, choice: str | None) -> tuple[str, str | dict[str, str]]:
    """The template's name and its source, which may be several named templates."""
    own = getattr(encoder.tokenizer, "chat_template", None)
    named = own if isinstance(own, dict) else {}
    if choice is None and own:
        if named and "default" not in named:
            raise UserError(f"The tokenizer has no default chat template. Set chat_template to one of {sorted(named)}.")
        return "the model's own", own
    choice = choice or "plain"
    if choice in named:
        return choice, named[choice]
    if choice in _BUILTIN_STYLES:
        if choice == "plain" and encoder.eos is None:
            raise UserError("The tokenizer has no eos_token, which the plain chat template needs to end an answer.")
        start = "" if encoder.bos is None else "{{- bos_token -}}"
        return choice, _BUILTIN.substitute(_BUILTIN_STYLES[choice], start=start)
    if os.path.isfile(os.path.expanduser(choice)):
        return Path(choice).name, _read(Path(choice).expanduser())
    if "{{" in choice or "{%" in choice:
        return "given as text", choice
    names = ", ".join([*_BUILTIN_STYLES, *named])
    raise MissingFileError(f"chat_template {choice!r} is neither a file nor one of {names}.")


def _read(path: Path) -> str:
    """A Jinja file, or a JSON file with a `chat_template`, such as tokenizer_config.json."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read the chat template {path} as UTF-8 text: {error}.") from None
    try:
        template = json.loads(text)["chat_template"]
    except json.JSONDecodeError:
        template = text
    except (KeyError, TypeError):
        template = None
    if not isinstance(template, str) or "messages" not in template:
        raise UserError(f"{path} holds no chat template.")
    return template


def other_template() -> str:
    return f"Choose a template that shows everything, such as {setting('data.chat_template', 'chatml')} or plain"
