"""Glaive's function-calling rows: schemas in the text of `system`, and a whole conversation in the text of `chat`."""

import json
import re

from lightning_lora._chat.values import BadRowError
from lightning_lora._system.types import Json

_SPEAKER = re.compile(r"(?:^|\n\n+|(?<=<\|endoftext\|>)\s*)(USER|ASSISTANT|FUNCTION RESPONSE): ?")
_ROLES = {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
_QUOTED_ARGUMENTS = re.compile(r"""(?<="arguments": )'(.*)'(?=\s*\}\s*\Z)""", re.DOTALL)


def is_glaive(row: Json) -> bool:
    return isinstance(chat := row.get("chat"), str) and chat.lstrip().startswith("USER:")


def from_glaive(row: Json) -> Json:
    _, *parts = _SPEAKER.split(row["chat"].strip())
    messages = [_turn(_ROLES[speaker], said) for speaker, said in zip(parts[::2], parts[1::2], strict=True)]
    system, tools = _split_system(str(row.get("system") or ""))
    rest = {name: value for name, value in row.items() if name != "chat"}
    return rest | {"messages": messages, "system": system, "tools": tools}


def _turn(role: str, said: str) -> Json:
    text = said.strip().removesuffix("<|endoftext|>").strip()
    before, marker, call = text.partition("<functioncall>")
    if role != "assistant" or not marker:
        return {"role": role, "content": text}
    call = _QUOTED_ARGUMENTS.sub(lambda match: match[1].replace("\\'", "'"), call)
    return {"role": role, "content": before.strip(), "function_call": call}


def _split_system(system: str) -> tuple[str, list[object]]:
    prose, brace, rest = system.removeprefix("SYSTEM:").partition("{")
    schemas, tools = brace + rest, []
    while schemas.startswith("{"):
        try:
            tool, end = json.JSONDecoder(strict=False).raw_decode(schemas)
        except (ValueError, RecursionError):
            raise BadRowError('"system" has a function whose schema is not valid JSON') from None
        tools.append(tool)
        schemas = schemas[end:].lstrip()
    return "\n\n".join(filter(None, [prose.strip().removesuffix(" -"), schemas.strip()])), tools
