"""The pass that a thread is in, and the patches that act only there."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_lora._adapters.lora_matmul import Normalized
from lightning_lora._forward.kernels.attention_log import AttentionLog
from lightning_lora._forward.kernels.compiling import EAGER, Compiler
from lightning_lora._forward.packing import Batches, Packing
from lightning_lora._models.patching import Patch


class NormOutput(NamedTuple):
    tensor: Tensor
    grad_fn: object  # it is another once the tensor has been changed in place
    made_from: Normalized


@dataclass
class Regrouped:
    """A mixer's input, while the mixer runs on one of its batches."""

    packed: Tensor  # (1, tokens, hidden)
    batches: Batches
    inputs: list[Tensor]  # for each batch, (rows, longest, hidden)
    number: int = 0  # of the batch that is running
    projected: dict[nn.Module, list[Tensor]] = field(default_factory=dict)  # a layer's output for each batch


@dataclass
class Pass:
    """What the patches share while one micro-batch goes through the model."""

    packing: Packing | None = None
    compiler: Compiler = EAGER
    checkpointing: bool = False
    tiled: bool = False  # whether the MLPs are
    offloading: bool = False  # whether a checkpointed block's input waits in host memory
    attention_log: AttentionLog = field(default_factory=AttentionLog)
    head: nn.Module | None = None  # the layer whose input is wanted
    head_input: Tensor | None = None
    after_block: Callable[[int, object], None] | None = None  # is given each block's number and output
    sibling_outputs: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)  # input and output
    mixer_input: Regrouped | None = None
    norm_output: NormOutput | None = None  # the latest

    def in_block(self) -> "Pass":
        """The settings of this pass, without the activations that it holds."""
        return Pass(self.packing, self.compiler, self.checkpointing, self.tiled, attention_log=self.attention_log)

    def take_normalized(self, x: Tensor) -> Normalized | None:
        """What `x` was made from, if it comes straight from a fused norm."""
        latest, self.norm_output = self.norm_output, None
        return latest.made_from if latest and latest.tensor is x and latest.grad_fn is x.grad_fn else None


class _Running(threading.local):
    """One for each thread, so that a pass changes nothing for another thread, even on the same model."""

    def __init__(self) -> None:
        self.current: Pass | None = None


running = _Running()


@contextmanager
def inside(this_pass: Pass) -> Iterator[None]:
    outer, running.current = running.current, this_pass
    try:
        yield
    finally:
        running.current = outer


class PassPatch(Patch):
    """It is installed once. Outside a pass, the module still runs its own code."""

    name: str  # of the fused form, in `execution_path()`

    def restore(self) -> None:
        """With hub kernels on, transformers resets the `forward` of some layers at each `train()` and `eval()`."""
        if "forward" not in vars(self.module):
            self.own_forward = None
            self.install()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if running.current is None:
            return self.stock(*args, **kwargs)
        return self.patched(running.current, *args, **kwargs)

    @abstractmethod
    def patched(self, this_pass: Pass, /, *args: Any, **kwargs: Any) -> Any: ...


class RequiredPatch(PassPatch):
    """One without which a pass would be wrong, so it also goes around a `forward` that has taken its place."""

    def restore(self) -> None:
        if not isinstance(vars(self.module).get("forward"), type(self)):
            type(self)(self.module).install()
