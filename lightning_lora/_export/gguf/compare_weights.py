"""Comparing a GGUF file's tensors with the trained model's, which tells rounding from a wrong conversion."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from gguf import Keys
from torch import Tensor

from lightning_lora._export.gguf.converter import ConvertedWeights
from lightning_lora._export.gguf.family import UnsupportedError
from lightning_lora._export.gguf.file import EMBEDDINGS, HEAD, Contents, GGUFFile, Shape, bits_per_weight, rounded
from lightning_lora._export.gguf.weights import Weights
from lightning_lora._export.merge import ADAPTER_UPDATE
from lightning_lora._export.verify import Check, from_problems

Reference = Weights | ConvertedWeights  # the tensors as they would be without rounding

_FLOAT_ERROR = 0.01  # another converter may have gone through bfloat16
_MAX_ERROR = 0.8  # weights in the wrong order are off by 1.4
_SHARE_TOLERANCE = 0.25
# Few of these would show in a short probe. Other converters leave out the rest where llama.cpp's default is right.
_REQUIRED_SETTINGS = ("rope.scaling.", "attention.sliding_window")


@dataclass
class _Share:
    """How much of a change to the base a file holds. Rounding hides it in any one weight, but cancels out in a sum."""

    overlap: float = 0.0
    squares: float = 0.0
    variance: float = 0.0

    def add(self, change: Tensor, error: Tensor) -> None:
        squares = float(change.square().sum())
        self.overlap += float((change * error).sum())
        self.squares += squares
        self.variance += float(error.square().mean()) * squares

    @property
    def held(self) -> float:
        return 1 + self.overlap / self.squares

    @property
    def is_wrong(self) -> bool:
        return abs(self.overlap) > _SHARE_TOLERANCE * self.squares + 4 * math.sqrt(self.variance)


def check_comparable(file: GGUFFile, weights: Reference) -> None:
    """Raises UnsupportedError for a layout that is not ours, and may be right all the same."""
    if file.get(Keys.Split.LLM_KV_SPLIT_COUNT) not in (None, 0, 1):
        raise UnsupportedError("it is split over several files")
    if file.arch != weights.arch:
        raise UnsupportedError(f"its architecture is {file.arch}, not {weights.arch}")
    if unknown := file.shapes.keys() - weights.shapes.keys() - {HEAD}:
        raise UnsupportedError(f"it has the tensor {min(unknown)}")


def compare_weights(file: GGUFFile, weights: Reference, layers: Collection[int] | None = None) -> Check:
    problems = list(_wrong_settings(file, weights))
    shares: dict[str, _Share] = defaultdict(_Share)
    largest = 0.0
    for own_name, whole, changes in weights.tensors(with_changes=True, layers=layers):
        is_head_too = own_name == EMBEDDINGS and HEAD in file.shapes and HEAD not in weights.shapes
        for name in (own_name, HEAD) if is_head_too else (own_name,):
            exact = _fitted(name, whole, file)
            if name not in file.shapes or _squeezed(file.shapes[name]) != _squeezed(tuple(exact.shape)):
                problems.append(f"{name} {'has another shape' if name in file.shapes else 'is missing'}")
                continue
            found, kind = file.tensor(name).view(exact.shape), file.types[name]
            error = float((found - exact).norm() / exact.norm().clamp(min=1e-12))
            largest = max(largest, error)
            if not error <= min(_MAX_ERROR, max(_FLOAT_ERROR, 2 ** (3 - bits_per_weight(kind)))):
                problems.append(f"{name} is off by {error:.0%}, which {kind.name} does not explain")
            unexplained = found - rounded(exact, kind) if changes else found
            for cause, change in changes.items():
                shares[cause].add(_fitted(name, change, file), unexplained)
    for cause, share in shares.items():
        if share.squares and share.is_wrong:
            held = f"the weights hold {max(0, share.held):.0%} of {cause}"
            problems.insert(0, held if cause == ADAPTER_UPDATE else f"{held}, so they are not those that training saw")
    rounding = f", up to rounding of at most {largest:.2%}" if largest else ""
    return from_problems("weights", problems, f"all {len(file.shapes):,} tensors are those of training{rounding}")


def with_exact_weights(file: GGUFFile, weights: Reference) -> Contents:
    """The file as it would be without rounding: its own settings and tokenizer, and the trained tensors."""
    shapes = {name: _fitted_shape(name, shape, file) for name, shape in weights.shapes.items()}
    tensors = ((name, _fitted(name, tensor, file)) for name, tensor, _ in weights.tensors())
    types = weights.types if isinstance(weights, ConvertedWeights) else None
    return Contents(file.arch, file.metadata(), shapes, tensors, types)


def _wrong_settings(file: GGUFFile, weights: Reference) -> Iterator[str]:
    for key, expected in weights.settings.items():
        found = file.get(key)
        if found is None and not any(part in key for part in _REQUIRED_SETTINGS):
            continue
        are_numbers = isinstance(found, int | float) and isinstance(expected, int | float)
        is_same = math.isclose(found, expected, rel_tol=1e-4) if are_numbers else found == expected  # type: ignore[arg-type]
        if not (is_same or key.endswith(".context_length")):
            yield f"{key} is {'missing' if found is None else found}, and should be {expected}"


def _squeezed(shape: Shape) -> Shape:
    """llama-quantize drops leading sizes of 1."""
    return tuple(size for size in shape if size != 1)


def _fitted(name: str, tensor: Tensor, file: GGUFFile) -> Tensor:
    return tensor[: _fitted_shape(name, tuple(tensor.shape), file)[0]]


def _fitted_shape(name: str, shape: Shape, file: GGUFFile) -> Shape:
    """Some converters drop the rows that pad the vocabulary."""
    if name in (EMBEDDINGS, HEAD) and EMBEDDINGS in file.shapes:
        return min(shape[0], file.shapes[EMBEDDINGS][0]), *shape[1:]
    return shape
