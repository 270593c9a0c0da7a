"""Which training passes are replayed as CUDA graphs.

Below some thousand tokens, a GPU runs a pass's kernels faster than Python can launch them.
"""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from lightning_lora._forward.batch import to_device
from lightning_lora._forward.fixed_packing import FixedPacking, Shape, most_tokens
from lightning_lora._forward.packing import Packing
from lightning_lora._forward.pass_graphs import PassGraphs, States
from lightning_lora._models.snapshot import Snapshot, runs_only_known_code
from lightning_lora._models.structure import device_of, trained_parameters
from lightning_lora._models.trial import Failure, agree, attempt
from lightning_lora._system.devices import free_memory
from lightning_lora._system.logging import notice

_MOST_TOKENS = 8192
_MOST_WORK = 1.2e12  # tokens times a block's weights. With more, even an H100 is slower than its host
_MOST_SHAPES = 48
_MOST_CHANGES = 4  # of the model. Each discards the graphs
_SHARE_FOR_GRAPHS = 1 / 3  # of the free memory
_SHARE_BESIDE_GRAPHS = 1 / 2  # that a plain pass may take
_LOSS_BYTES = 2 * 10**9  # for a chunk of logits, a teacher's too
_COPIES = 5  # of the trained weights: two moments, and the gradients in three places
_TEMPORARIES = 1.05  # a pass's peak, over what it saves
_TOLERANCE = 0.1  # a replay runs the same kernels, but some of them add in any order


class PassReplayer:
    """The first pass runs plainly and is measured. The first graph of each kind is compared with the plain pass."""

    def __init__(self, block_weights: int) -> None:
        self.replayed = 0
        self._most_tokens = min(_MOST_TOKENS, int(_MOST_WORK / block_weights))
        self._is_on = True
        self._changes = 0
        self._snapshot: Snapshot | None = None  # of the model when its pass was measured
        self._graphs: PassGraphs | None = None
        self._is_known = False
        self._free_bytes = 0
        self._token_bytes = 0.0
        self._no_states = torch.empty(0, 0)

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()  # graphs cannot be copied, and each run makes its own

    def stop(self) -> None:
        self._is_on = False
        self._graphs = self._snapshot = None

    def run(self, model: nn.Module, packing: Packing, plain: States) -> Tensor:
        if self._snapshot is not None and not self._snapshot.still_holds():
            self._graphs = self._snapshot = None
            self._changes += 1
        if not self._is_on or self._changes > _MOST_CHANGES:
            return plain(packing)
        if self._snapshot is None:
            return self._measure(model, packing, plain)
        shape = self._recorded_shape(packing) or self._record(model, packing, plain)
        if shape is not None and self._graphs is not None:
            self.replayed += 1
            return self._graphs.run(shape, packing)
        if self._graphs is not None and self._bytes(sum(packing.own)) > _SHARE_BESIDE_GRAPHS * self._free_bytes:
            self.stop()
        return plain(packing)

    @property
    def _shapes(self) -> list[Shape]:
        return [] if self._graphs is None else list(self._graphs.pairs)

    def _measure(self, model: nn.Module, packing: Packing, plain: States) -> Tensor:
        device = device_of(model)
        trained = sum(parameter.nbytes for parameter in trained_parameters(model))
        self._free_bytes = free_memory(device) - _LOSS_BYTES - _COPIES * trained
        generators, allocated = _generators(device), torch.cuda.memory_allocated(device)
        states = plain(packing)
        self._token_bytes = max(0, torch.cuda.memory_allocated(device) - allocated) / len(states)
        self._no_states = states.new_empty(0, states.shape[1])
        self._snapshot = Snapshot(model)
        self._is_known = runs_only_known_code(model)
        if not all(map(torch.equal, generators, _generators(device))):  # as with dropout
            self.stop()
        return states

    def _recorded_shape(self, packing: Packing) -> Shape | None:
        most = most_tokens(sum(packing.own))
        return min((shape for shape in self._shapes if shape.tokens <= most and shape.holds(packing)), default=None)

    def _record(self, model: nn.Module, packing: Packing, plain: States) -> Shape | None:
        """None if this pass is to run plainly."""
        shape = Shape.around(packing, self._shapes)
        if not (self._is_known and self._may_take(shape.tokens) and shape.holds(packing)):
            return None
        if len(self._shapes) >= _MOST_SHAPES:
            return None
        works: bool | Failure | None = None
        with suppress(torch.OutOfMemoryError):
            works = attempt(self._add_graph, model, packing, plain, shape)
        if works is True:
            return shape
        if works is False:
            notice("Training runs without CUDA graphs, which can be slower: one changed the gradients in a trial.")
        elif self.replayed:  # at first it is no fault: many models wait for the GPU within a pass
            reason = "memory ran out" if works is None else works.reason("one")
            notice(f"Training goes on without CUDA graphs, which can be slower: {reason}.")
        self.stop()
        return None

    def _add_graph(self, model: nn.Module, packing: Packing, plain: States, shape: Shape) -> bool:
        """False if it differs from the plain pass."""
        trained = trained_parameters(model)
        expected = None
        if all(other.shares_prefixes != shape.shares_prefixes for other in self._shapes):  # the kinds compile apart
            fixed = FixedPacking(shape, to_device(shape.fill(packing), self._no_states.device))
            expected = _trial(plain(fixed)[: sum(packing.own)], trained)
        if self._graphs is None:
            self._graphs = PassGraphs(model, self._no_states.new_empty(self._most_tokens, self._no_states.shape[1]))
        self._graphs.record(model, plain, shape, packing, self._bytes(shape.tokens))
        if expected is None:
            return True
        found = _trial(self._graphs.run(shape, packing), trained)
        return all(agree(*pair, _TOLERANCE) for pair in zip(found, expected, strict=True))

    def _may_take(self, tokens: int) -> bool:
        return tokens <= self._most_tokens and self._bytes(tokens) <= _SHARE_FOR_GRAPHS * self._free_bytes

    def _bytes(self, tokens: int) -> int:
        return int(_TEMPORARIES * self._token_bytes * tokens)


def _trial(states: Tensor, trained: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The states, and the gradients of a fixed function of them. One that is missing changes their number."""
    generator = torch.Generator(states.device).manual_seed(0)
    weights = torch.empty_like(states).normal_(std=0.01, generator=generator)
    gradients = torch.autograd.grad(states, trained, weights, allow_unused=True)
    return states.detach(), torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])


def _generators(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
