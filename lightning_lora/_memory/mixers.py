"""What the convolution, state-space and linear-attention layers of a hybrid save for the backward pass.

They differ too much for a formula, so their plain torch form is run without weights. GPU kernels save less.
"""

import copy

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lightning_lora._models.structure import blocks, embedding_weight, is_hybrid, text_decoder
from lightning_lora._models.traits import find_mixers
from lightning_lora._system.logging import notice, quietly

_LENGTH = 256  # some work in chunks of up to this many tokens


def mixer_bytes(model: PreTrainedModel, dtype: torch.dtype) -> float:
    """Per token, in all blocks."""
    if not is_hybrid(model):
        return 0
    with quietly(), torch.device("meta"), torch.random.fork_rng(devices=[]):
        stock = type(model)(copy.deepcopy(model.config)).requires_grad_(False)
        mixers = [mixer for block in blocks(text_decoder(stock)).values() for mixer in find_mixers(block)]
        try:
            one_of_each = {type(mixer): mixer for mixer in mixers}
            saved = {
                kind: _saved(mixer.to(dtype), embedding_weight(stock).shape[1], dtype)
                for kind, mixer in one_of_each.items()
            }
        except (AttributeError, RuntimeError, TypeError, ValueError):
            saved = None
    if saved is None:
        notice(f"The memory estimate leaves out {type(mixers[0]).__name__}, which cannot be run without weights.")
        return 0
    return sum(saved[type(mixer)] for mixer in mixers) / _LENGTH


def _saved(mixer: nn.Module, hidden: int, dtype: torch.dtype) -> int:
    storages: set[torch.UntypedStorage] = set()

    def count(tensor: Tensor) -> Tensor:
        storages.add(tensor.untyped_storage())
        return tensor

    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, count):
        mixer(torch.empty(1, _LENGTH, hidden, dtype=dtype, requires_grad=True))
    return sum(storage.nbytes() for storage in storages - {p.untyped_storage() for p in mixer.parameters()})
