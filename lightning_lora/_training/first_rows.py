"""Where the row of a token starts when the base has none for it, or one that means nothing."""

from collections.abc import Collection

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from lightning_lora._adapters.tokens import rows_in_use
from lightning_lora._models.structure import FROZEN_WEIGHTS, weight_of
from lightning_lora._models.vocabulary import untrained_rows, vocabulary_layers


@torch.no_grad()
def start_by_spelling(
    model: nn.Module,
    ids: Collection[int],
    tokenizer: PreTrainedTokenizerBase,
    base_tokenizer: PreTrainedTokenizerBase | None,
    base_rows: int,
) -> set[int]:
    """As the mean of the rows that spell the token, which sets it apart from other unused rows.

    A row that the base has learned stays as it is. Returns the ids of the others.
    """
    speller = base_tokenizer or tokenizer
    known = speller.get_vocab()
    texts = {
        at: text for at in ids if at < len(tokenizer) and isinstance(text := tokenizer.convert_ids_to_tokens(at), str)
    }
    unknown = {at for at, text in texts.items() if at >= base_rows or known.get(text) != at}
    started = set()
    for layer in vocabulary_layers(model).values():
        # A stop token that started as the end of text makes that look untrained too.
        others = [at for at in texts.keys() - unknown if at != speller.eos_token_id or not weight_of(layer)[at].any()]
        for at in unknown.union(untrained_rows(weight_of(layer), others)):
            pieces = speller.encode(texts[at], add_special_tokens=False, split_special_tokens=True)
            if pieces := [piece for piece in pieces if piece not in texts and piece < base_rows]:
                _set_row(layer, at, weight_of(layer)[pieces].float().mean(0))
            started.add(at)
    return started


@torch.no_grad()
def start_as_end_of_text(model: nn.Module, stops: Collection[int], eos: int | None) -> None:
    """In the head. The base knows when a text ends, and so has little left to learn about when an answer does."""
    head = list(vocabulary_layers(model).values())[-1]
    weight = weight_of(head)
    if eos is not None and eos not in stops and eos < len(weight) and not untrained_rows(weight, [eos]):
        for at in stops:
            _set_row(head, at, weight[eos])


def _set_row(layer: nn.Module, token: int, values: Tensor) -> None:
    if FROZEN_WEIGHTS in vars(layer):
        weight_of(layer)[token] = values
    elif (rows := rows_in_use(layer)) is not None and token in rows.ids:
        rows.values[rows.ids.index(token)] = values
