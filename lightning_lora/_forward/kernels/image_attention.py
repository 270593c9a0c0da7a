"""Attention in which an image's tokens see all of that image, as in Gemma. The rest of a row stays causal."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lightning_lora._forward.batch import Row, to_device
from lightning_lora._forward.kernels.masks import RowMask
from lightning_lora._forward.kernels.row_attention import Options, attend


def attend_rows(query: Tensor, key: Tensor, value: Tensor, mask: RowMask, options: Options) -> Iterator[Tensor]:
    """On (1, heads, tokens, d_head). The keys and values are those of whole rows."""
    packing = mask.packing
    if not mask.of_rows:
        rows = zip(packing.rows, packing.shared, strict=True)
        mask.of_rows = [_bias(row, shared, mask.window, query) for row, shared in rows]
    parts = query.split(packing.own, 2), key.split(packing.lengths, 2), value.split(packing.lengths, 2)
    for *inputs, bias in zip(*parts, mask.of_rows, strict=True):
        yield attend(inputs[0], inputs[1], inputs[2], bias, options)


def _bias(row: Row, shared: int, window: int | None, like: Tensor) -> Tensor:
    """(own tokens, all tokens), additive."""
    keys = torch.arange(len(row.ids), device=like.device)
    is_hidden = keys > to_device(_last_seen(row)[shared:], like.device)[:, None]
    if window is not None:
        is_hidden |= keys <= keys[shared:, None] - window
    return like.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)


def _last_seen(row: Row) -> np.ndarray:
    """For each token its own index, or for a placeholder that of the last in its run."""
    places = np.arange(len(row.ids))
    is_image = row.is_image
    ends = np.flatnonzero(~(is_image & np.append(is_image[1:], False)))
    return ends[np.searchsorted(ends, places)]
