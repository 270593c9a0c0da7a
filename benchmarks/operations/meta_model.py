"""A model of real shapes on the meta device, which takes the path that it would take on CUDA."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import transformers
from torch import nn

from benchmarks.operations.counter import AsIfCompiled, Counter, Counts
from lightning_lora import apply_lora
from lightning_lora._forward.batch import Row, next_tokens
from lightning_lora._forward.kernels import varlen
from lightning_lora._forward.kernels.compiling import EAGER
from lightning_lora._forward.kernels.tiling import find_tiled
from lightning_lora._forward.select_path import select_path
from lightning_lora._memory.estimate import Savings
from lightning_lora._objectives.chunked import token_scores

_FEW_TOKENS = 256


class MetaModel:
    """Choosing a path needs values. So one block with a small vocabulary does that on the CPU, and is then copied."""

    def __init__(self, config: transformers.PreTrainedConfig) -> None:
        small = copy.deepcopy(config)
        small.vocab_size = _FEW_TOKENS
        with torch.device("meta"):
            self.model = transformers.AutoModelForCausalLM.from_config(small, dtype=torch.bfloat16)
        self.blocks: nn.ModuleList = self.model.model.layers
        del self.blocks[1:]
        self.model.to_empty(device="cpu")
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            tensor.data.fill_(0.01)
        self.runner = select_path(apply_lora(self.model))
        self.model.to("meta").train()
        for layer in (self.model.get_input_embeddings(), self.model.get_output_embeddings()):
            weight = layer.weight.new_empty(config.vocab_size, config.hidden_size)
            layer.weight = nn.Parameter(weight, requires_grad=False)
        self.blocks.extend([copy.deepcopy(self.blocks[0]) for _ in range(config.num_hidden_layers - 1)])

    def count(self, rows: Sequence[Row], savings: Savings, *, compiled: bool) -> Counts:
        """One pass, forward and backward."""
        counter = Counter()
        compiler = AsIfCompiled(counter) if compiled else EAGER
        runner = replace(self.runner, compiler=compiler, mlps=find_tiled(self.blocks))
        runner.checkpointing, runner.offloading = savings.checkpointing, savings.offloading
        runner.use_tiles(savings.tiled)
        self.model.zero_grad()
        with _as_on_cuda(), counter:
            states = runner.run(self.model, rows, share=True)
            loss = -token_scores(states, runner.head, next_tokens(rows, states.device), compiler).log_probs.sum()
            del states
            loss.backward()
        return counter.counts

    def count_a_block(self, rows: Sequence[Row], *, compiled: bool) -> Counts:
        """What the last block adds to a pass."""
        whole, last = self.count(rows, Savings(), compiled=compiled), self.blocks.pop(-1)
        shorter = self.count(rows, Savings(), compiled=compiled)
        self.blocks.append(last)
        return Counts(**{name: value - getattr(shorter, name) for name, value in vars(whole).items()})


def rows_of(count: int, length: int, prefix: int = 0) -> list[Row]:
    """Every token is supervised, but for those of a common prefix."""
    rows = []
    for number in range(count):
        ids = np.concatenate([np.zeros(prefix, np.int64), np.full(length, number + 1)])
        rows.append(Row(ids, np.where(ids == 0, -100, ids)))
    return rows


@contextmanager
def _as_on_cuda() -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(mock.patch.object(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta)))
        undo.enter_context(mock.patch.object(varlen, "is_exact", lambda *_: True))
        # The meta device has no autocast.
        undo.enter_context(mock.patch.object(torch, "is_autocast_enabled", lambda *_: False))
        yield
