"""Whether the answers are labels: a closed set of short texts that come back from row to row."""

import numpy as np

from lightning_lora.data._tokens.cache import Store

_MOST_LABELS = 1000
_MOST_TOKENS = 32  # in the usual answer
_ROWS_FOR_A_LABEL = 2  # on average


def labels_of(examples: Store) -> np.ndarray | None:
    """For each example, a number that stands for its label. None where the answers are no labels."""
    answers = examples.column("answer")
    distinct = len(np.unique(answers))
    prompts = len(np.unique(examples.column("prompt")))
    is_closed = 1 < distinct <= min(_MOST_LABELS, prompts / _ROWS_FOR_A_LABEL)
    return answers if is_closed and np.median(examples.column("supervised")) <= _MOST_TOKENS else None
