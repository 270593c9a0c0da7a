"""Changing how blocks run for the length of one pass. Outside it, the model is the stock one."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.utils.checkpoint import checkpoint

_ABSENT = object()


class Swap(NamedTuple):
    owner: nn.Module | str  # a layer, or the name of a Python module
    name: str
    value: Any


@contextmanager
def swapped(swaps: Iterable[Swap]) -> Iterator[None]:
    undo = []
    try:
        for owner, name, value in swaps:
            names = vars(sys.modules[owner] if isinstance(owner, str) else owner)
            undo.append((names, name, names.get(name, _ABSENT)))
            names[name] = value
        yield
    finally:
        for names, name, value in reversed(undo):
            if value is _ABSENT:
                del names[name]
            else:
                names[name] = value


def running(blocks: Mapping[nn.Module, Sequence[Swap]], *, recompute: bool) -> AbstractContextManager[None]:
    """Each block runs with its swaps. With `recompute` it keeps only its input, and the backward pass runs it again."""
    return swapped(
        Swap(block, "forward", partial(_run_block, block.forward, swaps, recompute)) for block, swaps in blocks.items()
    )


def _run_block(forward: Callable[..., Any], swaps: Sequence[Swap], recompute: bool, /, *args: Any, **named: Any) -> Any:
    def run(*args: Any) -> Any:
        with swapped(swaps):
            return forward(*args, **named)

    # The reentrant form gives no gradient to a block whose inputs are frozen, and fires DDP's hooks twice.
    return checkpoint(run, *args, use_reentrant=False) if recompute else run(*args)
