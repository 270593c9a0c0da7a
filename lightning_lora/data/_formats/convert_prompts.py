"""From the rows of one source to prompts that the model answers itself. A row's own answer is only a reference."""

import json
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import NamedTuple

from lightning_lora._chat.conversation import Prompt
from lightning_lora._chat.messages import Chat, assistant_turn
from lightning_lora._chat.values import BadRowError, is_empty, json_text
from lightning_lora._system.types import Json
from lightning_lora.data._formats import builtin
from lightning_lora.data._formats.advice import columns_setting
from lightning_lora.data._formats.convert import RowConverter
from lightning_lora.data._formats.detect import UnknownColumnsError
from lightning_lora.data._formats.images import image_columns
from lightning_lora.data._formats.labelling import detect_labelling
from lightning_lora.data._formats.refusals import refuse_media, refuse_media_as_prompt
from lightning_lora.data._formats.row import RowFormat, RowView, normalize_name
from lightning_lora.data._formats.unread import refuse_unasked
from lightning_lora.data._readers.streams import as_json

_REFERENCES = ("answer", *builtin.RESPONSES, "ground_truth", "reference")  # the first that a row has


class Problem(NamedTuple):
    """A prompt, with what its answers are judged by."""

    chat: Chat  # its last turn is the reference answer, and is empty where the row has none
    prompt: Prompt  # a text or a list of messages, whichever the row has
    columns: Json  # all of the row's


def detect_prompt(names: Set[str]) -> RowFormat | None:
    """A column named prompt is the prompt, as in TRL. Otherwise the formats with an answer come first."""
    prompts = [name for name in builtin.PROMPTS if name in names] or list(names & {"input"})
    if "prompt" in names:
        prompts = ["prompt"]
    elif any(detect(names) for detect in (builtin.detect_messages, builtin.detect_pair, detect_labelling)):
        return None
    if len(prompts) != 1:
        return None
    columns = {"prompt": list(prompts)}
    if "prompt" not in names:  # beside that, these may be for the reward alone
        columns["prompt"] += [name for name in ("input", "context") if name in names - {*prompts}]
    references = [name for name in _REFERENCES if name in names]
    if references:
        columns["response"] = references[:1]
    return RowFormat("/".join([*prompts, *references[:1]]), columns, builtin.convert_pair, builtin.PAIR_EXTRAS)


class PromptConverter(RowConverter):
    _detectors = (detect_prompt,)

    def convert_wanted(self, value: object, events: set[str]) -> list[Chat]:
        return [self.problem(value, events).chat]

    def problem(self, value: object, events: set[str]) -> Problem:
        _refuse_images(value)
        try:
            given = self._view(value, events)
        except UnknownColumnsError as error:
            raise BadRowError(error.cause, _name_the_prompt()) from None
        if not given.format.is_chat:
            raise BadRowError(f"the row is {given.format.name}, and has no prompt", _name_the_prompt())
        if self._named:
            refuse_media_as_prompt(given)
        else:
            refuse_media(given.unread)

        row = replace(given, values=given.values | _answer_as_text(given), needs_answer=False)
        chat = self._chat(row)
        turns = [{key: item for key, item in turn.items() if key != "weight"} for turn in chat.messages[:-1]]
        is_text = "prompt" in row.format.columns and not builtin.holds_messages(row, "prompt")
        if is_text and not self._named:
            refuse_unasked(row, Chat(turns))
        columns = value if isinstance(value, Mapping) else given.values
        self.format_counts[row.format.name] += 1
        self.unused_columns.clear()  # a reward may read any
        return Problem(chat, turns[-1]["content"] if is_text else turns, _storable(columns))

    def _chat(self, row: RowView) -> Chat:
        """Only its last turn counts as an answer."""
        if "chosen" in row.format.columns:
            raise BadRowError("columns names chosen and rejected answers, which are not used here", _name_the_prompt())
        has_turns = "prompt" in row.format.columns and builtin.holds_messages(row, "prompt")
        if has_turns and row.messages("prompt")[-1]["role"] == "assistant":
            raise BadRowError(f'"{row.column("prompt")}" ends with the assistant\'s turn, so it asks for no answer')
        chats = row.format.convert(row)
        if not isinstance(chats, list) or len(chats) != 1:
            raise BadRowError("the row must hold one prompt")
        turns = list(chats[0].messages)
        answer = turns.pop() if turns and turns[-1]["role"] == "assistant" else self._separate_answer(row)
        if not any(turn["role"] == "user" for turn in turns):
            raise BadRowError("the row has no user turn, so there is no prompt")
        if not answer.get("weight") or self._is_marked_bad(row):
            answer = assistant_turn("")
        earlier = [turn | {"weight": 0} if "weight" in turn else turn for turn in turns]
        return chats[0]._replace(messages=[*earlier, answer])

    def _separate_answer(self, row: RowView) -> Json:
        """Beside a list of messages that ends with its question."""
        values = {normalize_name(name): value for name, value in row.unread.items() if not is_empty(value)}
        found = next((values[name] for name in _REFERENCES if name in values and not self._named), "")
        return assistant_turn(found if isinstance(found, str) else json_text(found, "the answer"))

    def _is_marked_bad(self, row: RowView) -> bool:
        try:
            return self._is_unwanted(row)
        except BadRowError:  # a column that may be a verdict on the answer, or the reward's own
            return False


def _answer_as_text(row: RowView) -> Json:
    """A reference may be a number or a list."""
    if "response" not in row.format.columns or row.tools or builtin.holds_messages(row, "response"):
        return {}
    name = row.column("response")
    value = row.values.get(name)
    is_json = isinstance(value, int | float | list | dict) and not is_empty(value)
    return {name: json_text(value, f'"{name}"')} if is_json and row.format.name != "self-instruct" else {}


def _storable(columns: Mapping[str, object]) -> Json:
    """A blank that pandas has made NaN is None, as it is for TRL."""
    text = json.dumps({str(name): value for name, value in columns.items()}, default=as_json)
    return json.loads(text, parse_constant=lambda name: None if name == "NaN" else float(name))


def _refuse_images(value: object) -> None:
    cells = value if isinstance(value, Mapping) else {"messages": value}
    for name, cell in cells.items():
        turns = [turn for turn in cell if isinstance(turn, Mapping)] if isinstance(cell, list) else []
        parts = [part for turn in turns if isinstance(turn.get("content"), list) for part in turn["content"]]
        has_image_part = any(isinstance(part, Mapping) and "image" in str(part.get("type")) for part in parts)
        if has_image_part or name in image_columns(cells):
            raise BadRowError(f'"{name}" holds images, and grpo and on_policy take only text')


def _name_the_prompt() -> str:
    return f"Name the prompt, as in {columns_setting(prompt='COLUMN')}"
