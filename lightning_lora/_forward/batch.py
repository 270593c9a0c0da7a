"""A batch as rows of tokens on the host, whether it came padded or packed."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_lora._models.vision import Image
from lightning_lora.errors import UserError

IGNORE_INDEX = -100  # the label of a token that has no loss


@dataclass(frozen=True, eq=False)
class Row:
    ids: np.ndarray
    labels: np.ndarray  # aligned with the ids
    group: int | None = None  # the rows of a group, such as a preference pair, run in one pass and in their order
    index: int = 0  # in its batch
    extras: Mapping[str, object] = field(default_factory=dict)  # an array has a value for each of the labels
    images: Sequence[Image] = ()  # in the order of their placeholders

    @classmethod
    def of(cls, prompt: Sequence[int], answer: Sequence[int], index: int = 0) -> "Row":
        """With the loss on the answer."""
        return cls(np.array([*prompt, *answer]), np.array([*[IGNORE_INDEX] * len(prompt), *answer]), index=index)

    @cached_property
    def supervised(self) -> np.ndarray:
        """The positions whose next token has a loss."""
        return np.flatnonzero(self.labels[1:] != IGNORE_INDEX)

    @cached_property
    def content(self) -> np.ndarray:
        """The ids, with its image's key for each placeholder. Rows are alike only as far as these are."""
        if not self.images:
            return self.ids
        places = np.flatnonzero(self.ids == self.images[0].placeholder)
        keys = np.repeat([image.key for image in self.images], [image.tokens for image in self.images])
        content = self.ids.astype(np.int64)
        content[places] = keys[: len(places)]
        return content

    @property
    def is_image(self) -> np.ndarray:
        """For each token, whether it is a placeholder."""
        return self.content < 0

    def images_around(self, position: int) -> tuple[Sequence[Image], Sequence[Image]]:
        """Those before it, and the rest."""
        tokens = np.count_nonzero(self.is_image[:position])
        count = int(np.searchsorted(np.cumsum([image.tokens for image in self.images]), tokens, side="right"))
        return self.images[:count], self.images[count:]

    def trimmed(self) -> "Row":
        """Without the tokens that no supervised position attends to."""
        end = self.supervised[-1] + 1
        extras = {name: one[: end + 1] if isinstance(one, np.ndarray) else one for name, one in self.extras.items()}
        return replace(self, ids=self.ids[:end], labels=self.labels[: end + 1], extras=extras)


class Batch:
    """It stays on the host, so that passes are planned without waiting for the device."""

    def __init__(self, inputs: object, row_extras: Sequence[str] = (), token_extras: Sequence[str] = ()) -> None:
        """The extras are keys of `inputs`: a list with a value for each row, or a tensor like the ids."""
        if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
            raise UserError("A batch must be a dict with `input_ids`, and as needed `attention_mask` and `labels`.")
        self.inputs = inputs
        rows = read_rows(inputs)
        if (groups := inputs.get("row_groups")) is not None:
            rows = [replace(row, group=int(group)) for row, group in zip(rows, groups, strict=True)]
        if rows and (row_extras or token_extras):
            values = {name: _row_values(inputs, name, len(rows)) for name in row_extras}
            values |= {name: _token_values(inputs, name) for name in token_extras}
            rows = [replace(row, extras={name: each[row.index] for name, each in values.items()}) for row in rows]
        self._set_rows(rows)

    def with_rows(self, rows: Sequence[Row]) -> "Batch":
        batch = copy.copy(self)
        batch._set_rows(rows)
        return batch

    def by_source(self) -> dict[str | None, "Batch"]:
        """The rows of each entry of the data, if our loader has named them."""
        sources = self.inputs.get("sources")
        if not isinstance(sources, dict) or "lengths" not in self.inputs:
            return {None: self}
        return {
            name: self.with_rows([row for row in self.all_rows if row.index in indices])
            for name, indices in sources.items()
        }

    def _set_rows(self, rows: Sequence[Row]) -> None:
        self.tokens = sum(len(row.ids) for row in rows)
        self.rows = [row for row in rows if len(row.supervised)]
        self.all_rows = [row for row in rows if len(row.ids)]  # also those that have no loss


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
    arrays = {key: _on_host(inputs[key]) for key in keys}
    ids = arrays["input_ids"]
    for key, values in arrays.items():
        if values.shape != ids.shape:
            raise UserError(f"The batch's `{key}` has shape {values.shape}, but its `input_ids` has {ids.shape}.")
    rows = zip(_by_row(ids, inputs), _by_row(arrays.get("labels", ids), inputs), strict=True)
    return [Row(row_ids, labels, index=index) for index, (row_ids, labels) in enumerate(rows)]


def _by_row(values: np.ndarray, inputs: Mapping[str, Tensor]) -> list[np.ndarray]:
    """`values` have the shape of the ids."""
    if values.ndim == 1:
        return np.split(values, np.cumsum(inputs.get("lengths", [len(values)]), dtype=np.int64))[:-1]
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    # Padding is known by its position, never by its id, which is often the stop token's too.
    is_real = np.ones(values.shape, bool) if mask is None else _on_host(mask) != 0
    is_first = np.zeros(values.shape, bool) if positions is None else _on_host(positions) == 0
    rows = []
    for line, real, first in zip(values, is_real, is_first, strict=True):
        rows += np.split(line[real], np.flatnonzero(first[real][1:]) + 1)
    return rows


def _row_values(inputs: Mapping[str, object], name: str, rows: int) -> Sequence[object]:
    values = inputs.get(name)
    if isinstance(values, Tensor | np.ndarray):
        values = values.tolist()
    if not isinstance(values, list | tuple) or len(values) != rows:
        raise UserError(f"The objective needs `{name}` in the batch, with a value for each row.")
    return values


def _token_values(inputs: Mapping[str, Tensor], name: str) -> Sequence[object]:
    if name not in inputs or np.shape(inputs[name]) != np.shape(inputs["input_ids"]):
        raise UserError(f"The objective needs `{name}` in the batch, in the shape of `input_ids`.")
    return _by_row(torch.as_tensor(inputs[name]).float().cpu().numpy(), inputs)


def _on_host(values: Tensor) -> np.ndarray:
    return torch.as_tensor(values).cpu().long().numpy()
