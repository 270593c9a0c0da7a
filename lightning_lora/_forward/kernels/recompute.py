"""Activation checkpointing that computes the same thing both times, on any device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_lora._system.attention_backends import without_cudnn_attention
from lightning_lora._system.devices import forked_generators

_Result = TypeVar("_Result")
_RESTORED_BY_TORCH = ("cpu", "cuda", "meta")  # on MPS, it would draw other dropout masks the second time


def recomputed(function: Callable[..., _Result], *args: object, is_random: bool = True) -> _Result:
    """`function(*args)`, which saves nothing for the backward pass and runs again there."""
    device = next((arg.device for arg in args if isinstance(arg, Tensor)), torch.device("cpu"))
    state = None
    if is_random and device.type not in _RESTORED_BY_TORCH:
        state = torch.get_device_module(device).get_rng_state(device)
    has_run = False

    def run(*args: object) -> _Result:
        nonlocal has_run
        draws = _drawing_from(state, device) if has_run and state is not None else nullcontext()
        has_run = True
        with without_cudnn_attention(), draws:
            return function(*args)

    # The reentrant form gives no gradient to a block whose inputs are frozen, and fires DDP's hooks twice.
    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=is_random)


@contextmanager
def _drawing_from(state: Tensor, device: torch.device) -> Iterator[None]:
    with forked_generators(device):
        torch.get_device_module(device).set_rng_state(state, device)
        yield
