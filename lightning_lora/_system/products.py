"""The products with frozen float32 weights on a CPU. On some of AMD's, oneDNN is twice as fast as torch's default, MKL.

torch gives a float32 product to oneDNN only as a convolution, here one with a kernel of a single pixel.
"""

import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_lora._system.verdicts import remembered_fault

_SMALLEST_WEIGHT = 2**16  # in a smaller one, the call costs more than it can gain
_WORTHWHILE_GAIN = 1.3  # well beyond the noise of a busy machine
_TRIAL_WEIGHT = (1536, 576)
_TRIAL_TOKENS = range(448, 576, 16)  # each is a new shape, as many of a run's are

_is_on = False  # for the process, since a backward pass may run on any thread


@contextmanager
def using_onednn(wanted: bool) -> Iterator[None]:
    global _is_on
    before, _is_on = _is_on, wanted
    try:
        yield
    finally:
        _is_on = before


def goes_to_onednn(weight: Tensor) -> bool:
    is_large = weight.numel() >= _SMALLEST_WEIGHT
    return _is_on and is_large and weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()


def is_onednn_faster(width: int) -> bool:
    """For a model of this hidden size. It is measured once for a machine, in under a second."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    threads = torch.get_num_threads()  # with one, torch gives the convolution to MKL too
    if not (has_both and threads > 1 and width**2 >= _SMALLEST_WEIGHT):
        return False
    machine = ["products", torch.backends.cpu.get_cpu_capability(), platform.node(), threads]
    return remembered_fault(machine, lambda: "MKL is slow" if _gain() > _WORTHWHILE_GAIN else None) is not None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`"""
    if not (goes_to_onednn(weight) and x.numel()):
        return F.linear(x, weight, bias)
    return _rows(F.conv2d(_pixels(x), _kernel(weight), bias)).view(*x.shape[:-1], -1)


def linear_backward(grad: Tensor, weight: Tensor) -> Tensor:
    """`grad @ weight`"""
    if not (goes_to_onednn(weight) and grad.numel()):
        return grad @ weight
    return _rows(F.conv_transpose2d(_pixels(grad), _kernel(weight)))


def add_linear_(out: Tensor, x: Tensor, weight: Tensor, beta: float) -> Tensor:
    """`beta * out + x @ weight.T`"""
    if goes_to_onednn(weight):
        return torch.add(linear(x, weight), out, alpha=beta, out=out)
    return out.addmm_(x, weight.t(), beta=beta)


def add_linear_backward_(out: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    return out.add_(linear_backward(grad, weight)) if goes_to_onednn(weight) else out.addmm_(grad, weight)


def _pixels(x: Tensor) -> Tensor:
    """(1, channels, tokens, 1) with the channels last in memory, so that nothing is copied."""
    return x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)


def _kernel(weight: Tensor) -> Tensor:
    return weight.view(len(weight), 1, 1, -1).permute(0, 3, 1, 2)


def _rows(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 2, 3, 1).reshape(-1, pixels.shape[1])


@torch.no_grad()
def _gain() -> float:
    """The median over turns."""
    weight = torch.ones(_TRIAL_WEIGHT, device="cpu", dtype=torch.float32)

    def seconds(x: Tensor, *, onednn: bool) -> float:
        with using_onednn(onednn), torch.autocast("cpu", enabled=False):
            began = time.perf_counter()
            linear_backward(linear(x, weight), weight)
            return time.perf_counter() - began

    inputs = (weight.new_ones(tokens, weight.shape[1]) for tokens in _TRIAL_TOKENS)
    return median(seconds(x, onednn=False) / seconds(x, onednn=True) for x in inputs)
