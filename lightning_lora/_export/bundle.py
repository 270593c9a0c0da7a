"""An adapter's weights in PEFT's folder format, and putting them into a model."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from lightning_lora._adapters.base import Adapter, AdapterLayer
from lightning_lora._adapters.inject import adapter_kind
from lightning_lora._adapters.lora import A, B, LoRA
from lightning_lora._adapters.targets import ends_with, is_within
from lightning_lora._export import peft_config as peft
from lightning_lora._export.whole_modules import Weights, whole_modules
from lightning_lora._models.structure import LINEAR_TYPES, adapter_layers, is_conv1d, paths_in, plain_path
from lightning_lora._models.tasks import CAUSAL_LM, stock_class, task_type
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
        LoRA(rank, alpha, dropout)  # checks the numbers
        self.rank, self.alpha, self.rslora, self.dropout = rank, alpha, rslora, dropout
        self.base_model = None if base_model is None else os.fspath(base_model)
        self.revision = revision
        self.layers: dict[str, LayerWeights] = {}
        self.modules: dict[str, Weights] = {}  # those saved whole, by their paths
        self.task_type: str | None = CAUSAL_LM
        self._model_class: type | None = None
        self._conv1d = False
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
    def load(cls, dir: str | os.PathLike[str]) -> "PeftAdapterBundle":
        """Read a LoRA adapter that we or stock PEFT saved. Anything beyond LoRA and `modules_to_save` is refused."""
        from lightning_lora._export.from_checkpoint import adapter_folder  # which builds on this class

        folder = local_copy(adapter_folder(dir))
        config = peft.read_config(folder)
        kind = adapter_kind(config)
        layers, modules, metadata = _read_weights(folder, kind, config.get("modules_to_save") or ())
        was_rslora = peft.RSLORA_MARK in metadata and not config.get("use_rslora")
        as_trained = peft.with_rslora if was_rslora else dict
        common = LoRA.from_peft(as_trained(config))
        base, dropout = config.get("base_model_name_or_path") or None, config.get("lora_dropout") or 0.0
        bundle = cls(common.rank, common.alpha, base, rslora=common.rslora, dropout=dropout)
        bundle.revision, bundle.task_type, bundle.modules = config.get("revision"), config.get("task_type"), modules
        bundle._conv1d = bool(config.get("fan_in_fan_out"))
        for path, tensors in layers.items():
            bundle._add(path, kind.from_peft(as_trained(peft.layer_config(config, path))), tensors)
        return bundle

    @classmethod
    def from_model(
        cls, model: nn.Module, base_model: str | None = None, *, revision: str | None = None
    ) -> "PeftAdapterBundle":
        """All the layers that `apply_lora` put into `model`, under the paths that they have in `base_model`."""
        if not (layers := adapter_layers(model)):
            raise UserError(f"{type(model).__name__} has no LoRA layers.")
        config = mode(layer.adapter for layer in layers.values()).peft_config()
        bundle = cls(config["r"], config["lora_alpha"], base_model, revision=revision)
        bundle.rslora, bundle.dropout = config["use_rslora"], config["lora_dropout"]
        wrapper = peft.wrapper_of(model, peft.cached_config(base_model, revision))
        modules = whole_modules(model, base_model, revision)
        if all(is_within(path, modules) for path in layers):
            holder = next(module for module in modules if is_within(next(iter(layers)), [module]))
            raise UserError(
                f"Every LoRA layer is inside {holder}, which is exported whole, and PEFT loads no adapter without LoRA "
                "layers. Add targets in the backbone. If it has only convolutions, wrap the model with PEFT instead."
            )
        published = paths_in(wrapper, [*layers, *modules]) if wrapper else {path: path for path in [*layers, *modules]}
        for path, layer in layers.items():
            if not is_within(path, modules):
                bundle._add_layer(published[path], layer, layer.adapter.peft_config()["r"])
        for path, weights in modules.items():
            _check_finite(path, weights)
            bundle.modules[published[path]] = weights
        bundle.task_type, bundle._model_class = task_type(model), stock_class(model)
        # Given the bare text model, PEFT would match short names and load no weight. Full paths make it fail instead.
        bundle._targets = None if wrapper else peft.target_modules(model, list(bundle))
        return bundle

    def peft_state_dict(self) -> dict[str, Tensor]:
        parts = {path: layer.tensors for path, layer in self.layers.items()} | self.modules
        return {f"{peft.KEY_PREFIX}{path}.{name}": t for path, tensors in parts.items() for name, t in tensors.items()}

    def peft_config(self) -> Json:
        own = {path: layer.adapter.peft_config() for path, layer in self.layers.items()}
        config = {
            "peft_type": "LORA",
            "task_type": self.task_type,
            "base_model_name_or_path": self.base_model,
            "revision": self.revision,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            "lora_dropout": self.dropout,
            "use_rslora": self.rslora,
            "target_modules": self._targets or sorted(self.layers),
            "rank_pattern": {path: own[path]["r"] for path in own if own[path]["r"] != self.rank},
            "alpha_pattern": {path: own[path]["lora_alpha"] for path in own if own[path]["lora_alpha"] != self.alpha},
            "fan_in_fan_out": self._conv1d,
            "bias": "none",
            "inference_mode": True,
        }
        if self.modules:
            config["modules_to_save"] = list(self.modules)
        if self.task_type is None and (cls := self._model_class) is not None:  # AutoPeftModel finds the class by this
            config["auto_mapping"] = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
        for path, layer in self.layers.items():
            config |= {flag: own[path][flag] for flag in layer.adapter.peft_flags}
        return peft.without_rslora(config, self.layers) if self.rslora else config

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


def layers_for(bundle: PeftAdapterBundle, model: nn.Module) -> dict[str, LayerWeights]:
    """The bundle's layers by their paths in `model`, which may have or lack the base's multimodal wrapper."""
    paths = paths_in(model, bundle)
    return {paths[path]: layer for path, layer in bundle.layers.items()}


def modules_for(bundle: PeftAdapterBundle, model: nn.Module) -> dict[str, Weights]:
    """The same for the modules that are saved whole. Raises UserError if one does not fit the model."""
    present, found = dict(model.named_modules()), {}
    for saved_path, path in paths_in(model, bundle.modules).items():
        found[path] = bundle.modules[saved_path]
        own = present[path].state_dict() if path in present else {}
        if {name: t.shape for name, t in own.items()} != {name: t.shape for name, t in found[path].items()}:
            raise UserError(
                f"The adapter does not fit this base: it holds all of {path}, with other weights or shapes."
            )
    return found


def saved_adapters(bundle: PeftAdapterBundle, model: nn.Module) -> dict[str, Adapter]:
    """The adapter of each layer, in the model's order. Raises UserError if one does not fit the model."""
    if not (saved := layers_for(bundle, model)):
        raise UserError("The adapter has no layers.")
    peft.refuse_other_tasks(bundle.task_type, "The adapter")
    modules_for(bundle, model)
    linear = {path: layer for path, layer in model.named_modules() if isinstance(layer, LINEAR_TYPES)}
    for path, (adapter, tensors) in saved.items():
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if path not in linear or adapter.shapes(linear[path]) != shapes:
            raise UserError(
                f"The adapter does not fit this base, which has no linear layer {path} for the shapes {shapes}. "
                f"The adapter was made for {bundle.base_model or 'a base that it does not name'}."
            )
    return {path: saved[path].adapter for path in linear if path in saved}


@torch.no_grad()
def install(bundle: PeftAdapterBundle, model: nn.Module) -> None:
    """Copy the weights into a model that has been given its `saved_adapters`, and its modules to train whole."""
    layers = adapter_layers(model)
    for path, saved in layers_for(bundle, model).items():
        for name, parameter in layers[plain_path(path)].tensors().items():
            parameter.copy_(saved.tensors[name])
    for path, weights in modules_for(bundle, model).items():
        model.get_submodule(path).load_state_dict(weights)


def gather_to_cpu(values: ArrayLike) -> Tensor:
    """A contiguous fp32 copy. On a sharded tensor, every rank must call this."""
    tensor = values.full_tensor() if hasattr(values, "full_tensor") else torch.as_tensor(values)
    return tensor.detach().to("cpu", torch.float32, copy=True).contiguous()


def _check_finite(path: str, tensors: Mapping[str, Tensor]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UserError(f"{path}: the adapter holds infinite or NaN weights.")


def _read_weights(
    folder: Path, kind: type[Adapter], modules_to_save: Sequence[str]
) -> tuple[dict[str, Weights], dict[str, Weights], dict[str, str]]:
    """The tensors of each layer and of each whole module by its path, and the file's metadata."""
    if not (file := folder / peft.WEIGHTS_FILE).is_file():
        raise peft.missing_weights_error(folder, has_pickle=(folder / peft.PICKLE_FILE).exists())
    try:
        with safe_open(file, "pt") as opened:
            stored = {key: opened.get_tensor(key) for key in opened.offset_keys()}
            metadata = opened.metadata() or {}
    except SafetensorError as error:
        raise UserError(f"{file} is damaged or truncated: {error}") from error
    layers: dict[str, Weights] = defaultdict(dict)
    modules: dict[str, Weights] = defaultdict(dict)
    for key, tensor in stored.items():
        inner = key.removeprefix(peft.KEY_PREFIX)
        name = next((name for name in kind.tensor_names if key.endswith(f".{name}")), None)
        parents = [inner[:end] for end, character in enumerate(inner) if character == "."]
        module = next((path for path in parents if any(ends_with(path, saved) for saved in modules_to_save)), None)
        if name and inner != key:
            layers[inner.removesuffix(f".{name}")][name] = tensor
        elif module and inner != key:
            modules[module][inner.removeprefix(f"{module}.")] = tensor
            _check_finite(module, {key: tensor})
        else:
            raise UserError(f"{file} holds {key}, which is not a tensor of a {kind.__name__} adapter.")
    for path, tensors in layers.items():
        if missing := [name for name in kind.tensor_names if name not in tensors]:
            raise UserError(f"{file} lacks {missing[0]} of {path}.")
    return layers, dict(modules), metadata
