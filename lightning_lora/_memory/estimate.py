"""What a run holds in memory at its peak."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_lora._forward.kernels.tiling import TILE
from lightning_lora._memory.tower import TowerEstimate

# What an allocator holds beyond the live tensors, as passes of changing sizes leave gaps. Measured on glibc.
_SLACK = 1.2
_USABLE = 0.85  # of the free memory


class PassSize(NamedTuple):
    tokens: int  # that are computed
    shared: int  # of the rows' other tokens, whose keys and values are only copied
    supervised: int
    longest: int


class Savings(NamedTuple):
    """The ways in which a pass gives up speed for memory."""

    checkpointing: bool = False
    tiled: bool = False
    offloading: bool = False


@dataclass(frozen=True)
class ActivationEstimate:
    """What a pass through one model holds, in bytes."""

    layers: int
    saved: float  # for the backward pass: per token, in the average block
    shared_copy: float  # per token of a shared prefix, while one block attends
    saved_pair: float  # per pair of tokens in a row, where attention saves its weights
    saved_mlp: float  # the part of `saved` that a tiled MLP does without
    saved_matrices: float  # the adapters' copies in the compute dtype, in the average block
    temporary: float  # per token, while one block runs
    temporary_mlp: float  # the same for the inner width of its MLP
    temporary_pair: float  # per pair of tokens in a block of queries
    query_block: float  # the most queries in such a block
    heap_gaps: int  # the most that is left between tensors before it is given back
    hidden_state: float  # of one token
    weight_copy: int  # a weight that is dequantized or upcast for its matmul
    head_copy: int  # the same for the LM head
    vocabulary: int
    logit: int  # one logit in all its dtypes
    chunked: bool  # whether the loss is chunked

    def activations(self, size: PassSize, savings: Savings, *, training: bool = True) -> float:
        block = size.tokens * (self.saved + size.longest * self.saved_pair) + self.saved_matrices
        mlp = size.tokens * self.temporary_mlp
        if savings.tiled and self.saved_mlp and size.tokens > TILE:
            block -= size.tokens * (self.saved_mlp - self.hidden_state)
            mlp = TILE * (self.temporary_mlp + self.saved_mlp) + size.tokens * self.hidden_state
        scores = min(size.longest, self.query_block) * size.longest * self.temporary_pair
        attention = scores + size.shared * self.shared_copy
        stream = size.tokens * self.temporary  # half of it is there while the MLP runs
        temporary = max(stream / 2 + mlp, stream + attention) + self.weight_copy
        if not training:
            return _SLACK * temporary
        if savings.checkpointing:
            gaps = min(self.heap_gaps, self.layers * block + temporary)
            return (0 if savings.offloading else self.block_inputs(size)) + block + temporary + gaps
        return _SLACK * (self.layers * block + temporary) + min(self.heap_gaps, scores)

    def block_inputs(self, size: PassSize) -> float:
        return (self.layers - 1) * size.tokens * self.hidden_state  # a block's own counts among what it saves

    def logits(self, size: PassSize, device: torch.device, copies: int = 1) -> float:
        chunk = min(size.supervised, chunk_positions(self.vocabulary, device))
        full = 0 if self.chunked else 3 * size.tokens * self.vocabulary * 4
        return chunk * self.vocabulary * (self.logit + 4 * (copies - 1)) + self.head_copy + full


@dataclass(frozen=True)
class Footprint:
    """The memory of one rank, in bytes."""

    device: torch.device
    weights: dict[str, int]  # what is there once the models have loaded
    state: dict[str, int]  # what training adds, whatever the batch
    student: ActivationEstimate
    teacher: ActivationEstimate | None = None
    matched: float = 0  # per token, for matching a teacher's layers
    tower: TowerEstimate | None = None

    def work(self, size: PassSize, savings: Savings, *, training: bool = True) -> dict[str, int]:
        savings = savings._replace(offloading=savings.offloading and has_own_memory(self.device))
        activations = self.student.activations(size, savings, training=training)
        logits = self.student.logits(size, self.device, copies=4 if self.teacher else 1)
        if self.teacher is not None:  # it runs first, and leaves only what is compared
            activations = max(activations, self.teacher.activations(size, Savings(), training=False))
            activations += size.supervised * self.teacher.hidden_state + (size.tokens * self.matched if training else 0)
            logits += self.teacher.head_copy
        if self.tower is not None:
            activations = self.tower.beside(activations, size.tokens * training, checkpointing=savings.checkpointing)
        return {"activations": int(activations), "logits": int(logits)}


def has_own_memory(device: torch.device) -> bool:
    """Otherwise it shares the host's, and offloading frees nothing."""
    return device.type not in ("cpu", "mps")


def fits(needed: float, free: float) -> bool:
    return needed <= _USABLE * free


def largest_pass(budget: int, longest: int) -> PassSize:
    tokens = max(budget, longest)
    return PassSize(tokens, 0, tokens, longest)


def chunk_positions(vocabulary: int, device: torch.device) -> int:
    """How many positions the loss scores at once."""
    logits = 2**23 if device.type == "cpu" else 2**27
    return max(256, logits // vocabulary)


def target_tokens(device: torch.device, dtype: torch.dtype, *, nf4: bool, experts: bool) -> int:
    """The size of a pass past which the device gets no faster.

    Each pass reads all the weights. That takes more tokens to repay where the products are quick, where the weights
    must be converted first, and where each expert gets only a few of the tokens.
    """
    if device.type == "cuda":
        return 16384
    if device.type != "cpu" or experts:
        return 2048
    return 512 * (1 if dtype == torch.float32 else 2) * (2 if nf4 else 1)
