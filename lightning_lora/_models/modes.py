"""Looking at a model in the middle of a run, and leaving it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lightning_lora._models.structure import embedding_weight


def device_of(model: nn.Module) -> torch.device:
    return embedding_weight(model).device


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients. Each module's mode and the random generators come back afterwards."""
    device = device_of(model)
    modes = {module: module.training for module in model.modules()}
    generators = [] if device.type == "cpu" else [device]
    with torch.no_grad(), torch.random.fork_rng(generators, device_type=device.type if generators else "cuda"):
        for module in modes:
            # A bitsandbytes layer in eval mode repacks its weight on some CPUs, and cannot be trained after that.
            module.training = hasattr(module, "quant_state") and module.training
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for module, training in modes.items():
                module.training = training
