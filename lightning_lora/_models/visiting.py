"""Running a model on a device that has no room for all of it, as before FSDP2 shards it."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from lightning_lora._models.structure import device_of


@contextmanager
def moved(model: nn.Module, device: torch.device, *, without: Collection[nn.Module] = ()) -> Iterator[None]:
    """Inside, the model's tensors are copies on `device`, except in the parts that it goes `without`."""
    if next(model.parameters()).device == device:
        yield
        return
    left = {part for module in without for part in module.modules()}
    copies: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    with ExitStack() as undo:
        for module in set(model.modules()) - left:
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if tensor not in copies:
                    copies[tensor] = _copy(tensor, device)
                setattr(module, name, copies[tensor])
                undo.callback(setattr, module, name, tensor)
        yield


@contextmanager
def block_by_block(model: nn.Module, blocks: Collection[nn.Module], device: torch.device) -> Iterator[None]:
    """Inside, the model computes on `device`, where a block stays only while it runs. No backward pass can follow."""
    if device_of(model) == device:
        yield
        return
    with moved(model, device, without=blocks), ExitStack() as hooks, ExitStack() as visit:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(lambda own, _: visit.enter_context(moved(own, device))))
            hooks.enter_context(block.register_forward_hook(lambda *_: visit.close(), always_call=True))
        yield


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    copy = tensor.detach().to(device)
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
