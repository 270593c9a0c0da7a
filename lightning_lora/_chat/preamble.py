"""Jinja lines before an exported chat template, with which any program prompts the model as training did.

They supply what training passed to the template: its arguments, its date and the system prompt.
"""

import json
from collections.abc import Mapping
from contextlib import suppress

from transformers import PreTrainedTokenizerBase

from lightning_lora._chat.messages import user_turn
from lightning_lora._chat.prompter import Prompter
from lightning_lora._chat.render import ChatRenderer
from lightning_lora._chat.values import BadRowError
from lightning_lora._system.types import Json

_START = "{#- lightning-lora: the defaults of training -#}\n"
# No literal holds a line break, so none holds this. No tag takes the whitespace that a template begins with.
_END = "{#- lightning-lora: the template -#}\n{{- '' }}"
_ADD_SYSTEM = """\
{%- if messages[0]['role'] != 'system' -%}
    {%- set trained_system = SYSTEM -%}
    {%- if messages[0]['content'] is not string -%}
        {%- set trained_system = [{'type': 'text', 'text': trained_system}] -%}
    {%- endif -%}
    {%- set messages = [{'role': 'system', 'content': trained_system}] + messages -%}
{%- endif -%}
"""
_FOLD_SYSTEM = """\
{%- if messages[0]['role'] == 'system' and messages | length > 1 and messages[0]['content'] is string -%}
    {%- set opening = messages[0]['content'] + '\\n\\n' + messages[1]['content'] -%}
    {%- set messages = [{'role': 'user', 'content': opening}] + messages[2:] -%}
{%- endif -%}
"""


def exported_templates(prompter: Prompter) -> dict[str, str]:
    """By name. A caller's own system prompt or template argument still wins. Empty if there is nothing to add."""
    if prompter.raw:
        return {}
    renderer = prompter.renderer
    lines = [_default(name, value) for name, value in renderer.template.arguments.items()]
    lines += _system_lines(prompter.format.system, folds=prompter.format.folds_system)
    sources = renderer.template.sources
    # A merged model's template has a preamble of its own, which must not be taken for this one.
    if not (lines or renderer.template.clock or sources["default"].startswith(_START)):
        return {}
    return _with_preamble(renderer, lines)


def served_templates(prompter: Prompter, fixed: Json, unset: list[str]) -> dict[str, str]:
    """By name, for a server that passes variables of its own. It can change neither the `fixed` nor the `unset`."""
    renderer = prompter.renderer
    lines = [_assignment(name, _literal(value)) for name, value in fixed.items()]
    lines += [_assignment(name, "never_defined") for name in unset]
    lines += _system_lines(prompter.format.system, folds=_folds_system(renderer))
    if not (lines or renderer.template.clock):
        return dict(renderer.template.sources)
    return _with_preamble(renderer, lines)


def remove_preamble(tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Leaves an export's tokenizer with the very template that was trained with."""
    if tokenizer is None:
        return
    if isinstance(tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: _without_preamble(text) for name, text in tokenizer.chat_template.items()}
    elif tokenizer.chat_template:
        tokenizer.chat_template = _without_preamble(tokenizer.chat_template)


def _without_preamble(source: str) -> str:
    is_ours = source.startswith(_START.rstrip()) and _END in source
    return source.partition(_END)[2] if is_ours else source


def _with_preamble(renderer: ChatRenderer, lines: list[str]) -> dict[str, str]:
    preamble = _START + renderer.template.clock + "".join(lines) + _END
    return {name: preamble + source for name, source in renderer.template.sources.items()}


def _system_lines(system: str | None, *, folds: bool) -> list[str]:
    lines = [_ADD_SYSTEM.replace("SYSTEM", _literal(system))] if system else []
    return [*lines, _FOLD_SYSTEM] if folds else lines


def _default(name: str, value: object) -> str:
    return f"{{%- if {name} is not defined -%}}{_assignment(name, _literal(value))}{{%- endif -%}}\n"


def _assignment(name: str, expression: str) -> str:
    return f"{{%- set {name} = {expression} -%}}\n"


def _folds_system(renderer: ChatRenderer) -> bool:
    """Whether a system prompt goes into the user's turn, because the template has no place for it."""
    chat = [{"role": "system", "content": "zqsystemqz"}, user_turn("zquserqz")]
    try:
        ours = renderer.render_prompt(chat)
        if ours != renderer.render_prompt([user_turn("zqsystemqz\n\nzquserqz")]):
            return False
    except BadRowError:
        return False
    with suppress(BadRowError):
        return renderer.template.render(chat, None, prompt=True) != ours
    return True


def _literal(value: object) -> str:
    """In Jinja, as both transformers and llama.cpp read it."""
    if isinstance(value, str):
        escaped = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\r", "\\r")
        return f'"{escaped}"'
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(inner)}" for key, inner in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value)
