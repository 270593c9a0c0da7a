"""The two layers with a row for each token: resizing them, and finding rows that pretraining never touched."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from lightning_lora._models.structure import FROZEN_WEIGHTS, embedding_rows, output_head, plain_path, weight_of
from lightning_lora._system.logging import quietly
from lightning_lora.errors import UserError

# Pretraining treats all the tokens that it never sees alike, so their rows end up parallel, or decay to zero.
_PARALLEL = 0.999  # a cosine. An instruct model's chat markers reach 0.993 with the rows that they started among
_VANISHED = 1e-4  # of the median norm
_ROWS_AT_ONCE = 8192
_CONTROLS = 32


def vocabulary_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The embeddings and then the head, by their paths."""
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        return {}
    paths = {module: plain_path(path) for path, module in model.named_modules()}
    return {paths[layer]: layer for layer in (model.get_input_embeddings(), output_head(model)) if layer is not None}


def is_tied(model: nn.Module) -> bool:
    """In the base. A layer that is trained whole has a copy of its own."""
    layers = vocabulary_layers(model).values()
    weights = [vars(layer).get(FROZEN_WEIGHTS, {}).get("weight", layer.weight) for layer in layers]
    return len(weights) == 2 and weights[0] is weights[1]


@torch.no_grad()
def resize_vocabulary(model: nn.Module, size: int) -> None:
    """In place, so that adapters and patches stay. A new row is the mean of the others, as in transformers."""
    if size == (rows := embedding_rows(model)):
        return
    assert isinstance(model, PreTrainedModel)
    refuse_unresizable(model, size)
    tensors: set[Tensor] = set()
    for layer in vocabulary_layers(model).values():
        tensors.update(p for name, p in layer.named_parameters() if not name.startswith(("lora_A", "token_adapter")))
        tensors.update(vars(layer).get(FROZEN_WEIGHTS, {}).values())
        for part in layer.modules():
            vars(part).update({name: size for name in ("num_embeddings", "out_features") if name in vars(part)})
    for tensor in tensors:
        tensor.data, tensor.grad = with_rows(tensor.data, size), None
    model.config.get_text_config().vocab_size = size
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and vars(module).get("vocab_size") == rows:
            vars(module)["vocab_size"] = size


@torch.no_grad()
def reset_rows(model: nn.Module, start: int) -> None:
    """The frozen rows from `start` on become the mean of those before."""
    for weight in map(weight_of, vocabulary_layers(model).values()):
        if not weight.requires_grad:
            weight[start:] = _mean_row(weight[:start])


def with_rows(tensor: Tensor, size: int) -> Tensor:
    if size <= len(tensor):
        return tensor[:size]
    return torch.cat([tensor, _mean_row(tensor).to(tensor.dtype).expand(size - len(tensor), *tensor.shape[1:])])


def refuse_unresizable(model: PreTrainedModel, size: int) -> None:
    """Whoever loads the adapter resizes the base with transformers, and a merged model gets another `vocab_size`.

    Both must change these two layers and nothing else.
    """
    rows, config = embedding_rows(model), copy.deepcopy(model.config)
    with quietly(), torch.device("meta"), torch.random.fork_rng(devices=[]):
        resized = type(model)(copy.deepcopy(config))
        before = {name: tensor.shape for name, tensor in resized.state_dict().items()}
        try:
            resized.resize_token_embeddings(size, mean_resizing=False)
        except (AttributeError, IndexError, NotImplementedError, RuntimeError, ValueError) as error:
            raise UserError(f"transformers cannot resize the vocabulary of {type(model).__name__}: {error}") from error
        config.get_text_config().vocab_size = size
        rebuilt = type(model)(config)
    layers = vocabulary_layers(rebuilt)
    wanted = {name: (size, *old[1:]) if name.rpartition(".")[0] in layers else old for name, old in before.items()}
    wrong = [name for one in (resized, rebuilt) for name, t in one.state_dict().items() if t.shape != wanted.get(name)]
    wrong += [path for path, layer in vocabulary_layers(model).items() if len(weight_of(layer)) != rows]
    if wrong:
        raise UserError(
            f"The vocabulary of {type(model).__name__} cannot grow, since an adapter would lose the new rows of "
            f"{wrong[0]}. Use tokens that the tokenizer has in reserve instead."
        )


@torch.no_grad()
def untrained_rows(weight: Tensor, ids: Sequence[int], *, zeros: bool = True) -> list[int]:
    """Those of `ids` whose row is parallel to another or to the mean row, or with `zeros` has vanished."""
    if not ids:
        return []
    controls = torch.linspace(0, len(weight) - 1, _CONTROLS).long().tolist()
    asked = torch.tensor([*ids, *controls], device=weight.device)
    rows = weight[asked].float()
    directions = F.normalize(rows, dim=1, eps=1e-30)
    nearest = directions @ F.normalize(_mean_row(weight), dim=0)
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        cosines = directions @ F.normalize(weight[start : start + _ROWS_AT_ONCE].float(), dim=1, eps=1e-30).T
        is_itself = asked[:, None] == torch.arange(start, start + cosines.shape[1], device=weight.device)
        nearest = nearest.maximum(cosines.masked_fill_(is_itself, 0).amax(1))
    norms = rows.norm(dim=1)
    is_untrained = (nearest > _PARALLEL) | (zeros & (norms < _VANISHED * norms[len(ids) :].median()))
    if is_untrained[len(ids) :].float().mean() > 0.5:  # in so few dimensions, any row has a twin
        return []
    return [token for token, found in zip(ids, is_untrained.tolist(), strict=False) if found]


def _mean_row(tensor: Tensor) -> Tensor:
    return torch.stack([part.sum(0, dtype=torch.float32) for part in tensor.split(_ROWS_AT_ONCE)]).sum(0) / len(tensor)
