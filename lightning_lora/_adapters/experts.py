"""LoRA on a mixture of experts: on the fused weights of its experts, and on its router. PEFT's `target_parameters`."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_lora._adapters.base import AdapterLayer
from lightning_lora._adapters.lora import A, B, LoRA, LowRankLayer, Matrix, new_matrices
from lightning_lora._models.experts.weights import expert_sizes


@dataclass(frozen=True)
class ExpertLoRA(LoRA):
    """Each expert has its own A and B. As in PEFT, A is (experts * rank, d_in), and B (d_out, rank * experts)."""

    def shapes(self, base_layer: nn.Module) -> dict[str, tuple[int, ...]]:
        count, d_in, d_out = expert_sizes(base_layer)
        return {A: (count * self.rank, d_in), B: (d_out, count * self.rank)}

    def build(self, base_layer: nn.Module, generator: torch.Generator | None = None) -> AdapterLayer:
        return ExpertLoRALayer(base_layer, self, generator)

    def parameter_name(self, path: str) -> str:
        return path

    def shape_error(self, tensors: Mapping[str, Tensor]) -> str | None:
        a, b = list(tensors[A].shape), list(tensors[B].shape)
        if len(a) == len(b) == 2 and a[0] == b[1] and a[0] % self.rank == 0 and 0 not in a + b:
            return None
        return f"A must have shape [experts * {self.rank}, d_in] and B [d_out, experts * {self.rank}], not {a} and {b}"

    def weight_update(self, weight: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        a, b = self.by_expert(tensors)
        return b @ (a * self.scale)

    def factors(self, tensors: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Their one product is a sum over the experts, each with a weight of its own so that none can trade places."""
        a, b = self.by_expert(tensors)
        weights = torch.linspace(1, 2, len(a), dtype=a.dtype)[:, None, None]
        return [(b.transpose(0, 1).flatten(1), (a * weights * self.scale).flatten(0, 1))]

    def activation_bytes(self, base_layer: nn.Module, itemsize: int) -> int:
        """For each expert that a token is routed to."""
        return self.rank * itemsize

    def by_expert(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Views of A as (experts, rank, d_in), and of B as (experts, d_out, rank)."""
        a, b = tensors[A].unflatten(0, (-1, self.rank)), tensors[B].unflatten(1, (self.rank, -1))
        return a, b.permute(2, 0, 1)


@dataclass(frozen=True)
class RouterLoRA(LoRA):
    """For a router that is no linear layer, but holds a (experts, d_in) `weight`."""

    def shapes(self, base_layer: nn.Module) -> dict[str, tuple[int, ...]]:
        d_out, d_in = base_layer.get_parameter("weight").shape
        return {A: (self.rank, d_in), B: (d_out, self.rank)}

    def build(self, base_layer: nn.Module, generator: torch.Generator | None = None) -> AdapterLayer:
        return RouterLoRALayer(base_layer, self, generator)

    def parameter_name(self, path: str) -> str:
        return f"{path}.weight"

    def activation_bytes(self, base_layer: nn.Module, itemsize: int) -> int:
        return 0


PARAMETER_KINDS: dict[str, type[LoRA]] = {"experts": ExpertLoRA, "router": RouterLoRA}  # as checkpoints name them


class _ParameterLayer(LowRankLayer):
    lora_A: Matrix
    lora_B: Matrix

    def __init__(self, base_layer: nn.Module, lora: LoRA, generator: torch.Generator | None) -> None:
        super().__init__(base_layer)
        self._lora, self.scale = lora, lora.scale
        self.lora_A, self.lora_B = new_matrices(
            lora.shapes(base_layer), next(base_layer.parameters()).device, generator
        )
        self.train(base_layer.training)

    @property
    def adapter(self) -> LoRA:
        return self._lora


class ExpertLoRALayer(_ParameterLayer):
    """It is never called: the experts' forward pass reads its factors."""

    def expert_factors(self) -> tuple[Tensor, Tensor]:
        assert isinstance(self._lora, ExpertLoRA)
        return self._lora.by_expert(self.tensors())


class RouterLoRALayer(_ParameterLayer):
    """A router's weight is small, so the router runs its own code on the sum."""

    def forward(self, *args: object, **kwargs: object) -> object:
        weight = self.base_layer.get_parameter("weight")
        with torch.autocast(weight.device.type, enabled=False):
            adapted = torch.addmm(weight.float(), self.lora_B.weight, self.lora_A.weight, alpha=self.scale)
        return torch.func.functional_call(self.base_layer, {"weight": adapted.to(weight.dtype)}, args, kwargs)

    def __getattr__(self, name: str) -> "Tensor | nn.Module":
        """Some models read their router's settings."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "base_layer":
                raise
            return getattr(self.base_layer, name)
