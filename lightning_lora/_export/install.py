"""Fitting a saved adapter to a model, which may have or lack the base's multimodal wrapper."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from lightning_lora._adapters.base import Adapter
from lightning_lora._adapters.experts import ExpertLoRA, RouterLoRA
from lightning_lora._adapters.inject import inject
from lightning_lora._adapters.lora import A
from lightning_lora._adapters.stored_weights import own_weights, replace_weights
from lightning_lora._adapters.tokens import set_token_rows, token_rows
from lightning_lora._export import peft_config as peft
from lightning_lora._export.bundle import Bundle, LayerWeights
from lightning_lora._export.peft_weights import Rows, Weights
from lightning_lora._models.experts.storage import expert_layers, routers
from lightning_lora._models.structure import (
    LINEAR_TYPES,
    adapter_layers,
    embedding_rows,
    paths_in,
    plain_path,
    weight_of,
)
from lightning_lora._models.vocabulary import is_tied, resize_vocabulary, vocabulary_layers
from lightning_lora.errors import UserError

_Part = TypeVar("_Part")
Shapes = dict[str, tuple[int, ...]]


def layers_for(bundle: Bundle, model: nn.Module) -> dict[str, LayerWeights]:
    return _by_own_path(bundle.layers, model)


def modules_for(bundle: Bundle, model: nn.Module) -> dict[str, Weights]:
    """Those that are saved whole. Like the functions below, it raises UserError if one does not fit the model."""
    present, found = dict(model.named_modules()), _by_own_path(bundle.modules, model)
    for path, weights in found.items():
        own = present[path].state_dict() if path in present else {}
        if _resized(_shapes(own), path, bundle, model) != _shapes(weights):
            raise UserError(
                f"The adapter does not fit this base: it holds all of {path}, with other weights or shapes."
            )
    return found


def stored_for(bundle: Bundle, model: nn.Module) -> dict[str, Weights]:
    layers, found = vocabulary_layers(model), _by_own_path(bundle.stored, model)
    for path, weights in found.items():
        if path not in layers:
            raise UserError(f"The adapter holds weights of {path}, which its config does not ask for.")
        if _resized(_shapes(own_weights(layers[path])), path, bundle, model) != _shapes(weights):
            raise UserError(f"The adapter does not fit this base: it holds {path}, with other weights or shapes.")
    return found


def tokens_for(bundle: Bundle, model: nn.Module) -> dict[str, Rows]:
    """Without those of a tied head that follows the embeddings."""
    layers, found = vocabulary_layers(model), _by_own_path(bundle.tokens, model)
    for path, rows in found.items():
        if path not in layers or weight_of(layers[path]).shape[1] != rows.values.shape[1]:
            raise UserError(f"The adapter does not fit this base, which has no {path} for its token rows.")
    if found and (head := list(layers)[-1]) in layers_for(bundle, model) and (head in found or is_tied(model)):
        raise UserError(f"The adapter has both LoRA and token rows on {head}. Merge it with PEFT, and use that model.")
    if len(found) == 2 and is_tied(model) and len({tuple(rows.ids) for rows in found.values()}) == 1:
        del found[list(layers)[1]]
    return found


def vocabulary_size(bundle: Bundle, model: nn.Module) -> int:
    """The rows that the embeddings need for this adapter."""
    layers, whole = vocabulary_layers(model), _by_own_path(bundle.modules | bundle.stored, model)
    sizes = [len(weights["weight"]) for path, weights in whole.items() if path in layers and "weight" in weights]
    return max([embedding_rows(model), *sizes, *(max(rows.ids) + 1 for rows in bundle.tokens.values())])


def saved_adapters(bundle: Bundle, model: nn.Module) -> dict[str, Adapter]:
    """The adapter of each layer, in the model's order. Raises UserError if any part does not fit the model."""
    if not (saved := layers_for(bundle, model)):
        raise UserError("The adapter has no layers.")
    peft.refuse_other_tasks(bundle.task_type, "The adapter")
    for check in (modules_for, stored_for, tokens_for):
        check(bundle, model)
    linear = {path: layer for path, layer in model.named_modules() if isinstance(layer, LINEAR_TYPES)}
    others: dict[type, dict[str, nn.Module]] = {RouterLoRA: routers(model), ExpertLoRA: expert_layers(model)}
    for path, (adapter, tensors) in saved.items():
        layer = others.get(type(adapter), linear).get(path)
        if layer is None or _resized(adapter.shapes(layer), path, bundle, model) != _shapes(tensors):
            raise UserError(
                f"The adapter does not fit this base, which has no linear layer {path} for the shapes "
                f"{_shapes(tensors)}. The adapter was made for {bundle.base_model or 'a base that it does not name'}."
            )
    return {path: saved[path].adapter for path in (*linear, *others[RouterLoRA], *others[ExpertLoRA]) if path in saved}


@torch.no_grad()
def install(bundle: Bundle, model: nn.Module) -> None:
    """Copy the weights into a model that has been given its `saved_adapters`, and its modules to train whole."""
    resize_vocabulary(model, vocabulary_size(bundle, model))
    layers = adapter_layers(model)
    for path, saved in layers_for(bundle, model).items():
        for name, parameter in layers[plain_path(path)].tensors().items():
            parameter.copy_(saved.tensors[name])
    for path, weights in stored_for(bundle, model).items():
        replace_weights(model.get_submodule(path), weights)
    for path, weights in modules_for(bundle, model).items():
        model.get_submodule(path).load_state_dict(weights)
    tokens = tokens_for(bundle, model)
    set_token_rows(model, {path: rows.ids for path, rows in tokens.items()})
    for path, rows in token_rows(model).items():
        rows.values.copy_(tokens[path].values)


def attach(bundle: Bundle, model: nn.Module) -> None:
    """Give a plain model the whole adapter, as it was saved."""
    adapters = {path: adapter.with_dropout(bundle.dropout) for path, adapter in saved_adapters(bundle, model).items()}
    inject(model, adapters, torch.Generator(), whole=list(modules_for(bundle, model)))
    install(bundle, model)


def _by_own_path(parts: Mapping[str, _Part], model: nn.Module) -> dict[str, _Part]:
    return {path: parts[saved_path] for saved_path, path in paths_in(model, parts).items()} if parts else {}


def _shapes(tensors: Mapping[str, Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _resized(shapes: Shapes, path: str, bundle: Bundle, model: nn.Module) -> Shapes:
    """As they will be once the vocabulary has grown for the adapter."""
    has_own_vocabulary = bundle.modules or bundle.stored or bundle.tokens
    if not has_own_vocabulary or path not in vocabulary_layers(model):
        return shapes
    size, rows = vocabulary_size(bundle, model), embedding_rows(model)
    return {name: (size, *shape[1:]) if name != A and shape[0] == rows else shape for name, shape in shapes.items()}
