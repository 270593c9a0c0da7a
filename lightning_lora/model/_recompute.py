"""Activation checkpointing, block by block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


@contextmanager
def recomputing(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """A forward pass in this block keeps only each block's input, and the backward pass runs the block again."""
    own = {block: vars(block).get("forward") for block in blocks}
    for block in own:
        block.forward = partial(_checkpointed, block.forward)
    try:
        yield
    finally:
        for block, forward in own.items():
            del block.forward
            if forward is not None:
                block.forward = forward


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # The reentrant form gives no gradient to a block whose inputs are frozen, and fires DDP's hooks twice.
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
