"""The flags with which files say whether a turn or a row is to be learned."""

from collections.abc import Mapping

from lightning_lora._chat.values import BadRowError, is_empty

WEIGHTS = ("weight", "loss_weight", "loss_scale", "sample_weight")
LEARN = (
    *WEIGHTS,
    "loss",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
    "learn",
    "has_loss",
    "do_train",
    "calculate_loss",
    "compute_loss",
)
_DO_NOT_LEARN = ("masked", "ignore", "no_loss", "disable_loss", "skip_loss")
_WORDS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


def truth_of(value: object) -> bool | None:
    """True or false, as JSON, a number or a spreadsheet spells it. None for any other value."""
    return _WORDS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def is_learned(fields: Mapping[str, object], path: str) -> bool:
    """False if any flag among a turn's `fields` says so. Their keys are in lower case."""
    if not is_empty(fields.get("mask")):
        raise BadRowError(f'"{path}.mask" could mean either to learn the turn or not to. Rename it "train" or "masked"')
    learned = fields.get("label") is not False
    for name in (*LEARN, *_DO_NOT_LEARN):
        if is_empty(value := fields.get(name)):
            continue
        if (truth := truth_of(value)) is None:
            raise BadRowError(f'"{path}.{name}" must be 0 or 1')
        learned = learned and truth == (name in LEARN)
    for name in ("train_detail", "training_detail"):
        spans = fields.get(name)
        if isinstance(spans, list) and any(isinstance(span, Mapping) and not span.get("train") for span in spans):
            raise BadRowError(
                f'"{path}.{name}" leaves part of an answer out, but a turn is learned whole or not at all'
            )
    return learned
