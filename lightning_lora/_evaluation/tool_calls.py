"""The tool calls in a model's text. References are read the same way, once their chat template has written them."""

import ast
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from lightning_lora._chat.messages import ARGUMENT_KEYS
from lightning_lora._evaluation.parsing import parse_json

_CALL_KEYS = {"name", "id", "type", *ARGUMENT_KEYS}
# Each gives the name and the value of an argument: for Qwen3-Coder, for MiniMax, DeepSeek and MiniCPM, and for GLM.
_TAGGED_ARGUMENTS = (
    re.compile(r"<parameter=([^>]+)>(.*?)</parameter>", re.DOTALL),
    re.compile(r'param(?:eter)? name="([^"]+)"[^<>]*>(<!\[CDATA\[.*?]]>|.*?)</[^<>]*param(?:eter)?>', re.DOTALL),
    re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL),
)
_MARKER_CHARACTERS = 8


class Call(NamedTuple):
    name: str
    arguments: object  # a dict, or their text where that has no form that we know


def json_calls(text: str) -> list[Call]:
    """Objects with a name and arguments, as Qwen, Llama 3, Hermes and our own templates write them."""
    return [call for value in _json_values(text) for call in _calls_in(value)]


class NamedCalls:
    """For templates that write the function's name outside JSON. A call is a name after the template's marker."""

    def __init__(self, references: Collection[tuple[str, Collection[str]]]) -> None:
        """Each reference is a text with a call, and the names of the functions that it may call."""
        self._markers = set()
        for text, functions in references:
            named = list(re.finditer(rf"(?<![\w-])({'|'.join(map(re.escape, functions))})(?![\w-])", text))
            # A name in a sentence has a space after it. One in a call has its arguments or a tag.
            for match in (match for match in named if not re.match(r" \w|[.,]", text[match.end() :])):
                before = text[: match.start()]
                self._markers.add(re.sub(r".*[)>\]](?=\W)", "", before[-_MARKER_CHARACTERS:], flags=re.DOTALL))

    def __call__(self, text: str) -> list[Call]:
        starts = "|".join(re.escape(marker) if marker.strip() else r"^\s*" for marker in sorted(self._markers))
        found = list(re.finditer(rf"(?:{starts})([\w.-]*\w)(?=[(<\[{{>\"\n]| *<)", text)) if self._markers else []
        ends = [match.start() for match in found[1:]] + [len(text)]
        return [Call(match[1], _arguments(text[match.end() : end])) for match, end in zip(found, ends, strict=False)]


def _json_values(text: str) -> Iterator[object]:
    decoder, end = json.JSONDecoder(), 0
    for start in (match.start() for match in re.finditer(r"\{", text)):
        if start >= end:
            with suppress(ValueError, RecursionError):
                value, end = decoder.raw_decode(text, start)
                yield value


def _calls_in(value: object) -> Iterator[Call]:
    if isinstance(value, list):
        yield from (call for item in value for call in _calls_in(item))
    elif isinstance(value, dict):
        key = next((key for key in ARGUMENT_KEYS if key in value), None)
        if key and isinstance(value.get("name"), str) and value.keys() <= _CALL_KEYS:
            arguments = parse_json(value[key]) if isinstance(value[key], str) else value[key]
            if isinstance(arguments, dict):
                yield Call(value["name"], arguments)
        else:
            yield from _calls_in([value.get(key) for key in ("function", "function_call", "tool_calls")])


def _arguments(text: str) -> object:
    """`text` is what follows a function's name."""
    if text.startswith("(") and (keywords := _python_arguments(text)) is not None:
        return keywords
    for pattern in _TAGGED_ARGUMENTS:
        if pairs := pattern.findall(text):
            return {name.strip(): _json_or_text(_without_cdata(value.strip())) for name, value in pairs}
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    return " ".join(text.split())


def _without_cdata(text: str) -> str:
    return text.removeprefix("<![CDATA[").removesuffix("]]>") if text.startswith("<![CDATA[") else text


def _python_arguments(text: str) -> dict[str, object] | None:
    """Parsed, and never run."""
    for end in (match.end() for match in re.finditer(r"\)", text)):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            call = ast.parse(f"f{text[:end]}", mode="eval").body
            if isinstance(call, ast.Call) and not call.args:
                return {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}
    return None


def _literal(node: ast.expr) -> object:
    return _json_or_text(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
