"""Preference rows: a prompt with a chosen and a rejected answer."""

import re
from collections.abc import Collection, Sequence, Set

from lightning_lora._chat.messages import Chat, Message, assistant_turn, user_turn
from lightning_lora._chat.values import BadRowError, is_empty
from lightning_lora.data._formats.advice import columns_setting
from lightning_lora.data._formats.builtin import CHAT_COLUMNS, PROMPTS, history_of, holds_messages, texts_of
from lightning_lora.data._formats.row import CHAT_EXTRAS, Preference, RowFormat, RowView, normalize_name
from lightning_lora.data._formats.transcripts import is_transcript, transcript_turns

SIDES = ("chosen", "rejected")
EXTRAS = {**CHAT_EXTRAS, "history": ("history",)}

_NAME = r"(?:(?:response|answer)_)?(?:{})(?:_(?:response|answer|output|completion|messages|text))?"
_CHOSEN = re.compile(_NAME.format("chosen|preferred|accepted"))
_REJECTED = re.compile(_NAME.format("reject(?:ed)?|non_preferred|dispreferred"))
_PROMPTS = (*PROMPTS, *CHAT_COLUMNS, "input", "context")


def pair_columns(names: Collection[str]) -> tuple[str, str] | None:
    """Among normalized names. Of several, the shortest is the answer itself."""
    chosen, rejected = (sorted(sorted(filter(side.fullmatch, names)), key=len) for side in (_CHOSEN, _REJECTED))
    return (chosen[0], rejected[0]) if chosen and rejected else None


def detect_preference(names: Set[str]) -> RowFormat | None:
    if (pair := pair_columns(names)) is None:
        return None
    prompt = [name for name in _PROMPTS if name in names][:1]
    if prompt and prompt[0] not in CHAT_COLUMNS:
        prompt += [name for name in ("input", "context") if name in names and name != prompt[0]]
    columns = {"prompt": prompt} if prompt else {}
    return RowFormat("preference", columns | {"chosen": [pair[0]], "rejected": [pair[1]]}, convert_preference, EXTRAS)


def convert_preference(row: RowView) -> Preference:
    prompt, sides = _prompt(row), [_turns(row, side) for side in SIDES]
    has_question = [any(turn["role"] == "user" for turn in turns) for turns in sides]
    if row.images and not (prompt or any(has_question)):
        prompt = [user_turn("")]
    if not (prompt or any(has_question)):
        return _plain_texts(row)
    if not all(has_question):
        _refuse_second_prompt(row)
    if not any(holds_messages(row, side) for side in SIDES):
        sides = _without_repeated_prompt(prompt, sides, row.events)
    chosen, rejected = (_conversation(row, prompt, turns, sides[0]) for turns in sides)
    start = _first_difference(row, chosen, rejected)
    return Preference(*(row.chat(learned_from(start, turns)) for turns in (chosen, rejected)))


def learned_from(start: int, turns: Sequence[Message]) -> list[Message]:
    return [turn | {"weight": 0} if index < start and "weight" in turn else turn for index, turn in enumerate(turns)]


def last_answer(chat: Chat) -> Chat:
    """The loss stays only on what follows the last question that is answered."""
    last = chat.learned_turns()[-1]
    asked = max((index for index in range(last) if chat.messages[index]["role"] == "user"), default=0)
    return chat._replace(messages=learned_from(asked, chat.messages))


def _prompt(row: RowView) -> list[Message]:
    role = next((role for role in ("prompt", "messages") if role in row.format.columns), None)
    if role is None:
        return []
    if role == "messages" or holds_messages(row, role):
        return history_of(row) + row.messages(role)
    text = row.text(role)
    if not is_transcript(text):
        return [*history_of(row), user_turn(text)] if text else []
    return [turn for turn in transcript_turns(text) if turn["content"]]  # it ends where the answer begins


def _turns(row: RowView, side: str) -> list[Message]:
    if holds_messages(row, side):
        return row.messages(side)
    text = row.text(side, required=True)
    if not is_transcript(text):
        is_after_marker = any(is_transcript(value) for _, value in row.cells("prompt"))
        return [assistant_turn(text.strip() if is_after_marker else text)]
    turns = transcript_turns(text)
    if not turns[-1]["content"]:
        raise BadRowError(f'the last turn of "{row.column(side)}" is empty')
    return turns


def _plain_texts(row: RowView) -> Preference:
    """Two texts that begin alike, with nothing to say where a prompt would end."""
    if "prompt" in row.format.columns:
        raise BadRowError(f'"{row.column("prompt")}" is empty')
    has_other_prose = row.format.name != "columns" and any(
        isinstance(value, str) and len(value.split()) > 1 for value in row.unread.values()
    )
    if not (has_other_prose or any(holds_messages(row, side) for side in SIDES)):
        chosen, rejected = map(row.text, SIDES)
        if chosen.split()[0] == rejected.split()[0]:
            row.events.add("no_prompt")
            return Preference(chosen, rejected)
    raise BadRowError(f"the row has two answers, but no prompt that is known by its name. Pass {pair_setting()}")


def _refuse_second_prompt(row: RowView) -> None:
    if row.format.name == "columns" or "prompt" not in row.format.columns:
        return
    used = row.column("prompt")
    for name, value in row.unread.items():
        if normalize_name(name) in _PROMPTS and not is_empty(value) and value != row.values.get(used):
            raise BadRowError(f'both "{used}" and "{name}" could be the prompt. Pass {pair_setting()}')


def _without_repeated_prompt(
    prompt: list[Message], sides: list[list[Message]], events: set[str]
) -> list[list[Message]]:
    """Two texts may each be the prompt and then the answer."""
    if not prompt or any(len(turns) > 1 for turns in sides):
        return sides
    repeated = re.compile(re.escape(prompt[-1]["content"].strip()) + r"\s+(?=\S)")
    found = [match for (turn,) in sides if (match := repeated.match(turn["content"].lstrip()))]
    if len(found) < len(sides):
        return sides
    events.add("prompt_repeated")
    return [[assistant_turn(match.string[match.end() :])] for match in found]


def _conversation(row: RowView, prompt: list[Message], turns: list[Message], chosen: list[Message]) -> list[Message]:
    """The prompt and then `turns`, unless those are the whole conversation already."""
    spoken, own = ([turn for turn in side if turn["role"] != "system"] for side in (prompt, turns))
    system = [] if len(own) < len(turns) else prompt[: len(prompt) - len(spoken)]
    if not own or not spoken:
        return system + turns
    ends_with_answer = spoken[-1]["role"] == "assistant"
    if own[0]["role"] != "user":
        if ends_with_answer and texts_of(prompt[-len(chosen) :]) != texts_of(chosen):
            raise BadRowError("the prompt ends with an answer of its own, before the two that are compared")
        return (prompt[: -len(chosen)] if ends_with_answer else prompt) + turns
    if _words(spoken[0]) in "\n".join(map(_words, turns)) or (len(spoken) == 1 and _words(own[0]) in _words(spoken[0])):
        return system + turns
    if ends_with_answer:
        return prompt + turns
    raise BadRowError(
        "the answers are whole conversations, and the row's prompt is not in them. To leave it out, pass "
        f"{columns_setting(chosen=str(row.column('chosen')), rejected=str(row.column('rejected')))}"
    )


def _first_difference(row: RowView, chosen: list[Message], rejected: list[Message]) -> int:
    """The turn from which the answers are compared. Several turns of the assistant in a row are one answer."""
    same = [one | {"weight": 0} == other | {"weight": 0} for one, other in zip(chosen, rejected, strict=False)]
    start = [*same, False].index(False)
    if start == len(chosen) == len(rejected):
        return 0  # they are dropped once they are tokenized
    speakers = {turns[start]["role"] for turns in (chosen, rejected) if start < len(turns)}
    if speakers != {"assistant"}:
        names = " and ".join(f'"{row.column(side)}"' for side in SIDES)
        speaker = min(speakers - {"assistant"})
        raise BadRowError(f"{names} first differ in a {speaker} turn, so they do not answer the same prompt")
    while start and chosen[start - 1]["role"] == "assistant":
        start -= 1
    return start


def _words(turn: Message) -> str:
    return " ".join(turn["content"].split())


def pair_setting() -> str:
    return columns_setting(prompt="COLUMN", chosen="COLUMN", rejected="COLUMN")
