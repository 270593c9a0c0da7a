"""A tiled MLP: a long pass goes through it a few thousand tokens at a time, in the backward pass too."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_lora._forward.kernels.passes import Pass, RequiredPatch, inside
from lightning_lora._forward.kernels.recompute import recomputed
from lightning_lora._models.experts.weights import is_fused_experts
from lightning_lora._models.structure import LINEAR_TYPES, features
from lightning_lora._models.trial import attempt
from lightning_lora._models.visiting import moved
from lightning_lora._system.heap import HEAP

TILE = 2048  # tokens


class TiledMLP(RequiredPatch):
    """On an MLP, or on fused experts. Each of their tensors has one entry for each token, before its last dimension."""

    def patched(self, this_pass: Pass, /, *args: Tensor, **kwargs: object) -> object:
        by_token = args and all(isinstance(x, Tensor) and x.shape[:-1] == args[0].shape[:-1] for x in args)
        if not (this_pass.tiled and by_token) or kwargs or args[0].shape[:-1].numel() <= TILE:
            return self.stock(*args, **kwargs)
        compiler = this_pass.compiler

        def run(*tile: Tensor) -> Tensor:
            if tile[0].is_cpu:
                HEAP.trim_if_grown()
            with inside(Pass(compiler=compiler, checkpointing=True)):
                return self.stock(*tile)

        shape, is_batched = args[0].shape[:-1], args[0].ndim == 3
        flat = [x.flatten(0, 1)[None] if is_batched else x for x in args]
        tiles = zip(*(x.split(TILE, dim=-2) for x in flat), strict=True)
        out = torch.cat([recomputed(run, *tile) for tile in tiles], dim=-2)
        return out.view(*shape, -1)


def find_tiled(block: nn.Module) -> list[nn.Module]:
    """The block's parts that may be tiled, by their names alone, so that this needs no weights."""
    if is_fused_experts(block):
        return [block]
    inner = [part for child in block.children() for part in find_tiled(child)]
    names = [name for name, _ in block.named_modules()]
    routes = any("expert" in name or "router" in name for name in names)
    return [block] if type(block).__name__.endswith("MLP") and not inner and not routes else inner


def checked_tiled(blocks: Sequence[nn.Module], dtype: torch.dtype, device: torch.device) -> list[nn.Module]:
    """Those parts that do treat each token on its own. One of each class is tried."""
    parts = [part for block in blocks for part in find_tiled(block)]
    samples = {type(part): part for part in parts}
    kinds = [
        kind for kind, part in samples.items() if is_fused_experts(part) or _takes_tokens_apart(part, dtype, device)
    ]
    return [part for part in parts if type(part) in kinds]


def _takes_tokens_apart(mlp: nn.Module, dtype: torch.dtype, device: torch.device) -> bool:
    """NaN in one token's input would spread along any path to another's output."""
    first = next((layer for layer in mlp.modules() if isinstance(layer, LINEAR_TYPES)), None)
    if first is None:
        return False
    x = torch.ones(1, 3, features(first)[0], dtype=dtype, device=device)
    x[0, 1] = torch.nan
    with moved(mlp, device):
        out = attempt(mlp, x)  # it may take another input, or more of them
    return isinstance(out, Tensor) and out.shape[:-1] == (1, 3) and bool(out[0, ::2].isfinite().all())
