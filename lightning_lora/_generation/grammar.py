"""The form of a run's answers as a GBNF grammar, which both llama.cpp and llguidance read.

llama.cpp's own conversion of a schema moves optional keys to the end, where the model has not learned to write them.
"""

import json

from lightning_lora._stored.adapter_record import AnswerForm
from lightning_lora._system.types import Json

_ESCAPES = {code: f"\\x{code:02x}" for code in range(32)} | str.maketrans({'"': '\\"', "\\": "\\\\", "\n": "\\n"})
# Space is bounded, or a model that is unsure could write nothing else.
_JSON_RULES = {
    "space": r"[ \t\r\n]{0,64}",
    "string": r'"\"" ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""',
    "number": r'"-"? ("0" | [1-9] [0-9]{0,30}) ("." [0-9]{1,30})? ([eE] [-+]? [0-9]{1,3})?',
    "boolean": '"true" | "false"',
    "null": '"null"',
}


def grammar_of(form: AnswerForm) -> str:
    """Of a whole answer. With some tokenizers, its first token begins with a space."""
    if form.schema is None:
        choices = " | ".join(_literal(form.opening + label.text + form.closing) for label in form.labels)
        return f'root ::= " "? ({choices})\n'
    rules = _Rules()
    root = ['" "?', form.opening and _literal(form.opening), rules.of(form.schema)]
    root.append(form.closing and _literal(form.closing))
    named = {"root": " ".join(filter(None, root))} | rules.named
    return "".join(f"{name} ::= {rule}\n" for name, rule in named.items())


class _Rules:
    def __init__(self) -> None:
        self.named = dict(_JSON_RULES)

    def of(self, schema: Json) -> str:
        """The name of its rule. It knows the keywords that `schema_of` writes."""
        if "anyOf" in schema:
            return self._add(" | ".join(map(self.of, schema["anyOf"])))
        if "enum" in schema:
            return self._add(" | ".join(map(_json_text, schema["enum"])))
        if schema["type"] == "array":
            items = _repeated(self.of(schema["items"])) if "items" in schema else ""
            return self._add(f'"[" space {items} "]"')
        if schema["type"] == "object":
            return self._add(f'"{{" space {self._members(schema)} "}}"')
        return schema["type"]

    def _members(self, schema: Json) -> str:
        if others := schema["additionalProperties"]:
            return _repeated(self._member("string", others))
        choices: list[str] = []  # one for each key that can come first
        rest = ""  # what can follow the present key
        for key, own in reversed(schema["properties"].items()):
            member = self._member(_json_text(key), own)
            is_required = key in schema["required"]
            choices = [f"{member} {rest}", *(() if is_required else choices)]
            rest = self._add(f'("," space {member}){"" if is_required else "?"} {rest}')
        return f"(({' | '.join(choices)}) space){'' if schema['required'] else '?'}" if choices else ""

    def _member(self, key: str, value: Json) -> str:
        return self._add(f'{key} " "? ":" " "? {self.of(value)}')

    def _add(self, rule: str) -> str:
        name = f"part{len(self.named)}"
        self.named[name] = rule.strip()
        return name


def _repeated(item: str) -> str:
    return f'({item} ("," space {item})* space)?'


def _json_text(text: str) -> str:
    """With its other letters escaped or not."""
    spellings = dict.fromkeys(json.dumps(text, ensure_ascii=escapes) for escapes in (False, True))
    return f"({' | '.join(map(_literal, spellings))})"


def _literal(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'
