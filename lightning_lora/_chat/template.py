"""The chat template of a run: which one, with which arguments, on which date."""

import inspect
import json
import os
import re
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from lightning_lora._chat.builtin_templates import NAMES, builtin_template
from lightning_lora._chat.clock import stopped_clock
from lightning_lora._chat.messages import Message
from lightning_lora._chat.tokenizer import Encoder
from lightning_lora._chat.values import BadRowError
from lightning_lora.errors import MissingFileError, UserError

_DATE_ARGUMENT = re.compile(r"""date_string\s*=\s*strftime_now\(\s*(["'])(.+?)\1""")


class Template:
    def __init__(self, encoder: Encoder, choice: str | None, arguments: Mapping[str, Any], day: date) -> None:
        self._tokenizer = encoder.tokenizer
        self.name, self.source = _choose(encoder, choice)
        sources = self.source if isinstance(self.source, dict) else {"default": self.source}
        self.text = "\n".join(sources.values())
        reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}
        if clash := reserved & arguments.keys():
            raise UserError(f"chat_template_kwargs cannot set {min(clash)!r}, which is no variable of the template.")
        self.arguments = dict(arguments)
        self.date = day.isoformat() if "strftime_now" in self.text else None
        if own_date := _DATE_ARGUMENT.search(self.text):
            self.arguments.setdefault("date_string", day.strftime(own_date[2]))
        clock = stopped_clock(day) if self.date else ""
        self._without_tools = clock + sources["default"]
        self._with_tools = clock + sources.get("tool_use", sources["default"])

    def render(self, messages: list[Message], tools: list[Any] | None, *, prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._with_tools if tools else self._without_tools,
                add_generation_prompt=prompt,
                tokenize=False,
                **self.arguments,
            )
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            reason = " ".join(str(error).split())[:300].rstrip(".")
            if line := getattr(error, "lineno", None):
                raise UserError(f"The chat template ({self.name}) is not valid Jinja, line {line}: {reason}.") from None
            raise BadRowError(f"the chat template refuses it: {reason}") from None


def _choose(encoder: Encoder, choice: str | None) -> tuple[str, str | dict[str, str]]:
    own = getattr(encoder.tokenizer, "chat_template", None)
    named = own if isinstance(own, dict) else {}
    if choice is None and own:
        if named and "default" not in named:
            raise UserError(f"The tokenizer has no default chat template. Set chat_template to one of {sorted(named)}.")
        return "the model's own", own
    choice = choice or "plain"
    if choice in named:
        return choice, named[choice]
    if choice in NAMES:
        if choice == "plain" and encoder.eos is None:
            raise UserError("The tokenizer has no eos_token, which the plain chat template needs to end an answer.")
        return choice, builtin_template(choice, bos=encoder.bos is not None)
    if os.path.isfile(os.path.expanduser(choice)):
        return Path(choice).name, _read(Path(choice).expanduser())
    if "{{" in choice or "{%" in choice:
        return "given as text", choice
    raise MissingFileError(f"chat_template {choice!r} is neither a file nor one of {', '.join([*NAMES, *named])}.")


def _read(path: Path) -> str:
    """A Jinja file, or a JSON file with a `chat_template`, such as tokenizer_config.json."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read the chat template {path} as UTF-8 text: {error}.") from None
    try:
        inner = json.loads(text)["chat_template"]
    except json.JSONDecodeError:
        inner = text
    except (KeyError, TypeError):
        inner = None
    if not isinstance(inner, str) or "messages" not in inner:
        raise UserError(f"{path} holds no chat template.")
    return inner
