"""Trained rows for a few tokens, in the embeddings and the head: PEFT's `trainable_token_indices`.

The layers keep their class and their keys. A tied head uses the rows of the embeddings.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_lora._adapters.base import TrainedPart
from lightning_lora._models.structure import TOKEN_ROWS, weight_of
from lightning_lora._models.vocabulary import is_tied, vocabulary_layers
from lightning_lora.errors import UserError

ROWS = TOKEN_ROWS  # below the layer's path: the rows themselves, and not their change
IDS = "token_adapter._extra_state"  # in a state dict
_IN_USE = "token_rows_in_use"  # an attribute of both layers


class TokenRows(nn.Module, TrainedPart):
    """The ids are no buffer, which weight averaging would round."""

    def __init__(self, ids: Sequence[int], values: Tensor) -> None:
        super().__init__()
        self.ids, self.is_on = list(ids), True
        self.trainable_tokens_delta = nn.Parameter(values.detach().to(torch.float32, copy=True))
        self._indices: dict[torch.device, Tensor] = {}

    @property
    def values(self) -> nn.Parameter:
        return self.trainable_tokens_delta

    @property
    def index(self) -> Tensor:
        if (device := self.values.device) not in self._indices:
            with torch.inference_mode(False):
                self._indices[device] = torch.tensor(self.ids, device=device)
        return self._indices[device]

    def tensors(self) -> Mapping[str, Tensor]:
        return self.state_dict()

    @contextmanager
    def disabled(self) -> Iterator[None]:
        was_on = self.is_on
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = was_on

    def beyond_lora(self, path: str) -> str:
        return "rows for single tokens"

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.ids, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        if state.tolist() != self.ids:
            raise UserError(f"These weights have rows for the tokens {state.tolist()}, and the model for {self.ids}.")


def token_rows(model: nn.Module) -> dict[str, TokenRows]:
    """By the path of the layer that holds them."""
    found = {path: getattr(layer, "token_adapter", None) for path, layer in vocabulary_layers(model).items()}
    return {path: rows for path, rows in found.items() if isinstance(rows, TokenRows)}


def rows_in_use(layer: nn.Module) -> TokenRows | None:
    rows = vars(layer).get(_IN_USE)
    return rows if rows is not None and rows.is_on else None


def set_token_rows(model: nn.Module, ids_by_path: Mapping[str, Sequence[int]]) -> None:
    """A row that is trained already keeps its values, and a new one starts as the base's."""
    present = token_rows(model)
    if {path: rows.ids for path, rows in present.items()} == {path: list(ids) for path, ids in ids_by_path.items()}:
        return
    shared = None
    for number, (path, layer) in enumerate(vocabulary_layers(model).items()):
        rows = shared
        if path in present:
            del layer.token_adapter
        if ids := ids_by_path.get(path):
            rows = layer.token_adapter = TokenRows(ids, _values(weight_of(layer), present.get(path), ids))
        if rows is not None and _IN_USE not in vars(layer):
            layer.register_forward_hook(_score if number else _embed, prepend=True, with_kwargs=True)
        if rows is not None or _IN_USE in vars(layer):
            vars(layer)[_IN_USE] = rows
        shared = rows if is_tied(model) else None


def takes_token_rows(layer: nn.Module) -> bool:
    """PEFT computes these layers itself, so they must do nothing but look rows up, or multiply by them."""
    if not isinstance(layer, nn.Embedding):
        return type(layer) is nn.Linear
    if layer.weight.is_meta or type(layer) is nn.Embedding:
        return True
    ids = torch.arange(1, 4, device=layer.weight.device)[None]
    with torch.no_grad():
        found = layer.forward(ids)
        return torch.allclose(found, _scaled(layer, layer.weight[ids]).to(found.dtype), rtol=0.02, atol=1e-6)


def _values(weight: Tensor, trained: TokenRows | None, ids: Sequence[int]) -> Tensor:
    known = {} if trained is None else dict(zip(trained.ids, trained.values.detach(), strict=True))
    return torch.stack([known[token] if token in known else weight[token].detach().float() for token in ids])


def _scaled(layer: nn.Module, embedded: Tensor) -> Tensor:
    scale = getattr(layer, "embed_scale", None)
    return embedded if scale is None else embedded * (scale.to(embedded.dtype) if isinstance(scale, Tensor) else scale)


def _embed(layer: nn.Module, args: Sequence[Tensor], kwargs: Mapping[str, Tensor], out: Tensor) -> Tensor | None:
    if (rows := rows_in_use(layer)) is None:
        return None
    ids, (known, order) = (*args, *kwargs.values())[0], rows.index.sort()
    places = torch.searchsorted(known, ids.long().contiguous()).clamp_(max=len(known) - 1)
    # Looked up in fp32, where the gradients of a token's many uses are summed, and rounded as loading them will.
    trained = F.embedding(order[places], rows.values).to(weight_of(layer).dtype).to(out.dtype)
    return torch.where((known[places] == ids)[..., None], _scaled(layer, trained), out)


def _score(layer: nn.Module, args: Sequence[Tensor], kwargs: Mapping[str, Tensor], out: Tensor) -> Tensor | None:
    hidden = (*args, *kwargs.values())[0]
    if (rows := rows_in_use(layer)) is None or hidden.shape[:-1] != out.shape[:-1]:  # the chunked loss has the input
        return None
    bias = layer.bias[rows.index] if isinstance(layer.bias, Tensor) else None
    return out.index_copy(-1, rows.index, F.linear(hidden, rows.values.to(weight_of(layer).dtype), bias).to(out.dtype))
