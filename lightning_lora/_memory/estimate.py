"""What a run holds in memory at its peak."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

# What an allocator holds beyond the live tensors, as passes of changing sizes leave gaps. Measured on glibc.
# With activation checkpointing, `fit` has it give each tensor's memory back at once, which leaves none.
_SLACK = 1.2
_USABLE = 0.85  # of the free memory


class PassSize(NamedTuple):
    tokens: int  # that are computed
    shared: int  # of the rows' other tokens, whose keys and values are only copied
    supervised: int
    longest: int


@dataclass(frozen=True)
class ActivationEstimate:
    """What a pass through one model holds, in bytes."""

    layers: int
    saved: float  # for the backward pass: per token, in the average block
    saved_shared: float  # the same per token of a shared prefix
    saved_pair: float  # the same per pair of tokens in a row, where attention saves its weights
    temporary: float  # per token, while one block runs
    temporary_pair: float  # per pair of tokens in a block of queries
    hidden_state: float  # of one token
    weight_copy: int  # a weight that is dequantized or upcast for its matmul
    head_copy: int  # the same for the LM head
    vocabulary: int
    logit: int  # one logit in all its dtypes
    chunked: bool  # whether the loss is chunked

    def activations(self, size: PassSize, *, checkpointing: bool, training: bool = True) -> float:
        block = size.tokens * (self.saved + size.longest * self.saved_pair) + size.shared * self.saved_shared
        temporary = size.tokens * self.temporary + min(size.longest, 512) * size.longest * self.temporary_pair
        if not training:
            return _SLACK * (temporary + self.weight_copy)
        if checkpointing:
            return self.layers * size.tokens * self.hidden_state + block + temporary + self.weight_copy
        return _SLACK * (self.layers * block + temporary + self.weight_copy)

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

    def work(self, size: PassSize, *, checkpointing: bool, training: bool = True) -> dict[str, int]:
        activations = self.student.activations(size, checkpointing=checkpointing, training=training)
        logits = self.student.logits(size, self.device, copies=4 if self.teacher else 1)
        if self.teacher is not None:  # it runs first, and leaves only what is compared
            activations = max(activations, self.teacher.activations(size, checkpointing=False, training=False))
            activations += size.supervised * self.teacher.hidden_state + (size.tokens * self.matched if training else 0)
            logits += self.teacher.head_copy
        return {"activations": int(activations), "logits": int(logits)}


def fits(needed: float, free: float) -> bool:
    return needed <= _USABLE * free


def largest_pass(budget: int, longest: int) -> PassSize:
    tokens = max(budget, longest)
    return PassSize(tokens, 0, tokens, longest)


def chunk_positions(vocabulary: int, device: torch.device) -> int:
    """How many positions the loss scores at once."""
    logits = 2**24 if device.type == "cpu" else 2**27
    return max(256, logits // vocabulary)


def target_tokens(device: torch.device) -> int:
    """The size of a pass past which the device gets no faster."""
    return 16384 if device.type == "cuda" else 2048
