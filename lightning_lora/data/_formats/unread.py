"""Columns that a detected format leaves unread, although the answer may depend on them."""

from lightning_lora._chat.messages import REASONING_FIELDS, Chat
from lightning_lora._chat.values import UndecidedError, is_empty
from lightning_lora.data._formats.advice import columns_setting
from lightning_lora.data._formats.builtin import PROMPTS
from lightning_lora.data._formats.row import RowView, normalize_name

_OF_PROMPT = {
    *("choices", "options", "passage", "passages", "contexts", "context", "document", "documents", "article", "table"),
    *("text_pair", "premise", "hypothesis", "input", "schema", "sql_context", *PROMPTS),
} - {"user"}
_OF_REASONING = {*REASONING_FIELDS, "cot", "complex_cot", "chain_of_thought", "rationale", "thought", "think"}
_OF_CALLS = {"tool_calls", "function_call"}
_ANY = _OF_PROMPT | _OF_REASONING | _OF_CALLS


def refuse_unread(row: RowView, chat: Chat) -> None:
    """A column that only repeats what the chat holds is no loss."""
    for column, value in row.unread.items():
        if (name := normalize_name(column)) not in _ANY or is_empty(value) or value in ([], "[]"):
            continue
        is_pair = "prompt" in row.format.columns and "response" in row.format.columns
        if (name in _OF_PROMPT and not is_pair) or isinstance(value, int | float) or _repeats(value, name, chat):
            continue
        way_in = "To learn it, move it into the assistant's turn of a list of messages"
        if is_pair and name not in _OF_CALLS:
            added = {"prompt": [*row.format.columns["prompt"], column]} if name in _OF_PROMPT else {"reasoning": column}
            way_in = f"To use it, pass {columns_setting(**row.format.as_argument | added)}"
        raise _undecided(row, column, way_in)


def refuse_unasked(row: RowView, prompt: Chat) -> None:
    """For a text that the model answers itself. Beside TRL's `prompt`, a raw question is what that was made from."""
    wanted = _OF_PROMPT - {*PROMPTS} if normalize_name(row.column("prompt")) == "prompt" else _OF_PROMPT
    for column, value in row.unread.items():
        if (name := normalize_name(column)) not in wanted or is_empty(value) or value in ([], "[]"):
            continue
        if not (isinstance(value, int | float) or _repeats(value, name, prompt)):
            shown = row.format.as_argument | {"prompt": [*row.format.columns["prompt"], column]}
            raise _undecided(row, column, f"To show it to the model, pass {columns_setting(**shown)}")


def _undecided(row: RowView, column: str, way_in: str) -> UndecidedError:
    return UndecidedError(
        f'the answer may depend on "{column}", which would not be read. {way_in}. '
        f"To leave it out, pass {columns_setting(**row.format.as_argument)}"
    )


def _repeats(value: object, name: str, chat: Chat) -> bool:
    if name in _OF_CALLS:
        return any("tool_calls" in turn for turn in chat.messages)
    said = "\n".join(turn["content"] + turn.get("reasoning_content", "") for turn in chat.messages)
    question = next((turn["content"] for turn in chat.messages if turn["role"] == "user"), said)
    parts = [str(part).strip() for part in (value if isinstance(value, list) else [value])]
    return all(part in said for part in parts) or (name in PROMPTS and question.partition("\n\n")[0] in parts[0])
