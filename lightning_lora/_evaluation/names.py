"""The names of the built-in metrics."""

from collections.abc import Collection

ALWAYS = ("exact_match", "stopped")
NAMES = (
    *ALWAYS,
    *("json_valid", "json_match", "json_fields", "macro_f1", "final_number"),
    *("tool_name", "tool_arguments", "no_call", "rouge_l", "bleu"),
)
FIELD_PREFIX = "field/"
RANKING = ("preference_accuracy", "preference_accuracy_per_token")  # only `evaluate` has these, for preference pairs
REWARD = "reward"  # the sum of a run's rewards. Each of them is under REWARDS_PREFIX
REWARDS_PREFIX = "rewards/"
_LEADING = (RANKING[0], "tool_arguments", "json_match", "final_number", "rouge_l")


def lead_metric(names: Collection[str]) -> str:
    """The one that says best whether the task is done. Labels have `macro_f1`, and are led by their accuracy."""
    if REWARD in names:
        return REWARD
    if "macro_f1" in names:
        return "exact_match"
    return next((name for name in _LEADING if name in names), "exact_match" if "exact_match" in names else "stopped")


def is_share(name: str) -> bool:
    return name in RANKING or choice_for(name) is not None


def choice_for(name: str) -> str | None:
    """What to ask for in order to get the built-in metric of this name."""
    return "json_fields" if name.startswith(FIELD_PREFIX) else name if name in NAMES else None


def choice_for_logged(logged: str | None) -> str | None:
    """The same for a name such as val/exact_match."""
    stage, _, name = (logged or "").partition("/")
    return choice_for(name) if stage in ("val", "test") else None
