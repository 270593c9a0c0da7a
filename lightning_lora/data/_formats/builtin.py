"""The built-in row formats: lists of messages, prompt and response pairs, and plain text."""

import re
from collections.abc import Mapping, Set

from lightning_lora._chat.messages import (
    REASONING_FIELDS,
    Chat,
    Message,
    assistant_turn,
    is_call,
    read_messages,
    user_turn,
)
from lightning_lora._chat.values import BadRowError, UndecidedError, is_empty, list_of, object_of, parsed, text_of
from lightning_lora.data._formats.row import CHAT_EXTRAS, RowFormat, RowView, normalize_name

NAMED_PAIRS = {
    ("instruction", "instances"): "self-instruct",
    ("instruction", "output"): "alpaca",
    ("prompt", "completion"): "prompt/completion",
    ("question", "answer"): "question/answer",
}
CHAT_COLUMNS = {"messages": "messages", "conversations": "sharegpt", "conversation": "sharegpt"}
PROMPTS = ("instruction", "prompt", "question", "query", "problem", "user")
RESPONSES = ("output", "completion", "response", "answer", "solution", "assistant", "target")
PAIR_EXTRAS = {**CHAT_EXTRAS, "reasoning": REASONING_FIELDS, "history": ("history",)}
_MESSAGES_AS_TEXT = re.compile(
    r"""\[\s*\{\s*(?=["'](?:role|content|from|value)["']).*?"""
    r"""["'](?:role|from)["']:\s*["'](system|user|human|assistant|gpt)["']""",
    re.DOTALL,
)
# Next to one of these, "text" is more likely half of a pair than a document.
_NOT_WITH_TEXT = {*PROMPTS, *RESPONSES, "input", "label", "summary", "translation", "chosen"}


def detect_messages(names: Set[str]) -> RowFormat | None:
    for column, name in CHAT_COLUMNS.items():
        if column in names:
            return RowFormat(name, {"messages": [column]}, convert_messages)
    return None


def convert_messages(row: RowView) -> list[Chat]:
    return [row.chat(row.messages("messages"))]


def detect_text(names: Set[str]) -> RowFormat | None:
    if "text" in names and names.isdisjoint(_NOT_WITH_TEXT):
        return RowFormat("text", {"text": ["text"]}, convert_text, optional={})
    return None


def convert_text(row: RowView) -> str:
    return row.text("text", required=True)


def possible_pairs(names: Set[str]) -> list[tuple[str, str]]:
    prompts = [name for name in PROMPTS if name in names] or list(names & {"input"})
    named = [pair for pair in NAMED_PAIRS if set(pair) <= names]
    if not named and names >= {"query", "answers", "tools"}:  # xLAM
        return [("query", "answers")]
    return named or [(prompt, response) for prompt in prompts for response in RESPONSES if response in names]


def detect_pair(names: Set[str]) -> RowFormat | None:
    pairs = possible_pairs(names)
    if len(pairs) != 1:
        return None
    prompt, response = pairs[0]
    context = [name for name in ("input", "context") if name in names and name != prompt]
    name = NAMED_PAIRS.get(pairs[0], f"{prompt}/{response}")
    convert = _convert_instances if name == "self-instruct" else convert_pair
    return RowFormat(name, {"prompt": [prompt, *context], "response": [response]}, convert, PAIR_EXTRAS)


def convert_pair(row: RowView) -> list[Chat]:
    prompt, response = _prompt(row), _response(row)
    if texts_of(response[: len(prompt)]) == texts_of(prompt):  # it is the whole conversation
        response = response[len(prompt) :]
    lost = [name for name, value in row.values.items() if is_empty(value) and normalize_name(name) == "instruction"]
    if lost and (row.column("prompt") in lost or normalize_name(row.column("prompt")) == "input"):
        row.events.add("no_instruction")
    return [row.chat(history_of(row) + prompt + response)]


def texts_of(messages: list[Message]) -> list[tuple[str, str]]:
    return [(turn["role"], turn["content"]) for turn in messages]


def history_of(row: RowView) -> list[Message]:
    messages = []
    for name, value in row.cells("history"):
        for index, pair in enumerate(list_of(value, f'"{name}"')):
            where = f'"{name}[{index}]"'
            if not isinstance(pair, list | tuple) or len(pair) != 2 or is_empty(pair[1]):
                raise BadRowError(f"{where} is not a pair of a prompt and its answer")
            messages += [user_turn(text_of(pair[0], where)), assistant_turn(text_of(pair[1], where))]
    return messages


def _prompt(row: RowView) -> list[Message]:
    if holds_messages(row, "prompt"):
        return [turn | {"weight": 0} if "weight" in turn else turn for turn in row.messages("prompt")]
    return [user_turn(row.text("prompt", required=True))]


def _response(row: RowView) -> list[Message]:
    if not row.needs_answer and all(is_empty(value) for _, value in row.cells("response")):
        return []
    if "response" not in row.format.columns:
        raise UndecidedError("columns must name prompt and response. A prompt alone is for grpo and on_policy")
    if holds_messages(row, "response"):
        return row.messages("response")
    answer = _calls(row) or assistant_turn(row.text("response", required=True))
    if reasoning := row.text("reasoning"):
        answer["reasoning_content"] = reasoning
    return [answer]


def _calls(row: RowView) -> Message | None:
    """Beside tools, an answer that is nothing but calls in JSON is those calls."""
    name, value = row.cells("response")[0]
    if not row.tools or not isinstance(value, str | list | dict):
        return None
    try:
        value = parsed(value, name)
    except BadRowError:
        return None
    if value == []:
        raise BadRowError(f'"{name}" has neither a call nor a text, so there is nothing to learn from it')
    calls = value if isinstance(value, list) else [value]
    if not all(map(is_call, calls)):
        return None
    return read_messages([{"role": "assistant", "tool_calls": calls}], name)[0]


def holds_messages(row: RowView, role: str) -> bool:
    value = row.values.get(row.column(role))
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(value, str):  # as in a CSV cell
        is_reply = role == "response" and not holds_messages(row, "prompt")
        found = _MESSAGES_AS_TEXT.match(value.lstrip()) if value.rstrip().endswith("]") else None
        return found is not None and (not is_reply or found[1] in ("assistant", "gpt"))
    if isinstance(value, Mapping):  # one turn, unless it is an object that has a role
        return value.keys() in ({"role", "content"}, {"from", "value"})
    return isinstance(first, Mapping) and ("role" in first or {"from", "value"} <= first.keys())


def _convert_instances(row: RowView) -> list[Chat]:
    name, instruction, chats = row.column("response"), row.text("prompt", required=True), []
    for index, item in enumerate(list_of(row.values.get(name), f'"{name}"')):
        where = f"{name}[{index}]"
        instance = {normalize_name(key): value for key, value in object_of(item, f'"{where}"').items()}
        if is_empty(instance.get("output")):
            raise BadRowError(f'"{where}.output" is empty')
        given = "" if is_empty(instance.get("input")) else "\n\n" + text_of(instance["input"], f'"{where}.input"')
        answer = text_of(instance["output"], f'"{where}.output"')
        chats.append(row.chat([user_turn(instruction + given), assistant_turn(answer)]))
    if not chats:
        raise BadRowError(f'"{name}" is empty')
    return chats
