"""A batch as rows on the host, whichever way it came."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_lora.errors import UserError

IGNORE_INDEX = -100


class Row(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray  # aligned with the ids

    @property
    def scored(self) -> np.ndarray:
        """The positions whose next token is supervised."""
        return np.flatnonzero(self.labels[1:] != IGNORE_INDEX)

    def trimmed(self) -> "Row":
        """Without the tokens that no scored position attends to."""
        end = self.scored[-1] + 1
        return Row(self.ids[:end], self.labels[: end + 1])


class Rows:
    """On the host, where passes are planned without waiting for the device."""

    def __init__(self, batch: Any) -> None:
        rows = _split(batch)
        self.tokens = sum(len(row.ids) for row in rows)
        self.learnable = [row for row in rows if len(row.scored)]
        self.supervised = sum(len(row.scored) for row in self.learnable)


def _split(batch: Any) -> list[Row]:
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        raise UserError("A batch must be a dict with `input_ids`, and as needed `attention_mask` and `labels`.")
    ids = _host(batch["input_ids"])
    given = {
        key: _host(batch[key]) for key in ("labels", "attention_mask", "position_ids") if batch.get(key) is not None
    }
    for key, values in given.items():
        if values.shape != ids.shape:
            raise UserError(f"The batch's `{key}` has shape {values.shape}, but its `input_ids` has {ids.shape}.")
    labels = given.get("labels", ids)
    if ids.ndim == 1:
        ends = np.cumsum(batch.get("lengths", [len(ids)]), dtype=np.int64)
        return [Row(*pair) for pair in zip(np.split(ids, ends)[:-1], np.split(labels, ends)[:-1], strict=True)]
    rows = []
    for line in range(len(ids)):
        # Padding is known by its position, never by its id, which is often the stop token's too.
        real = given["attention_mask"][line] != 0 if "attention_mask" in given else slice(None)
        starts: Any = np.flatnonzero(given["position_ids"][line][real] == 0) if "position_ids" in given else []
        pieces = zip(np.split(ids[line][real], starts), np.split(labels[line][real], starts), strict=True)
        rows += [Row(*pair) for pair in pieces]
    return rows


def _host(values: Any) -> np.ndarray:
    return torch.as_tensor(values).cpu().long().numpy()
