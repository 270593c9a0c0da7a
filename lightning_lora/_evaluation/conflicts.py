"""Prompts that repeat with different answers."""

from collections.abc import Sequence

from lightning_lora._chat.prompter import Prompter
from lightning_lora._evaluation.cases import Case, Exchange, make_case
from lightning_lora._system.types import Json


def conflicts(exchanges: Sequence[Exchange], prompter: Prompter) -> list[Json]:
    """Those with the most rows first. Prompts may differ in case and spacing."""
    alike: dict[int, list[Exchange]] = {}
    for exchange in exchanges:
        alike.setdefault(exchange.key.with_system, []).append(exchange)
    groups = []
    for repeated in (group for group in alike.values() if len(group) > 1):
        by_context: dict[str, list[Case]] = {}
        for case in (make_case(exchange, prompter) for exchange in repeated):
            whole = "".join(prompter.decode(case.ids).casefold().split())  # with the tools and the earlier answers
            by_context.setdefault(whole, []).append(case)
        groups += [cases for cases in by_context.values() if len({case.references[0] for case in cases}) > 1]
    return [_described(cases) for cases in sorted(groups, key=len, reverse=True)]


def _described(cases: Sequence[Case]) -> Json:
    places: dict[str, list[str]] = {}
    for case in cases:
        places.setdefault(case.references[0], []).append(case.place)
    return {"prompt": cases[0].prompt, "answers": [{"answer": text, "places": own} for text, own in places.items()]}
