"""The gate of an MLP with a known activation: one kernel each way, once compiled."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_lora._adapters.gate import Activation, Gate
from lightning_lora._forward.kernels.compiling import Compiler
from lightning_lora._system.buffers import reused

KINDS = ("silu", "tanh", "none")  # the last two are GELU, by its `approximate`


class FusedGate(Gate):
    def __init__(self, activation: Activation, kind: str, compiler: Compiler, *, is_recomputed: bool) -> None:
        super().__init__(activation, is_recomputed=is_recomputed)
        self.kind, self.compiler = kind, compiler

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.compiler(gated)(gate, up, self.kind)

    def backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.compiler(_gated_back)(grad, gate, up, self.kind)


def gated(gate: Tensor, up: Tensor, kind: str) -> Tensor:
    if kind == "silu" and (out := reused(gate.shape, gate.dtype)) is not None:
        return torch.ops.aten.silu.out(gate, out=out).mul_(up)
    return _activate(gate, kind).mul_(up)


def _gated_back(grad: Tensor, gate: Tensor, up: Tensor, kind: str) -> tuple[Tensor, Tensor, Tensor]:
    if kind == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
    else:
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate=kind)
    activated = _activate(gate, kind)
    return activated * up, grad_gate, activated.mul_(grad)


def _activate(gate: Tensor, kind: str) -> Tensor:
    return F.silu(gate) if kind == "silu" else F.gelu(gate, approximate=kind)
