"""A batch as rows of tokens on the host, whether it came padded or packed."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_lora.errors import UserError

IGNORE_INDEX = -100  # the label of a token that has no loss


@dataclass(frozen=True, eq=False)
class Row:
    ids: np.ndarray
    labels: np.ndarray  # aligned with the ids
    group: int | None = None  # the rows of a group, such as a preference pair, run in one pass and in their order
    index: int = 0  # in its batch

    @cached_property
    def supervised(self) -> np.ndarray:
        """The positions whose next token has a loss."""
        return np.flatnonzero(self.labels[1:] != IGNORE_INDEX)

    def trimmed(self) -> "Row":
        """Without the tokens that no supervised position attends to."""
        end = self.supervised[-1] + 1
        return replace(self, ids=self.ids[:end], labels=self.labels[: end + 1])


class Batch:
    """It stays on the host, so that passes are planned without waiting for the device."""

    def __init__(self, inputs: object) -> None:
        if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
            raise UserError("A batch must be a dict with `input_ids`, and as needed `attention_mask` and `labels`.")
        self.inputs, rows = inputs, read_rows(inputs)
        if (groups := inputs.get("row_groups")) is not None:
            rows = [replace(row, group=int(group)) for row, group in zip(rows, groups, strict=True)]
        self.tokens = sum(len(row.ids) for row in rows)
        self.rows = [row for row in rows if len(row.supervised)]
        self.all_rows = [row for row in rows if len(row.ids)]  # also those that have no loss

    def by_source(self) -> dict[str | None, "Batch"]:
        """The rows of each entry of the data, if our loader has named them."""
        if not isinstance(sources := self.inputs.get("sources"), dict) or "lengths" not in self.inputs:
            return {None: self}
        parts: dict[str | None, Batch] = {name: copy.copy(self) for name in sources}
        for name, part in parts.items():
            part.rows = [row for row in self.rows if row.index in sources[name]]
            part.all_rows = [row for row in self.all_rows if row.index in sources[name]]
        return parts


def supervised_tokens(rows: Iterable[Row]) -> int:
    return sum(len(row.supervised) for row in rows)


def next_tokens(rows: Iterable[Row], device: torch.device) -> Tensor:
    """What each supervised position should predict."""
    return to_device(np.concatenate([row.labels[row.supervised + 1] for row in rows]), device)


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def read_rows(inputs: Mapping[str, Tensor]) -> list[Row]:
    keys = [key for key in ("input_ids", "labels", "attention_mask", "position_ids") if inputs.get(key) is not None]
    arrays = {key: torch.as_tensor(inputs[key]).cpu().long().numpy() for key in keys}
    ids = arrays["input_ids"]
    for key, values in arrays.items():
        if values.shape != ids.shape:
            raise UserError(f"The batch's `{key}` has shape {values.shape}, but its `input_ids` has {ids.shape}.")
    labels = arrays.get("labels", ids)
    if ids.ndim == 1:
        pairs = _cut(ids, labels, np.cumsum(inputs.get("lengths", [len(ids)]), dtype=np.int64))[:-1]
    else:
        pairs = []
        for line in range(len(ids)):
            # Padding is known by its position, never by its id, which is often the stop token's too.
            real = arrays["attention_mask"][line] != 0 if "attention_mask" in arrays else slice(None)
            positions = arrays["position_ids"][line][real] if "position_ids" in arrays else np.empty(0)
            pairs += _cut(ids[line][real], labels[line][real], np.flatnonzero(positions[1:] == 0) + 1)
    return [Row(*pair, index=index) for index, pair in enumerate(pairs)]


def _cut(ids: np.ndarray, labels: np.ndarray, places: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    return list(zip(np.split(ids, places), np.split(labels, places), strict=True))
