"""Looking at a model in the middle of a run, and leaving it as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from lightning_lora.model._structure import lora_layers


def device_of(model: Any) -> torch.device:
    return model.get_input_embeddings().weight.device


@contextmanager
def undisturbed(model: Any) -> Iterator[None]:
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


@contextmanager
def without_adapters(model: Any) -> Iterator[None]:
    """The model answers as its base does, whether the adapters are ours or PEFT's."""
    with ExitStack() as undo:
        for layer in lora_layers(model).values():
            undo.callback(setattr, layer, "scale", layer.scale)
            layer.scale = 0.0
        if hasattr(model, "disable_adapter"):
            for parameter in model.parameters():  # PEFT freezes and unfreezes them as it goes
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
            undo.enter_context(model.disable_adapter())
        yield
