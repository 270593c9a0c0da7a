"""Putting adapters into a model, and working on all of them at once."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from lightning_lora._adapters.base import Adapter
from lightning_lora._adapters.kinds import ADAPTER_KINDS, adapter_for
from lightning_lora._adapters.lora import LoRA
from lightning_lora._adapters.saved_modules import train_whole, undo_train_whole
from lightning_lora._adapters.targets import is_within, outermost, select_layers, select_modules, without_containers
from lightning_lora._adapters.tokens import token_rows
from lightning_lora._adapters.torch_encoders import keep_adapters_in_use
from lightning_lora._models.experts.storage import layer_at, set_layer
from lightning_lora._models.nf4.quantize import adopt_nf4, base_dtype, is_nf4
from lightning_lora._models.structure import adapter_layers, refuse_adapted, saved_modules
from lightning_lora._models.tasks import task_heads
from lightning_lora._system.logging import notice
from lightning_lora.errors import UserError


def apply_lora(
    model: nn.Module,
    *,
    rank: int = 16,
    alpha: float = 32,
    dropout: float = 0.0,
    targets: str | Sequence[str] = "all-linear",
    rslora: bool = False,
    modules_to_save: str | Sequence[str] | None = None,
    dora: bool = False,
) -> nn.Module:
    """Freeze `model` and give its `targets` LoRA layers, in place. Returns the model.

    A task head, such as a classifier, is trained whole, as are any `modules_to_save`. With `[]`, nothing is.
    """
    lora = ADAPTER_KINDS["dora" if dora else "lora"](rank, alpha, dropout, rslora)
    refuse_adapted(model)
    adopt_nf4(model)
    layers, named = select_layers(model, targets), select_modules(model, modules_to_save or ())
    refuse_quantized([path for path in named if is_nf4(model.get_submodule(path))])
    heads = _heads_to_train(model, layers) if named or modules_to_save is None else []
    whole = outermost([*heads, *named])
    inject(
        model.requires_grad_(False),
        lora_outside({path: adapter_for(model, path, lora) for path in layers}, whole),
        whole=whole,
    )
    keep_adapters_in_use(model)
    if heads and modules_to_save is None:
        model.register_load_state_dict_pre_hook(partial(_restore_lora_on_heads, lora))
    return model


def inject(
    model: nn.Module,
    adapters: Mapping[str, Adapter],
    generator: torch.Generator | None = None,
    *,
    whole: Sequence[str] = (),
) -> None:
    """Wrap the layer at each path of `adapters`, and make the modules at `whole` trainable."""
    for path, adapter in adapters.items():
        set_layer(model, path, adapter.build(layer_at(model, path), generator))
    for path in whole:
        train_whole(model.get_submodule(path), base_dtype(model))


def lora_outside(adapters: Mapping[str, Adapter], whole: Sequence[str]) -> dict[str, Adapter]:
    """A module that is trained whole needs no adapter in it."""
    if not (outside := {path: adapter for path, adapter in adapters.items() if not is_within(path, whole)}):
        raise UserError("Every target is inside modules_to_save, so no layer would get LoRA. Add other targets.")
    return outside


def refuse_quantized(modules: Sequence[str]) -> None:
    if modules:
        raise UserError(
            f"modules_to_save has {modules[0]}, but weights in NF4 cannot be trained. "
            "Give that module LoRA through targets, or do not quantize the base."
        )


def _heads_to_train(model: nn.Module, layers: Sequence[str]) -> list[str]:
    heads = without_containers(model, task_heads(model))
    if all(is_within(path, heads) for path in layers):  # the caller asks for LoRA on the head alone
        return []
    quantized = [path for path in heads if is_nf4(model.get_submodule(path))]
    for path in quantized:
        notice(f"The task head {path} is in NF4, so it is not trained whole. Add it to llm_int8_skip_modules.")
    return [path for path in heads if path not in quantized]


def _restore_lora_on_heads(lora: LoRA, model: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    """A checkpoint may be of a run in which a task head had LoRA. That is then put back."""
    ending = f".{lora.tensor_names[0]}"
    layers = [
        key.removeprefix(prefix).removesuffix(ending)
        for key in state
        if key.startswith(prefix) and key.endswith(ending)
    ]
    for path, module in saved_modules(model).items():
        if inside := [layer for layer in layers if is_within(layer, [path])]:
            notice(f"These weights have LoRA on the task head {path}, so it gets LoRA again and is not trained whole.")
            undo_train_whole(module)
            inject(model, dict.fromkeys(inside, lora))


def report_untrained_layers(model: nn.Module) -> None:
    """Call it after a backward pass. Experts are left out, since one may simply have been routed no token."""
    layers = {path: one.tensors().values() for path, one in adapter_layers(model).items() if ".experts." not in path}
    idle = [path for path, tensors in layers.items() if any(t.requires_grad and t.grad is None for t in tensors)]
    if idle and len(idle) == len(adapter_layers(model)) and token_rows(model):  # which alone gave the loss a gradient
        raise UserError(f"{type(model).__name__} passes no gradient to any of the adapted layers.")
    if idle:
        notice(
            f"{len(idle)} adapted layers get no gradient, such as {idle[0]}: the model does not call them here. "
            "Their adapters will not change."
        )
