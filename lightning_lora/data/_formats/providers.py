"""Rewriting the chats of Gemini, Bedrock, Anthropic and some trainers into OpenAI's form."""

from collections.abc import Collection, Iterator, Mapping

from lightning_lora._chat.messages import ROLES, TEXT_PARTS
from lightning_lora._chat.values import BadRowError, is_empty, list_of, object_of, parsed
from lightning_lora._system.types import Json
from lightning_lora.data._formats.flags import LEARN, is_learned
from lightning_lora.data._formats.glaive import from_glaive, is_glaive

_PLAIN = {"role", "content"}
_ASKING = ("human", "user", "input", "prompt", "question", "instruction", "query")
_ANSWERING = ("assistant", "gpt", "bot", "output", "response", "answer", "completion")
_CALLS = ("functioncall", "tooluse", "toolcall")
_RESULTS = ("functionresponse", "toolresult")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos", "document", "inlinedata", "filedata")


def standard_row(row: Json, named: Collection[str] = ()) -> Json:
    """The row with the usual names for its messages, system prompt and tools. The `named` columns keep theirs."""
    if not named and is_glaive(row):
        return from_glaive(row)
    contents = row.get("contents")
    is_gemini = "parts" in contents and contents[:1] == "[" if isinstance(contents, str) else _has(contents, "parts")
    renamed = {"contents": "messages"} if is_gemini and not named else {}
    if is_gemini:
        renamed |= dict.fromkeys(("systemInstruction", "system_instruction"), "system")
    renamed = {old: new for old, new in renamed.items() if old not in named and new not in row}
    row = {renamed.get(name, name): value for name, value in row.items()} if renamed else row
    if "preferred_output" in row and isinstance(asked := row.get("input"), Mapping) and "messages" in asked:
        row = {"tools": asked.get("tools")} | row | {"input": asked["messages"]}  # OpenAI's preference rows
    if isinstance(config := row.get("toolConfig"), Mapping) and "tools" in config and "tools" not in row:
        row = {name: value for name, value in row.items() if name != "toolConfig"} | {"tools": config["tools"]}
    return row


def standard_tools(value: object, field: str) -> list[object]:
    tools: list[object] = []
    for tool in list_of([value] if isinstance(value, Mapping) else value, f'"{field}"'):
        fields = _simple_keys(tool) if isinstance(tool, Mapping) else {}
        if "functiondeclarations" in fields:
            tools += list_of(fields["functiondeclarations"], f'"{field}"')
        elif "toolspec" in fields:
            spec = object_of(fields["toolspec"], f'"{field}"')
            schema = object_of(spec.pop("inputSchema", {}), f'"{field}"')
            tools.append(spec | {"parameters": schema.get("json", schema)})
        else:
            tools.append(tool)
    return tools


def text_of_blocks(value: object) -> object:
    """A system prompt that is given as blocks of text, with a line break between them. Any other value as it is."""
    blocks = value.get("parts", [value]) if isinstance(value, Mapping) else value
    if not isinstance(blocks, list):
        return value
    blocks = [block for block in blocks if block not in ({}, {"text": None})]
    texts = [block.get("text", block.get("value")) if isinstance(block, Mapping) else None for block in blocks]
    is_text = all(isinstance(text, str) for text in texts) and all(len(block) <= 3 for block in blocks)
    return "\n".join(map(str, texts)) if is_text else value


def standard_turns(value: object, field: str) -> list[object]:
    """Each turn has a role, content that is text or text parts, and for an answer a `weight` in place of any flags."""
    turns: list[object] = []
    for index, item in enumerate(list_of(value, f'"{field}"')):
        if not isinstance(item, Mapping) or (item.keys() == _PLAIN and isinstance(item["content"], str)):
            turns.append(item)  # for `read_messages` to take or refuse as it is
            continue
        fields = {str(key).strip().lower(): part for key, part in item.items() if part is not None}
        for turn in _unpaired(fields):
            turns += _standard_turn(turn, f"{field}[{index}]")
    return turns


def with_turn_flags(turns: object, row: Json, field: str) -> object:
    """A row may hold its turns' flags in a list beside them."""
    for name in (name for name in LEARN if isinstance(row.get(name), list)):
        listed = list_of(turns, f'"{field}"')
        if len(row[name]) != len(listed):
            raise BadRowError(f'"{name}" has {len(row[name])} values, but "{field}" has {len(listed)} turns')
        turns = [object_of(turn, f'"{field}"') | {name: flag} for turn, flag in zip(listed, row[name], strict=True)]
    return turns


def _unpaired(turn: Json) -> list[Json]:
    """One object may hold a prompt and its answer."""
    if "role" in turn or "from" in turn:
        return [turn]
    if "parts" in turn:
        return [turn | {"role": "user"}]  # Gemini's default
    asking, answering = ([name for name in names if name in turn] for names in (_ASKING, _ANSWERING))
    if len(asking) != 1 or len(answering) > 1:
        return [turn]
    system = [] if is_empty(turn.get("system")) else [{"role": "system", "content": turn["system"]}]
    answer = [turn | {"role": "assistant", "content": turn[name]} for name in answering]
    return [*system, {"role": "user", "content": turn[asking[0]]}, *answer]


def _standard_turn(turn: Json, path: str) -> Iterator[Json]:
    """Tool results that are blocks of a turn become turns of their own."""
    if media := [name for name in _MEDIA if turn.get(name)]:
        raise BadRowError(
            f'"{path}" has "{media[0]}". Only images are read, as parts of its content with the type image'
        )
    role = ROLES.get(str(turn.get("role", turn.get("from"))).strip().lower())
    is_answer, is_tool = role == "assistant", role == "tool"
    verdicts = {is_learned(turn, path)} if is_answer else set()
    key = next((key for key in ("content", "parts", "value") if key in turn), "content")
    blocks = (
        [turn[key]] if isinstance(turn.get(key), Mapping) and "text" in turn[key] and not is_tool else turn.get(key)
    )
    if isinstance(blocks, list) and (not is_tool or key == "parts" or _has(blocks, "type", "value")):
        parts, calls, results = _sorted_blocks(blocks, f"{path}.{key}")
        yield from results
        if results and not parts:
            return
        turn = turn | {"content": parts}
        if calls:
            turn["tool_calls"] = calls
        if is_answer and verdicts == {True}:
            verdicts = {
                is_learned(block, f"{path}.{key}") for block in blocks if isinstance(block, Mapping)
            } or verdicts
    if len(verdicts) > 1:
        raise BadRowError(f'"{path}" leaves part of an answer out, but a turn is learned whole or not at all')
    yield turn | {"weight": int(verdicts.pop())} if is_answer else turn


def _sorted_blocks(blocks: list[object], path: str) -> tuple[list[object], list[Json], list[Json]]:
    """The parts with text or reasoning, the tool calls, and the tool results as turns."""
    parts: list[object] = []
    calls: list[Json] = []
    results: list[Json] = []
    for block in blocks:
        if not isinstance(block, Mapping):
            parts.append(block)
            continue
        fields, where = _simple_keys(block), f'a part of "{path}"'
        known = (*_CALLS, *_RESULTS, *_MEDIA, "reasoningcontent")
        kind = str(fields.get("type") or next((key for key in fields if key in known), "text"))
        simple_kind, text = kind.replace("_", "").lower(), fields.get("value", fields.get("content"))
        if simple_kind in (*_CALLS, *_RESULTS):
            inner = _simple_keys(object_of(parsed(fields.get(simple_kind, fields.get("value", block)), where), where))
            name, identity = inner.get("name"), inner.get("tooluseid", inner.get("id"))
            if simple_kind in _CALLS:
                arguments = next((inner[key] for key in ("input", "args", "arguments") if key in inner), None)
                calls.append({"id": identity, "name": name, "arguments": arguments})
            else:
                results.append({"role": "tool", "name": name, "tool_call_id": identity, "content": _result(inner)})
        elif simple_kind == "reasoningcontent" and isinstance(thought := fields.get(simple_kind), Mapping):
            parts.append({"type": "reasoning", "text": object_of(thought.get("reasoningText"), where).get("text")})
        else:
            kind = "reasoning" if fields.get("thought") is True and kind in TEXT_PARTS else kind
            parts.append(({} if text is None else {"text": text}) | dict(block) | {"type": kind})
    return parts, calls, results


def _result(fields: Json) -> object:
    content = fields.get("response", fields.get("content", ""))
    if isinstance(content, list) and _has(content, "json") and len(content) == 1:
        return content[0]["json"]
    return text_of_blocks(content) if isinstance(content, list) else content


def _has(items: object, *keys: str) -> bool:
    """Whether it is a list whose first item has these keys."""
    first = items[0] if isinstance(items, list) and items else None
    return isinstance(first, Mapping) and all(key in first for key in keys)


def _simple_keys(fields: Mapping[str, object]) -> Json:
    """The same for camel case and snake case."""
    return {str(key).replace("_", "").lower(): value for key, value in fields.items() if value is not None}
