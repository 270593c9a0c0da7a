"""The reference model: the trained weights as the run began, and the log-probabilities that they have given."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from lightning_lora._adapters.lora import LoRALinear
from lightning_lora._forward.batch import Row
from lightning_lora._models.structure import plain_path
from lightning_lora._system.types import Checkpoint

Score = Callable[[Sequence[Row]], dict[int, float]]  # each row's summed log-probability, by its index


class Reference:
    """It shares the base with the model in training. A row is known by its tokens, so any loader will do."""

    def __init__(self) -> None:
        self._weights: dict[str, Tensor] = {}
        self._known: dict[int, float] = {}  # the same on every rank
        self._recent: dict[int, float] = {}  # this rank's, since `synchronize`
        self._arithmetic = ""  # the device and the dtype that gave those
        self._has_moved = False

    def start_from(self, model: nn.Module) -> None:
        self._weights, self._known, self._recent, self._has_moved = {}, {}, {}, False
        self._paired_with(model)

    def use_arithmetic(self, arithmetic: str) -> None:
        """Another dtype rounds otherwise, and the difference would pass for a reward."""
        if arithmetic != self._arithmetic:
            self._arithmetic, self._known, self._recent = arithmetic, {}, {}

    def equals(self, model: nn.Module) -> bool:
        """Until the first update, the model's own pass gives the reference's values too."""
        self._has_moved = self._has_moved or not all(torch.equal(*pair) for pair in self._paired_with(model))
        return not self._has_moved

    def remember(self, rows: Sequence[Row], log_probs: Sequence[float]) -> None:
        found = zip(map(_key, rows), log_probs, strict=True)
        self._recent |= {key: value for key, value in found if key not in self._known}

    def log_probs(self, model: nn.Module, rows: Sequence[Row], score: Score) -> dict[int, float]:
        """By each row's index. Only those that are new go through the model."""
        keys = {row.index: _key(row) for row in rows}
        new = [row for row in rows if keys[row.index] not in self._known and keys[row.index] not in self._recent]
        with self.in_use(model):
            self._recent |= {keys[index]: value for index, value in score(new).items()}
        return {index: self._known[key] if key in self._known else self._recent[key] for index, key in keys.items()}

    @contextmanager
    def in_use(self, model: nn.Module) -> Iterator[None]:
        """Inside, the model computes what its reference does."""
        with self._in_place_of(model), _without_empty_adapters(model):
            yield

    def synchronize(self, world_size: int) -> None:
        """A row may go to another rank in the next epoch, and only rank 0 writes checkpoints."""
        ranks = [self._recent] * world_size
        if world_size > 1:
            torch.distributed.all_gather_object(ranks, self._recent)
        for recent in ranks:
            self._known |= recent
        self._recent = {}

    def state_dict(self) -> Checkpoint:
        return {
            "weights": dict(self._weights),
            "rows": torch.tensor(list(self._known), dtype=torch.int64, device="cpu"),
            "log_probs": torch.tensor(list(self._known.values()), dtype=torch.float32, device="cpu"),
            "arithmetic": self._arithmetic,
        }

    def load_state_dict(self, state: Checkpoint, *, resuming: bool) -> None:
        """Only a resume is sure to have the same base, in the same quantization."""
        with torch.inference_mode(False):
            self._weights = {name: tensor.clone() for name, tensor in state["weights"].items()}
        self._known, self._recent, self._has_moved = {}, {}, False
        if resuming:
            self._known = dict(zip(state["rows"].tolist(), state["log_probs"].tolist(), strict=True))
            self._arithmetic = state["arithmetic"]

    @contextmanager
    def _in_place_of(self, model: nn.Module) -> Iterator[None]:
        with torch.inference_mode(False):
            pairs = self._paired_with(model)
            trained = [parameter.data for parameter, _ in pairs]
            for parameter, first in pairs:
                parameter.data = first
        try:
            yield
        finally:
            with torch.inference_mode(False):
                for (parameter, _), values in zip(pairs, trained, strict=True):
                    parameter.data = values

    def _paired_with(self, model: nn.Module) -> list[tuple[nn.Parameter, Tensor]]:
        """Each trained parameter and its first values. One that is new, such as a token's row, has not changed yet."""
        pairs = []
        for path, parameter in model.named_parameters():
            first = self._weights.get(name := plain_path(path))
            if first is None and not parameter.requires_grad:
                continue
            if first is None or first.shape != parameter.shape:
                first = parameter
            if first is parameter or first.device != parameter.device:
                with torch.inference_mode(False):
                    first = self._weights[name] = first.detach().to(parameter.device, copy=True)
            pairs.append((parameter, first))
        return pairs


def _without_empty_adapters(model: nn.Module) -> ExitStack:
    """A run that began from the base has B matrices of zeros in its reference, whose products need not be made."""
    layers = [layer for layer in model.modules() if type(layer) is LoRALinear]
    disabled = ExitStack()
    if layers and not torch.stack([layer.lora_B.weight.any() for layer in layers]).any():
        for layer in layers:
            disabled.enter_context(layer.disabled())
    return disabled


def _key(row: Row) -> int:
    row = row.trimmed()
    digest = hashlib.blake2b(row.content.tobytes() + row.labels[1:].tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
