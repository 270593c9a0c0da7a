"""LoRA: `base(x) + scale * B(A(dropout(x)))`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_lora._adapters.base import Adapter, AdapterLayer
from lightning_lora._adapters.gate import Activation, Gate
from lightning_lora._adapters.lora_matmul import Normalized, Products, Projection, lora_matmul
from lightning_lora._models.structure import features, is_plain_linear
from lightning_lora._system.types import Json
from lightning_lora.errors import check_number

A, B = "lora_A.weight", "lora_B.weight"  # (rank, d_in) and (d_out, rank)


@dataclass(frozen=True)
class LoRA(Adapter):
    rank: int
    alpha: float
    dropout: float = 0.0
    rslora: bool = False

    tensor_names: ClassVar[tuple[str, ...]] = (A, B)
    lora_plus_names = (B,)

    def __post_init__(self) -> None:
        check_number("rank", self.rank, at_least=1, below=100_000, whole=True)
        check_number("alpha", self.alpha, above=0)
        check_number("dropout", self.dropout, at_least=0, below=1)

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    def shapes(self, base_layer: nn.Module) -> dict[str, tuple[int, ...]]:
        d_in, d_out = features(base_layer)
        return {A: (self.rank, d_in), B: (d_out, self.rank)}

    def build(self, base_layer: nn.Module, generator: torch.Generator | None = None) -> AdapterLayer:
        return LoRALinear(base_layer, self, generator)

    @classmethod
    def from_peft(cls, config: Json) -> Self:
        return cls(config["r"], config["lora_alpha"], rslora=bool(config.get("use_rslora")))

    def peft_config(self) -> Json:
        return {"r": self.rank, "lora_alpha": self.alpha, "lora_dropout": self.dropout, "use_rslora": self.rslora}

    def shape_error(self, tensors: Mapping[str, Tensor]) -> str | None:
        a, b, rank = list(tensors[A].shape), list(tensors[B].shape), self.rank
        if len(a) == len(b) == 2 and a[0] == b[1] == rank and 0 not in a + b:
            return None
        return f"with rank {rank}, A must have shape [{rank}, d_in] and B [d_out, {rank}], not {a} and {b}"

    def weight_update(self, weight: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        return (tensors[B] * self.scale) @ tensors[A]

    def factors(self, tensors: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
        return [(tensors[B] * self.scale, tensors[A])]

    def activation_bytes(self, base_layer: nn.Module, itemsize: int) -> int:
        dropout_mask = features(base_layer)[0] if self.dropout else 0
        return self.rank * itemsize + dropout_mask


class LowRankLayer(AdapterLayer):
    """Its update is multiplied by `scale`."""

    scale: float

    @contextmanager
    def disabled(self) -> Iterator[None]:
        scale, self.scale = self.scale, 0.0
        try:
            yield
        finally:
            self.scale = scale


class LoRALinear(LowRankLayer):
    def __init__(self, base_layer: nn.Module, lora: LoRA, generator: torch.Generator | None = None) -> None:
        super().__init__(base_layer)
        self.in_features, self.out_features = features(base_layer)
        self.rank, self.alpha, self.dropout, self.rslora = lora.rank, lora.alpha, lora.dropout, lora.rslora
        self.scale = lora.scale
        self._kind = type(lora)
        self.lora_A, self.lora_B = new_matrices(lora.shapes(base_layer), self.weight.device, generator)
        self.train(base_layer.training)

    @property
    def adapter(self) -> LoRA:
        return self._kind(self.rank, self.alpha, self.dropout, self.rslora)

    @property
    def weight(self) -> Tensor:
        """The base's weight: some architectures read its dtype or device."""
        return self.base_layer.weight  # type: ignore[return-value]

    @property
    def bias(self) -> Tensor | None:
        return self.base_layer.bias  # type: ignore[return-value]

    @property
    def active_dropout(self) -> float:
        return self.dropout if self.training else 0.0

    # These three let a variant run through the same fused products.

    @property
    def inner_bias(self) -> Tensor | None:
        return self.bias

    @property
    def inner_dropout(self) -> float:
        return self.active_dropout

    def finish(self, out: Tensor) -> Tensor:
        return out

    def forward(self, x: Tensor, *, gate: Tensor | None = None, activation: Activation = F.silu) -> Tensor:
        """With a gate, the layer's input is `activation(gate) * x`."""
        if is_plain_linear(self.base_layer):
            return lora_linears(x, [self], gate, activation)[0]
        x = x if gate is None else activation(gate) * x
        out = self.base_layer(x)
        down = F.linear(F.dropout(x.float(), self.inner_dropout), self.lora_A.weight)
        return (out + F.linear(down, self.lora_B.weight) * self.scale).to(out.dtype)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}, dropout={self.dropout}"


class Matrix(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)


def new_matrices(
    shapes: Mapping[str, tuple[int, ...]], device: torch.device, generator: torch.Generator | None
) -> tuple[Matrix, Matrix]:
    """A random A, and a B of zeros."""
    drawn_on = "meta" if device.type == "meta" else "cpu"  # so that a seed gives the same A on every device
    bound = shapes[A][1] ** -0.5
    a = torch.empty(shapes[A], dtype=torch.float32, device=drawn_on).uniform_(-bound, bound, generator=generator)
    return Matrix(a.to(device)), Matrix(torch.zeros(shapes[B], dtype=torch.float32, device=device))


def lora_linears(
    x: Tensor,
    layers: Sequence[LoRALinear],
    gate: Tensor | None = None,
    activation: Activation = F.silu,
    normalized: Normalized | None = None,
) -> list[Tensor]:
    """The outputs of layers that take the same input. They would share one dropout mask."""
    if torch.is_autocast_enabled(device := x.device.type):
        dtype = torch.get_autocast_dtype(device)
        with torch.autocast(device, enabled=False):
            return lora_linears(x.to(dtype), layers, None if gate is None else gate.to(dtype), activation)
    gating = None if gate is None else activation if isinstance(activation, Gate) else Gate(activation)
    projections = [Projection(layer.base_layer, layer.inner_bias, layer.scale) for layer in layers]
    products = Products(projections, layers[0].inner_dropout, gating, normalized)
    matrices = [layer.lora_A.weight for layer in layers] + [layer.lora_B.weight for layer in layers]
    return [layer.finish(out) for layer, out in zip(layers, lora_matmul(x, gate, products, matrices), strict=True)]
