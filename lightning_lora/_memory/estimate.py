"""What a run holds in memory at its peak, and the settings that keep that within a limit."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

# What an allocator holds beyond the live tensors, as passes of changing sizes leave gaps. Measured on glibc.
# With activation checkpointing, `fit` has it give each tensor's memory back at once, which leaves none.
_SLACK = 1.2
_USABLE = 0.85  # of the free memory
_SMALLEST_PASS = 256


class Pass(NamedTuple):
    tokens: int  # that are computed
    shared: int  # of the rows' other tokens, whose keys and values are only copied
    supervised: int
    longest: int


@dataclass(frozen=True)
class Needs:
    """A model's needs in bytes."""

    layers: int
    kept: float  # of each token, by the mean block, for the backward pass
    kept_shared: float  # the same of a token that an earlier row computed
    kept_pair: float  # the same of each pair of tokens in a row, where attention holds its weights
    passing: float  # of each token, while one block works
    passing_pair: float  # of each pair in a block of queries
    state: float  # one token's hidden state
    unpacked: int  # a weight that is dequantized or widened for its product
    head: int  # the same for the output head
    vocabulary: int
    logit: int  # one logit in all its forms
    chunked: bool  # whether the head is apart from the model

    def activations(self, part: Pass, *, checkpointing: bool, training: bool = True) -> float:
        block = part.tokens * (self.kept + part.longest * self.kept_pair) + part.shared * self.kept_shared
        passing = part.tokens * self.passing + min(part.longest, 512) * part.longest * self.passing_pair
        if not training:
            return _SLACK * (passing + self.unpacked)
        if checkpointing:
            return self.layers * part.tokens * self.state + block + passing + self.unpacked
        return _SLACK * (self.layers * block + passing + self.unpacked)

    def logits(self, part: Pass, device: torch.device, copies: int = 1) -> float:
        chunk = min(part.supervised, chunk_positions(self.vocabulary, device))
        whole = 0 if self.chunked else 3 * part.tokens * self.vocabulary * 4
        return chunk * self.vocabulary * (self.logit + 4 * (copies - 1)) + self.head + whole


@dataclass(frozen=True)
class Footprint:
    device: torch.device
    weights: dict[str, int]  # what is there once the models have loaded
    state: dict[str, int]  # what training adds, whatever the batch
    student: Needs
    teacher: Needs | None = None
    matched: float = 0  # bytes of each token that matching a teacher's layers keeps

    def work(self, part: Pass, *, checkpointing: bool, training: bool = True) -> dict[str, int]:
        activations = self.student.activations(part, checkpointing=checkpointing, training=training)
        logits = self.student.logits(part, self.device, copies=4 if self.teacher else 1)
        if self.teacher is not None:  # it runs first, and leaves only what is compared
            activations = max(activations, self.teacher.activations(part, checkpointing=False, training=False))
            activations += part.supervised * self.teacher.state + part.tokens * self.matched * training
            logits += self.teacher.head
        return {"activations": int(activations), "logits": int(logits)}

    def choose(
        self, free: float, longest: int, activation_checkpointing: Any, micro_batch_tokens: Any
    ) -> dict[str, Any]:
        """What "auto" means with `free` bytes beside the weights: the quickest that is safe for any batch."""
        largest = 4096 if self.device.type == "cpu" else 16384
        sizes = [largest >> halvings for halvings in range(7) if largest >> halvings >= _SMALLEST_PASS]
        sizes = sizes if micro_batch_tokens == "auto" else [micro_batch_tokens]
        ways = [False, True] if activation_checkpointing == "auto" else [activation_checkpointing]
        for checkpointing in ways:
            for tokens in sizes:
                work = self.work(fullest_pass(tokens, longest), checkpointing=checkpointing)
                if fits(sum(work.values()) + sum(self.state.values()), free):
                    return {"activation_checkpointing": checkpointing, "micro_batch_tokens": tokens}
        return {"activation_checkpointing": ways[-1], "micro_batch_tokens": sizes[-1]}


def fits(needed: float, free: float) -> bool:
    return needed <= _USABLE * free


def fullest_pass(budget: int, longest: int) -> Pass:
    tokens = max(budget, longest)
    return Pass(tokens, 0, tokens, longest)


def chunk_positions(vocabulary: int, device: torch.device) -> int:
    """How many positions the loss scores at once."""
    logits = 2**24 if device.type == "cpu" else 2**27
    return max(256, logits // vocabulary)


def enough_tokens(device: torch.device) -> int:
    """The size of a pass past which the device gets no quicker."""
    return 16384 if device.type == "cuda" else 2048
