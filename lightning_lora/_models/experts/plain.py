"""Fused experts by plain autograd, one at a time, which is what our own backward pass is checked against."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_lora._models.experts.weights import projection, projection_names, reader, without_adapter
from lightning_lora._system.transformers_internals import expert_activation


def plain_experts(experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The routers' indices and weights are (tokens, choices)."""
    x = hidden_states.flatten(0, -2)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in top_k_index.cpu().unique().tolist():
        weights = (top_k_weights * (top_k_index == expert)).sum(-1).view(-1, 1)  # zero for another expert's tokens
        # Recomputed, or every expert's dequantized weight would be saved.
        out = out + weights * checkpoint(_one_expert, x, experts, expert, use_reentrant=False)
    return out.to(x.dtype).view(hidden_states.shape)


def _one_expert(x: Tensor, experts: nn.Module, expert: int) -> Tensor:
    up, down = projection_names(experts)
    return _project(expert_activation(experts, _project(x, experts, up, expert)), experts, down, expert)


def _project(x: Tensor, experts: nn.Module, name: str, expert: int) -> Tensor:
    layer = projection(experts, name)
    out = F.linear(x, reader(without_adapter(layer), x.dtype)(expert)).float()
    if scale := getattr(layer, "scale", 0):
        a, b = layer.expert_factors()  # type: ignore[operator]
        out = out + scale * F.linear(F.linear(x.float(), a[expert]), b[expert])
    if experts.has_bias:
        out = out + getattr(experts, f"{name}_bias")[expert]
    return out.to(x.dtype)
