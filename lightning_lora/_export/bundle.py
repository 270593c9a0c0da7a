"""An adapter's weights in PEFT's folder format, and putting them into a model."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import mode
from typing import NamedTuple, Self

import torch
from numpy.typing import ArrayLike
from safetensors.torch import save
from torch import Tensor, nn

from lightning_lora._adapters.base import Adapter, AdapterLayer
from lightning_lora._adapters.lora import A, B, LoRA
from lightning_lora._adapters.stored_weights import stored_weights
from lightning_lora._adapters.targets import is_within
from lightning_lora._adapters.tokens import ROWS, rows_in_use, token_rows
from lightning_lora._export import peft_config as peft
from lightning_lora._export.peft_weights import Rows, Weights, key_paths, read_weights, stored_key_path
from lightning_lora._export.whole_modules import whole_modules
from lightning_lora._hub.source import cached_config
from lightning_lora._models.structure import adapter_layers, is_conv1d, paths_in, plain_path
from lightning_lora._models.tasks import CAUSAL_LM, stock_class, task_type
from lightning_lora._models.vocabulary import vocabulary_layers
from lightning_lora._system.files import AnyPath, atomic_folder, is_url, local_copy, to_path, write_json
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError


class LayerWeights(NamedTuple):
    adapter: Adapter
    tensors: dict[str, Tensor]  # in fp32 on the CPU


class LoRAMatrices(NamedTuple):
    a: Tensor  # (rank, d_in)
    b: Tensor  # (d_out, rank), not multiplied by the scale
    alpha: float


class Bundle:
    """An adapter's weights and settings, apart from any model."""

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
        LoRA(rank, alpha, dropout)  # checks the numbers
        self.rank, self.alpha, self.rslora, self.dropout = rank, alpha, rslora, dropout
        self.base_model = None if base_model is None else os.fspath(base_model)
        self.revision = revision
        self.layers: dict[str, LayerWeights] = {}
        self.modules: dict[str, Weights] = {}  # those saved whole, by their paths
        self.tokens: dict[str, Rows] = {}  # the trained rows of the embeddings and the head
        self.stored: dict[str, Weights] = {}  # frozen embeddings or a frozen head, in place of the base's
        self.task_type: str | None = CAUSAL_LM
        self._model_class: type | None = None
        self._conv1d = False
        self._with_rows: set[str] = set()  # the stored layers that PEFT wraps for token rows, a tied head among them
        self._targets: list[str] | None = None  # short names, where they select the same layers

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[str]:
        return iter(self.layers)

    def __contains__(self, path: object) -> bool:
        return path in self.layers

    def __getitem__(self, path: str) -> LoRAMatrices:
        adapter, tensors = self.layers[path]
        return LoRAMatrices(tensors[A], tensors[B], adapter.peft_config()["lora_alpha"])

    def add(self, path: str, layer: nn.Module) -> None:
        """Add a layer that `apply_lora` made, under its path in the base model."""
        if not isinstance(layer, AdapterLayer):
            raise UserError(f"{path} is a {type(layer).__name__}, not a layer of apply_lora. Use add_raw(path, a, b).")
        self._add_layer(path, layer, self.rank)

    def add_raw(self, path: str, a: ArrayLike, b: ArrayLike) -> None:
        """Add A, of shape (rank, d_in), and B, of shape (d_out, rank) and not multiplied by the scale."""
        self._add(path, LoRA(self.rank, self.alpha, rslora=self.rslora), {A: a, B: b})

    def save(self, dir: str | os.PathLike[str]) -> AnyPath:
        """Write both files, whole or not at all."""
        with atomic_folder(dir) as scratch:
            weights = save(self.peft_state_dict(), peft.weights_metadata(rslora=self.rslora))
            (scratch / peft.WEIGHTS_FILE).write_bytes(weights)
            write_json(scratch / peft.CONFIG_FILE, self.peft_config())
        return to_path(dir) if is_url(dir) else Path(dir)

    @classmethod
    def load(cls, dir: str | os.PathLike[str]) -> Self:
        """Read an adapter that we or stock PEFT saved. A setting that would not be honoured is refused."""
        folder = local_copy(dir)
        config = peft.read_config(folder)
        found = read_weights(folder, config)
        was_rslora = peft.RSLORA_MARK in found.metadata and not config.get("use_rslora")
        as_trained = peft.with_rslora if was_rslora else dict
        common = LoRA.from_peft(as_trained(config))
        base, dropout = config.get("base_model_name_or_path") or None, config.get("lora_dropout") or 0.0
        bundle = cls(common.rank, common.alpha, base, rslora=common.rslora, dropout=dropout)
        bundle.revision, bundle.task_type = config.get("revision"), config.get("task_type")
        bundle._conv1d = bool(config.get("fan_in_fan_out"))
        for path, tensors in found.layers.items():
            kind = found.kinds[path]
            name = kind.from_peft(config).parameter_name(path) or path
            bundle._add(path, kind.from_peft(as_trained(peft.layer_config(config, name))), tensors)
        bundle.modules, bundle.stored, bundle.tokens = dict(found.modules), dict(found.stored), found.tokens
        bundle._check_other_parts()
        return bundle

    @classmethod
    def from_model(cls, model: nn.Module, base_model: str | None = None, *, revision: str | None = None) -> Self:
        """All the layers that `apply_lora` put into `model`, under the paths that they have in `base_model`."""
        if not (layers := adapter_layers(model)):
            raise UserError(f"{type(model).__name__} has no LoRA layers.")
        config = mode(layer.adapter for layer in layers.values()).peft_config()
        bundle = cls(config["r"], config["lora_alpha"], base_model, revision=revision)
        bundle.rslora, bundle.dropout = config["use_rslora"], config["lora_dropout"]
        wrapper = peft.wrapper_of(model, cached_config(base_model, revision))
        modules = whole_modules(model, base_model, revision)
        if all(is_within(path, modules) for path in layers):
            holder = next(module for module in modules if is_within(next(iter(layers)), [module]))
            raise UserError(
                f"Every LoRA layer is inside {holder}, which is exported whole, and PEFT loads no adapter without LoRA "
                "layers. Add targets in the backbone. If it has only convolutions, wrap the model with PEFT instead."
            )
        paths = [*layers, *modules, *vocabulary_layers(model)]
        published = paths_in(wrapper, paths) if wrapper else {path: path for path in paths}
        for path, layer in layers.items():
            if not is_within(path, modules):
                bundle._add_layer(published[path], layer, layer.adapter.peft_config()["r"])
        bundle.modules = {published[path]: weights for path, weights in modules.items()}
        for path, rows in token_rows(model).items():
            bundle.tokens[published[path]] = Rows(rows.ids, gather_to_cpu(rows.values))
        bundle._with_rows = {published[path] for path, layer in vocabulary_layers(model).items() if rows_in_use(layer)}
        for path, own in stored_weights(model).items():
            bundle.stored[published[path]] = {
                name: tensor.detach().to("cpu", copy=True) for name, tensor in own.items()
            }
        bundle._check_other_parts()
        bundle.task_type, bundle._model_class = task_type(model), stock_class(model)
        # Given the bare text model, PEFT would match short names and load no weight. Full paths make it fail instead.
        bundle._targets = None if wrapper else peft.target_modules(model, bundle._module_paths)
        return bundle

    def peft_state_dict(self) -> dict[str, Tensor]:
        places = key_paths({path: layer.adapter for path, layer in self.layers.items()})
        parts = {places[path]: layer.tensors for path, layer in self.layers.items()} | self.modules
        for path, weights in self.stored.items():
            parts[
                stored_key_path(
                    path, has_lora=path in self.layers, has_rows=path in self._with_rows or path in self.tokens
                )
            ] = weights
        parts |= {path: {ROWS: rows.values} for path, rows in self.tokens.items()}
        return {f"{peft.KEY_PREFIX}{path}.{name}": t for path, tensors in parts.items() for name, t in tensors.items()}

    def peft_config(self) -> Json:
        adapters = {layer.adapter.parameter_name(path) or path: layer.adapter for path, layer in self.layers.items()}
        own = {name: adapter.peft_config() for name, adapter in adapters.items()}
        config = {
            "peft_type": "LORA",
            "task_type": self.task_type,
            "base_model_name_or_path": self.base_model,
            "revision": self.revision,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            "lora_dropout": self.dropout,
            "use_rslora": self.rslora,
            "target_modules": self._targets or sorted(self._module_paths),
            "rank_pattern": {path: own[path]["r"] for path in own if own[path]["r"] != self.rank},
            "alpha_pattern": {path: own[path]["lora_alpha"] for path in own if own[path]["lora_alpha"] != self.alpha},
            "fan_in_fan_out": self._conv1d,
            "bias": "none",
            "inference_mode": True,
        }
        if self.modules:
            config["modules_to_save"] = list(self.modules)
        if parameters := adapters.keys() - set(self._module_paths):
            config["target_parameters"] = sorted(parameters)
        if self.tokens:
            config["trainable_token_indices"] = {path: rows.ids for path, rows in self.tokens.items()}
        if self.task_type is None and (cls := self._model_class) is not None:  # AutoPeftModel finds the class by this
            config["auto_mapping"] = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
        for name, adapter in adapters.items():
            config |= {flag: own[name][flag] for flag in adapter.peft_flags}
        return peft.without_rslora(config, adapters) if self.rslora else config

    @property
    def other_parts(self) -> dict[str, Weights]:
        """All that is no LoRA layer, by path."""
        rows = {
            f"{path}.{ROWS}": {"ids": torch.tensor(ids), "values": values}
            for path, (ids, values) in self.tokens.items()
        }
        return self.modules | self.stored | rows

    @property
    def _module_paths(self) -> list[str]:
        return [path for path, layer in self.layers.items() if layer.adapter.parameter_name(path) is None]

    def _check_other_parts(self) -> None:
        for path, weights in (self.modules | self.stored).items():
            _check_finite(path, weights)
        for path, (ids, values) in self.tokens.items():
            _check_finite(path, {ROWS: values})
            are_ids = all(type(token) is int and token >= 0 for token in ids) and len(set(ids)) == len(ids)
            if not are_ids or values.ndim != 2 or len(values) != len(ids):
                raise UserError(f"{path}: its {len(values)} token rows do not go with trainable_token_indices.")

    def _add_layer(self, path: str, layer: AdapterLayer, rank: int) -> None:
        config = layer.adapter.peft_config()
        if config["use_rslora"] != self.rslora:  # another alpha keeps the layer's scale
            config["lora_alpha"] = LoRA.from_peft(config).scale / LoRA(rank, 1, rslora=self.rslora).scale
        adapter = layer.adapter.from_peft(config | {"r": rank, "use_rslora": self.rslora})
        self._add(path, adapter, layer.tensors())
        self._conv1d |= is_conv1d(layer.base_layer)

    def _add(self, path: str, adapter: Adapter, values: Mapping[str, ArrayLike]) -> None:
        path = plain_path(path).removeprefix(peft.KEY_PREFIX)
        tensors = {name: gather_to_cpu(values[name]) for name in adapter.tensor_names}
        if error := adapter.shape_error(tensors):
            raise UserError(f"{path}: {error}.")
        _check_finite(path, tensors)
        if not path or path in self.layers:
            raise UserError(f"The layer path {path!r} is empty or already in the bundle.")
        self.layers[path] = LayerWeights(adapter, tensors)
        self._targets = None


def gather_to_cpu(values: ArrayLike) -> Tensor:
    """A contiguous fp32 copy. On a sharded tensor, every rank must call this."""
    tensor = values.full_tensor() if hasattr(values, "full_tensor") else torch.as_tensor(values)
    return tensor.detach().to("cpu", torch.float32, copy=True).contiguous()


def _check_finite(path: str, tensors: Mapping[str, Tensor]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UserError(f"{path}: the adapter holds infinite or NaN weights.")
