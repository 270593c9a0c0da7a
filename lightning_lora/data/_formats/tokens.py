"""Rows that are tokenized already."""

from collections.abc import Set

from lightning_lora._chat.values import BadRowError, list_of
from lightning_lora._system.types import Json
from lightning_lora.data._formats.row import RowFormat, RowView, Tokens

_NO_LOSS = -100
_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask", "label_mask")
_OPTIONAL = {
    "labels": ("labels", "label_ids", "target_ids"),
    "mask": _MASKS,
    "attention": ("attention_mask",),
    "positions": ("position_ids",),
}


def detect_tokens(names: Set[str]) -> RowFormat | None:
    return RowFormat("tokens", {"tokens": ["input_ids"]}, _convert, _OPTIONAL) if "input_ids" in names else None


def has_loss_mask(row: Json) -> bool:
    return all(any(row.get(name) is not None for name in names) for names in (["input_ids"], ["labels", *_MASKS]))


def _convert(row: RowView) -> Tokens:
    name = row.column("tokens")
    ids = _numbers(row.values.get(name), name)
    if not all(0 <= token < 2**31 for token in ids):
        raise BadRowError(f'"{name}" holds a number that is no token id')

    def columns(role: str) -> list[list[int]]:
        found = {other: _numbers(value, other) for other, value in row.cells(role) if value is not None}
        for other, numbers in found.items():
            if len(numbers) != len(ids):
                raise BadRowError(f'"{other}" has {len(numbers)} values, but "{name}" has {len(ids)}')
        return list(found.values())

    for other, value in row.unread.items():
        may_mask = isinstance(value, list) and (_NO_LOSS in value or "mask" in other) and other != "special_tokens_mask"
        if may_mask and not (columns("labels") or columns("mask")):
            raise BadRowError(
                f'"{other}" may say which tokens have loss. Rename it "labels" or "loss_mask", or remove it'
            )
    masks = columns("mask")
    for labels in columns("labels"):
        if any(label not in (token, _NO_LOSS) for token, label in zip(ids, labels, strict=True)):
            raise BadRowError(f'each label must be -100 or the id at the same position of "{name}", and not shifted')
        masks.append([label != _NO_LOSS for label in labels])
    attention = columns("attention")
    real = [index for index in range(len(ids)) if all(mask[index] for mask in attention)]
    if any(positions[index] == 0 for positions in columns("positions") for index in real[1:]):
        raise BadRowError("the row holds several packed examples. Give each its own row")
    has_loss = [all(mask[index] for mask in masks) for index in real]
    if not any(has_loss[1:]):
        raise BadRowError("no token after the first has loss, so there is nothing to learn from it")
    return Tokens([ids[index] for index in real], has_loss)


def _numbers(value: object, name: str) -> list[int]:
    items = list_of(value, f'"{name}"')
    if len(numbers := [item for item in items if isinstance(item, int)]) < len(items):
        raise BadRowError(f'"{name}" must be a list of whole numbers')
    return numbers
