"""LoRA matrices in PEFT's folder format."""

import copy
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from lightning_lora._adapters.lora import LoRA, LoRALinear
from lightning_lora._export.peft_config import CONFIG_FILE, WEIGHTS_FILE, per_layer, read_config
from lightning_lora._export.peft_targets import named_config, target_modules, wrapper_of
from lightning_lora._export.rslora import as_trained, weights_metadata, without_rslora
from lightning_lora._models.structure import adapter_layers, plain_path
from lightning_lora._models.wrappers import paths_in
from lightning_lora._system.files import Place, is_url, local_copy, place, whole_folder
from lightning_lora.errors import MissingFileError, UserError

_PREFIX = "base_model.model."
_KEY = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_[AB]\.weight")


class Entry(NamedTuple):
    a: Tensor  # (rank, d_in)
    b: Tensor  # (d_out, rank), not multiplied by the scale
    alpha: float


class PeftAdapterBundle:
    """Collects LoRA matrices by layer path, and saves or loads them as a folder that stock PEFT reads."""

    def __init__(
        self,
        rank: int,
        alpha: float,
        base_model: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        rslora: bool = False,
        dropout: float = 0.0,
    ) -> None:
        LoRA(rank, alpha, dropout)
        self.rank, self.alpha, self.rslora, self.dropout = rank, alpha, rslora, dropout
        self.base_model = None if base_model is None else os.fspath(base_model)
        self.revision = revision
        self._entries: dict[str, Entry] = {}
        self._conv1d = False
        self._targets: list[str] | None = None  # where they are shorter than the paths

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, path: object) -> bool:
        return path in self._entries

    def __getitem__(self, path: str) -> Entry:
        return self._entries[path]

    def add(self, path: str, layer: Any) -> None:
        """Add a layer that `apply_lora` made, under its path in the base model."""
        if not isinstance(layer, LoRALinear):
            raise UserError(f"{path} is a {type(layer).__name__}, not a layer of apply_lora. Use add_raw(path, a, b).")
        self._add_layer(path, layer, self.rank)

    def add_raw(self, path: str, a: Any, b: Any) -> None:
        """Add A, of shape (rank, d_in), and B, of shape (d_out, rank) and not multiplied by the scale."""
        self._add(path, a, b, self.rank, self.alpha)

    def save(self, dir: str | os.PathLike[str]) -> Place:
        """Write both files, whole or not at all."""
        with whole_folder(dir) as scratch:
            (scratch / WEIGHTS_FILE).write_bytes(save(self._tensors(), metadata=weights_metadata(rslora=self.rslora)))
            (scratch / CONFIG_FILE).write_text(json.dumps(self._config(), indent=2) + "\n", encoding="utf-8")
        return place(dir) if is_url(dir) else Path(dir)

    @classmethod
    def load(cls, dir: str | os.PathLike[str]) -> "PeftAdapterBundle":
        """Read a LoRA adapter that we or stock PEFT saved. Anything in it beyond A and B matrices is refused."""
        folder = local_copy(dir)
        config = read_config(folder)
        tensors, metadata = _read_tensors(folder)
        ranks = {_KEY.sub(r"\1", key): len(a) for key, a in tensors.items() if ".lora_A." in key and a.ndim == 2}
        config = as_trained(config, ranks, metadata)
        bundle = cls(
            config["r"],
            config["lora_alpha"],
            config.get("base_model_name_or_path") or None,
            revision=config.get("revision"),
            rslora=bool(config.get("use_rslora")),
            dropout=config.get("lora_dropout") or 0.0,
        )
        bundle._conv1d = bool(config.get("fan_in_fan_out"))
        if strays := [key for key in tensors if not _KEY.fullmatch(key)]:
            raise UserError(f"{folder / WEIGHTS_FILE} holds {strays[0]}, which is not a LoRA A or B matrix.")
        for path in dict.fromkeys(_KEY.sub(r"\1", key) for key in tensors):
            a, b = (tensors.get(f"{_PREFIX}{path}.lora_{name}.weight") for name in "AB")
            if a is None or b is None:
                raise UserError(f"{folder / WEIGHTS_FILE} lacks lora_{'A' if a is None else 'B'} of {path}.")
            rank = per_layer(config.get("rank_pattern"), path, bundle.rank)
            bundle._add(path, a, b, rank, per_layer(config.get("alpha_pattern"), path, bundle.alpha))
        return bundle

    @classmethod
    def from_model(
        cls, model: nn.Module, base_model: str | None = None, *, revision: str | None = None
    ) -> "PeftAdapterBundle":
        """All the layers that `apply_lora` put into `model`, under the paths that they have in `base_model`."""
        layers = adapter_layers(model)
        if not layers:
            raise UserError(f"{type(model).__name__} has no LoRA layers.")
        settings = Counter((layer.rank, layer.alpha, layer.rslora, layer.dropout) for layer in layers.values())
        rank, alpha, rslora, dropout = settings.most_common(1)[0][0]
        bundle = cls(rank, alpha, base_model, revision=revision, rslora=rslora, dropout=dropout)
        wrapper = wrapper_of(model, named_config(base_model, revision))
        published = paths_in(wrapper, layers) if wrapper else {path: path for path in layers}
        for path, layer in layers.items():
            bundle._add_layer(published[path], layer, layer.rank)
        # Given the bare text model, PEFT would match short names and load no weight. Full paths make it fail instead.
        bundle._targets = None if wrapper else target_modules(model, list(bundle))
        return bundle

    def _under_paths_of(self, model: nn.Module) -> "PeftAdapterBundle":
        """The same matrices, for a model that has or lacks the multimodal wrapper that they were saved for."""
        moved, paths = copy.copy(self), paths_in(model, self)
        moved._entries, moved._targets = {paths[path]: entry for path, entry in self._entries.items()}, None
        return moved

    def _tensors(self) -> dict[str, Tensor]:
        return {
            f"{_PREFIX}{path}.lora_{name}.weight": matrix
            for path, entry in self._entries.items()
            for name, matrix in (("A", entry.a), ("B", entry.b))
        }

    def _add_layer(self, path: str, layer: LoRALinear, rank: int) -> None:
        alpha = layer.alpha if layer.rslora == self.rslora else layer.scale / LoRA(rank, 1, rslora=self.rslora).scale
        self._add(path, layer.lora_A.weight, layer.lora_B.weight, rank, alpha)
        self._conv1d |= layer.is_conv1d

    def _add(self, path: str, a: Any, b: Any, rank: int, alpha: float) -> None:
        path = plain_path(path).removeprefix(_PREFIX)
        a, b = whole_on_host(a), whole_on_host(b)
        LoRA(rank, alpha)
        if a.ndim != 2 or b.ndim != 2 or a.shape[0] != rank or b.shape[1] != rank or 0 in (a.numel(), b.numel()):
            raise UserError(
                f"{path}: with rank {rank}, A must have shape [{rank}, d_in] and B [d_out, {rank}], "
                f"not {list(a.shape)} and {list(b.shape)}."
            )
        if not (a.isfinite().all() and b.isfinite().all()):
            raise UserError(f"{path}: the adapter holds infinite or NaN weights.")
        if not path or path in self._entries:
            raise UserError(f"The layer path {path!r} is empty or already in the bundle.")
        self._entries[path], self._targets = Entry(a, b, alpha), None

    def _config(self) -> dict[str, Any]:
        entries = self._entries.items()
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base_model,
            "revision": self.revision,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            "lora_dropout": self.dropout,
            "use_rslora": self.rslora,
            "target_modules": self._targets or sorted(self._entries),
            "rank_pattern": {path: len(entry.a) for path, entry in entries if len(entry.a) != self.rank},
            "alpha_pattern": {path: entry.alpha for path, entry in entries if entry.alpha != self.alpha},
            "fan_in_fan_out": self._conv1d,
            "bias": "none",
            "inference_mode": True,
        }
        return without_rslora(config, {path: len(entry.a) for path, entry in entries})


def whole_on_host(values: Any) -> Tensor:
    """A contiguous fp32 copy. Every rank must call this together on a sharded tensor."""
    tensor = values.full_tensor() if hasattr(values, "full_tensor") else torch.as_tensor(values)
    return tensor.detach().to("cpu", torch.float32, copy=True).contiguous()


def _read_tensors(folder: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    file = folder / WEIGHTS_FILE
    if not file.is_file():
        pickled = " Its adapter_model.bin is a pickle, which is never opened." * (folder / "adapter_model.bin").exists()
        raise MissingFileError(f"{folder} has no {WEIGHTS_FILE}.{pickled}")
    try:
        with safe_open(file, "pt") as opened:
            return {key: opened.get_tensor(key) for key in opened.offset_keys()}, opened.metadata() or {}
    except SafetensorError as error:
        raise UserError(f"{file} is damaged or cut short: {error}") from error
