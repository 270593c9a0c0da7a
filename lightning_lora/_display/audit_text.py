"""The result of `audit` as text."""

from collections.abc import Iterator

from lightning_lora._display.console import plural
from lightning_lora._evaluation.formatting import last_turn, shortened
from lightning_lora._system.types import Json

_LONGEST_TEXT = 300
_CONFLICTS_SHOWN = 10
_ANSWERS_SHOWN = 5


def audit_title(result: Json) -> str:
    by = "how seldom similar rows have their answer" if result["ranked_by"] == "neighbours" else "their loss"
    count = f"{len(result['suspects']):,} of {plural(result['answers'], 'answer')}"
    return f"{result['model']}: the {count} that are most doubtful, by {by}. In clean data, these are right too."


def audit_text(result: Json) -> str:
    return "\n".join([audit_title(result), *_suspect_lines(result), "", *conflict_lines(result)])


def _suspect_lines(result: Json) -> Iterator[str]:
    for number, row in enumerate(result["suspects"], 1):
        yield f"\n{number}. {row['place']}{' (held out)' * row['held_out']}, loss {row['loss']:.3f}"
        yield _field("Prompt", last_turn(row["prompt"]))
        yield _field("In the data", row["reference"])
        yield _field("The model", row["answer"])
        if "neighbours_answer" in row:
            yield _field(
                "Similar rows", f"{row['neighbours_answer']} ({row['neighbours_agree']:.0%} agree with the data)"
            )


def conflict_lines(result: Json) -> Iterator[str]:
    if not (conflicts := result["conflicts"]):
        yield "No prompt repeats with different answers."
        return
    shown = f" The first {_CONFLICTS_SHOWN}:" * (len(conflicts) > _CONFLICTS_SHOWN)
    yield f"{plural(len(conflicts), 'prompt')} repeat{'s' * (len(conflicts) == 1)} with different answers.{shown}"
    for conflict in conflicts[:_CONFLICTS_SHOWN]:
        yield "\n" + _field("Prompt", last_turn(conflict["prompt"]))
        for answer in conflict["answers"][:_ANSWERS_SHOWN]:
            first, *others = answer["places"]
            yield _field("Answer", f"{answer['answer']} ({first}{f' and {len(others):,} more' * bool(others)})")


def _field(name: str, text: str) -> str:
    return f"  {name:<14}" + shortened(text, _LONGEST_TEXT).replace("\n", "\n" + " " * 16)
