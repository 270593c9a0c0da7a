"""Changing where autograd keeps what it saves, so that no copy is kept beside its original."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor


class _Saved:
    """One saved tensor. Until the backward pass, `tensor` may be replaced by another of the same values."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()

    def unpack(self) -> Tensor:
        return self.tensor


@dataclass
class _Copy:
    """A tensor that is made again for the backward pass, and dropped after its last use there."""

    make: Callable[[Tensor], Tensor]
    source: Tensor
    uses: int = 0
    used: int = 0
    made: Tensor | None = None

    def take(self) -> Tensor:
        made = self.make(self.source) if self.made is None else self.made
        self.used += 1
        self.made = made if self.used % self.uses else None
        return made


class _ViewOfCopy:
    def __init__(self, tensor: Tensor, copy: _Copy) -> None:
        self.copy, self.layout = copy, (tensor.shape, tensor.stride(), tensor.storage_offset())
        copy.uses += 1

    def unpack(self) -> Tensor:
        return self.copy.take().as_strided(*self.layout)


class SavedTensors:
    """While it is not `collecting`, `copy` and `join` only compute their results."""

    def __init__(self) -> None:
        self._saved: list[_Saved] = []
        self._copies: list[tuple[torch.UntypedStorage, _Copy]] = []

    @contextmanager
    def collecting(self) -> Iterator["SavedTensors"]:
        """It hides what is saved inside from an activation checkpoint around it."""
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: saved.unpack()):
                yield self
        finally:
            self._saved, self._copies = [], []  # the graph keeps `_pack`, and so this object

    def copy(self, make: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
        """`make(source)`. Where that or a view of it is to be saved, `source` is kept in its place."""
        made = make(source)
        if not torch.compiler.is_compiling():
            self._copies.append((made.untyped_storage(), _Copy(make, source.detach())))
        return made

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        """(1, tokens, heads, d_head) from pieces of (1, heads, tokens, d_head), which are then saved as parts of it."""
        if len(pieces) == 1:
            return pieces[0].transpose(1, 2).contiguous()
        joined = torch.cat([piece.transpose(1, 2) for piece in pieces], dim=1)
        if self._saved:
            parts = joined.detach().transpose(1, 2).split_with_sizes([piece.shape[2] for piece in pieces], 2)
            by_place = {_place(piece): part for piece, part in zip(pieces, parts, strict=True)}
            for saved in self._saved:
                saved.tensor = by_place.get(_place(saved.tensor), saved.tensor)
        return joined

    def _pack(self, tensor: Tensor) -> _Saved | _ViewOfCopy:
        for storage, copy in self._copies:
            if storage is tensor.untyped_storage():
                return _ViewOfCopy(tensor, copy)
        self._saved.append(saved := _Saved(tensor))
        return saved


def _place(tensor: Tensor) -> tuple[object, ...]:
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()
