"""Everything that an adapter adds to a model, behind one interface."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from lightning_lora._adapters.base import TrainedPart
from lightning_lora._adapters.saved_modules import WholeModule
from lightning_lora._adapters.stored_weights import StoredWeights, stored_weights
from lightning_lora._adapters.tokens import token_rows
from lightning_lora._models.structure import adapter_layers, saved_modules


@dataclass(frozen=True)
class Placed:
    path: str  # of the model's own layer or module
    part: TrainedPart
    prefix: str  # of its tensors' keys in the model's state dict


def trained_parts(model: nn.Module) -> list[Placed]:
    layers = adapter_layers(model)
    found = [Placed(path, layer, path) for path, layer in layers.items()]
    found += [Placed(path, WholeModule(module), path) for path, module in saved_modules(model).items()]
    found += [Placed(path, rows, f"{path}.token_adapter") for path, rows in token_rows(model).items()]
    for path, weights in stored_weights(model).items():
        found.append(Placed(path, StoredWeights(weights), f"{path}.base_layer" if path in layers else path))
    return found


def lora_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The adapter's entries of `model.state_dict()`, which `load_state_dict(..., strict=False)` puts back."""
    return {
        f"{placed.prefix}.{name}": tensor.detach()
        for placed in trained_parts(model)
        for name, tensor in placed.part.tensors().items()
    }


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """The model answers as its base does, whether the adapters are ours or PEFT's."""
    with ExitStack() as undo:
        for placed in trained_parts(model):
            undo.enter_context(placed.part.disabled())
        if disable_peft := getattr(model, "disable_adapter", None):
            for parameter in model.parameters():  # PEFT freezes and unfreezes them as it goes
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
            undo.enter_context(disable_peft())
        yield


@contextmanager
def fixed_weights(model: nn.Module) -> Iterator[None]:
    """For decoding, during which no weight changes."""
    with ExitStack() as undo:
        for placed in trained_parts(model):
            undo.enter_context(placed.part.decoding())
        yield
