"""Spreading a frozen base over the ranks with FSDP2."""

from collections import Counter

import torch
from torch import nn

from lightning_lora._models.nf4.quantize import base_dtype, float_weights
from lightning_lora._models.nf4.tensor import NF4Tensor
from lightning_lora._models.structure import blocks, text_decoder


def shard_base(model: nn.Module, device: torch.device) -> None:
    """Move `model` from the host to `device`, one block at a time, keeping only this rank's part of each.

    The adapters, embeddings and head stay whole on every rank, so optimizers, checkpoints, exports and the chunked
    loss are the same as on one device.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    dtype = base_dtype(model)
    stack = list(blocks(text_decoder(model)).values())
    owners = Counter(parameter for block in stack for parameter in block.parameters())
    for block in stack:
        sharded = {p for p in float_weights(block).values() if p.dtype == dtype and p.ndim > 1 and owners[p] == 1}
        for layer in block.modules():
            if isinstance(layer, NF4Tensor):
                # FSDP takes only floats. On CUDA it copies 16-bit ones through fp32, which rewrites the bits of a NaN.
                layer.packed.data = layer.packed.data.view(torch.float32)
                sharded.add(layer.packed)
        fully_shard(block.to(device), mesh=mesh, ignored_params=set(block.parameters()) - sharded)
    fully_shard(model.to(device), mesh=mesh, ignored_params=set(model.parameters()))


def is_sharded(model: nn.Module) -> bool:
    return hasattr(model, "reshard")
