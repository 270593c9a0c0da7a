"""A frozen linear layer stored in NF4."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lightning_lora._models.modes import is_upcasting
from lightning_lora._models.nf4.tensor import BLOCK, NF4Tensor, frozen
from lightning_lora._system.devices import matmul_dtype
from lightning_lora._system.types import AutogradContext
from lightning_lora.errors import UserError

if TYPE_CHECKING:  # bitsandbytes is slow to import
    from bitsandbytes.functional import QuantState
    from bitsandbytes.nn import Linear4bit


class NF4Linear(NF4Tensor):
    """Stands in for `Linear4bit`, which on some CPUs repacks its weight in eval mode and then gives wrong gradients."""

    def __init__(self, packed: Tensor, state: "QuantState", bias: Tensor | None, *, from_conv1d: bool) -> None:
        super().__init__(packed, state)
        self.out_features, self.in_features = state.shape
        self.from_conv1d = from_conv1d
        self.bias = None if bias is None else frozen(bias)

    @classmethod
    def quantize(cls, layer: nn.Module) -> "NF4Linear":
        from bitsandbytes.functional import quantize_4bit

        conv1d = isinstance(layer, Conv1D)
        weight = layer.get_parameter("weight").detach()
        weight = (weight.T if conv1d else weight).contiguous()
        packed, state = quantize_4bit(weight, blocksize=BLOCK, compress_statistics=True, quant_type="nf4")
        return cls(packed, state, getattr(layer, "bias", None), from_conv1d=conv1d)

    @classmethod
    def adopt(cls, layer: "Linear4bit") -> "NF4Linear":
        """Take over the tensors of a bitsandbytes `Linear4bit`."""
        state = getattr(layer.weight, "quant_state", None)
        if state is None or state.quant_type != "nf4":
            raise UserError("The model holds 4-bit layers that are not NF4. Give the unquantized model instead.")
        if getattr(state, "packing_format_for_cpu", False):
            raise UserError("bitsandbytes has repacked this model for inference. Load it afresh to train it.")
        return cls(layer.weight.data, state, layer.bias, from_conv1d=getattr(layer, "source_cls", None) is Conv1D)

    def forward(self, x: Tensor) -> Tensor:
        return _NF4Matmul.apply(flat_input(x), self).view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class ReadableNF4Linear(NF4Linear):
    """For a layer whose `weight` the model's own code reads, and expects to hold numbers."""

    _PACKED = "packed_weight"

    @property
    def weight(self) -> Tensor:
        weight = self.dequantize(torch.float32 if is_upcasting.get() else self.dtype)
        return weight.T if self.from_conv1d else weight


class _NF4Matmul(torch.autograd.Function):
    """Dequantizes again in the backward pass, so that no full weight is kept."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, layer: NF4Linear) -> Tensor:
        ctx.layer = layer
        dtype = matmul_dtype(x)
        with torch.autocast(x.device.type, enabled=False):
            bias = None if layer.bias is None else layer.bias.to(dtype)
            return F.linear(x.to(dtype), layer.dequantize(dtype), bias).to(x.dtype)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, None]:
        dtype = matmul_dtype(grad)
        with torch.autocast(grad.device.type, enabled=False):
            return (grad.to(dtype) @ ctx.layer.dequantize(dtype)).to(grad.dtype), None


def flat_input(x: Tensor) -> Tensor:
    """A linear layer's input as (tokens, d_in), in the dtype that autocast would give it."""
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return x.reshape(-1, x.shape[-1])
