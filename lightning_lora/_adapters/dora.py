"""DoRA: LoRA changes the direction of each output's weights, and a trained magnitude sets their length."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_lora._adapters.gate import Activation
from lightning_lora._adapters.lora import A, B, LoRA, LoRALinear
from lightning_lora._models.structure import base_weight, features, is_plain_linear
from lightning_lora._system.devices import matmul_dtype
from lightning_lora._system.types import AutogradContext, Json

MAGNITUDE = "lora_magnitude_vector"  # (d_out,)


@dataclass(frozen=True)
class DoRA(LoRA):
    tensor_names = (A, B, MAGNITUDE)
    peft_flags = ("use_dora",)
    beyond_lora = "DoRA's magnitudes"

    def peft_config(self) -> Json:
        return super().peft_config() | {"use_dora": True}

    def shapes(self, base_layer: nn.Module) -> dict[str, tuple[int, ...]]:
        return super().shapes(base_layer) | {MAGNITUDE: (features(base_layer)[1],)}

    def build(self, base_layer: nn.Module, generator: torch.Generator | None = None) -> "DoRALinear":
        return DoRALinear(base_layer, self, generator)

    def shape_error(self, tensors: Mapping[str, Tensor]) -> str | None:
        if tensors[MAGNITUDE].shape != tensors[B].shape[:1]:
            return f"the magnitudes must have shape {list(tensors[B].shape[:1])}, not {list(tensors[MAGNITUDE].shape)}"
        return super().shape_error(tensors)

    def weight_update(self, weight: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        direction = F.normalize(super().weight_update(weight, tensors).add_(weight), dim=1)
        return direction.mul_(tensors[MAGNITUDE][:, None]).sub_(weight)

    def factors(self, tensors: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
        return [*super().factors(tensors), (tensors[MAGNITUDE][:, None], tensors[MAGNITUDE].new_ones(1, 1))]

    def activation_bytes(self, base_layer: nn.Module, itemsize: int) -> int:
        d_in, d_out = features(base_layer)
        dropped_input = d_in if self.dropout else 0
        return super().activation_bytes(base_layer, itemsize) + (d_out + dropped_input) * itemsize


class DoRALinear(LoRALinear):
    """It runs as a LoRA layer does, fused with its siblings, and then rescales each output."""

    def __init__(self, base_layer: nn.Module, dora: DoRA, generator: torch.Generator | None = None) -> None:
        super().__init__(base_layer, dora, generator)
        self.keeps_norms = False
        self.kept_norms: Tensor | None = None
        weight = base_weight(base_layer, torch.float32).detach()
        self.lora_magnitude_vector = nn.Parameter(torch.linalg.vector_norm(weight, dim=1))

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """The norms are taken once, and not for every generated token."""
        self.keeps_norms = True
        try:
            yield
        finally:
            self.keeps_norms = False
            self.kept_norms = None

    @property
    def inner_bias(self) -> Tensor | None:
        return None if self.scale else self.bias

    @property
    def inner_dropout(self) -> float:
        return 0.0

    def forward(self, x: Tensor, *, gate: Tensor | None = None, activation: Activation = F.silu) -> Tensor:
        if not (self.scale and self.active_dropout):
            return self._without_dropout(x, gate, activation)
        # As in PEFT, what dropout takes from the input goes through the plain weight, which costs a second product.
        x = x if gate is None else activation(gate) * x
        dropped = F.dropout(x, self.dropout)
        rest = self.base_layer(x - dropped)
        return self._without_dropout(dropped, None, activation) + (rest if self.bias is None else rest - self.bias)

    def finish(self, out: Tensor) -> Tensor:
        if not self.scale:
            return out
        norms = self._norms(matmul_dtype(out))
        has_weights = norms > 0  # a row of zeros has no direction, and is left to LoRA until it has one
        change = torch.where(has_weights, self.lora_magnitude_vector / norms.where(has_weights, 1) - 1, 0)
        out = _Rescale.apply(out, change)
        return out if self.bias is None else out + self.bias.to(out.dtype)

    def _without_dropout(self, x: Tensor, gate: Tensor | None, activation: Activation) -> Tensor:
        out = super().forward(x, gate=gate, activation=activation)
        if is_plain_linear(self.base_layer) or not self.scale:
            return out
        return self.finish(out if self.bias is None else out - self.bias)

    @torch.no_grad()
    def _norms(self, dtype: torch.dtype) -> Tensor:
        """Of the rows of W + scale * BA, without forming that. As in the paper and in PEFT, they pass no gradient."""
        if self.kept_norms is not None:
            return self.kept_norms
        a, b = self.lora_A.weight.float() * self.scale, self.lora_B.weight.float()
        with torch.autocast(a.device.type, enabled=False):
            weight = base_weight(self.base_layer, dtype)
            cross = (weight @ a.to(dtype).T).float()  # (d_out, rank)
            update = (torch.addmm(cross, b, a @ a.T, beta=2) * b).sum(1)
            norms = (
                torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square_().add_(update).clamp_(0).sqrt_()
            )
        self.kept_norms = norms if self.keeps_norms else None
        return norms


class _Rescale(torch.autograd.Function):
    """`x * (1 + change)`. The change is small, and 16 bits would round most of it away if 1 were added first."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, change: Tensor) -> Tensor:
        ctx.save_for_backward(x, rounded := change.to(x.dtype))
        return torch.addcmul(x, x, rounded)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, change = ctx.saved_tensors
        in_range = torch.float32 if x.dtype == torch.float16 else x.dtype
        return torch.addcmul(grad, grad, change), (grad.to(in_range) * x).reshape(-1, len(change)).sum(0).float()
