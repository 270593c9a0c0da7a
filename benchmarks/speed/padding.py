"""Collate batches for the peers that need padding."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.speed.job import NO_LOSS, Example


def padded(examples: list[Example]) -> dict[str, Tensor]:
    """Pad on the right, so that causal attention needs no mask."""
    ids, labels = [torch.tensor(e["input_ids"]) for e in examples], [torch.tensor(e["labels"]) for e in examples]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=NO_LOSS),
    }
