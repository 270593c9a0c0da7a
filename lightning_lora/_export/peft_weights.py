"""The keys of PEFT's `adapter_model.safetensors`, and sorting its tensors by what they are."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lightning_lora._adapters.base import Adapter
from lightning_lora._adapters.experts import ExpertLoRA, RouterLoRA
from lightning_lora._adapters.kinds import kind_in
from lightning_lora._adapters.targets import ends_with
from lightning_lora._adapters.tokens import ROWS
from lightning_lora._export import peft_config as peft
from lightning_lora._models.structure import leaf
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

Weights = dict[str, Tensor]

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")  # in the order in which PEFT wraps them, the first innermost
_WRAPPED = ("token_adapter.base_layer", "base_layer")
_COPIES = ("original_module", "modules_to_save")  # beside a saved module whose vocabulary was resized
_EXPERT_LAYOUT_SINCE = Version("0.19.1")


class Rows(NamedTuple):
    ids: list[int]
    values: Tensor  # (ids, hidden)


@dataclass
class SortedTensors:
    """Each by the path of its layer."""

    layers: dict[str, Weights] = field(default_factory=lambda: defaultdict(dict))
    kinds: dict[str, type[Adapter]] = field(default_factory=dict)
    modules: dict[str, Weights] = field(default_factory=lambda: defaultdict(dict))
    stored: dict[str, Weights] = field(default_factory=lambda: defaultdict(dict))
    tokens: dict[str, Rows] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)


def key_paths(adapters: Mapping[str, Adapter]) -> dict[str, str]:
    """The path under which PEFT keeps each layer's tensors. It wraps the experts once for each adapted parameter."""
    found = {path: path for path in adapters}
    for experts in {path.rpartition(".")[0] for path, adapter in adapters.items() if isinstance(adapter, ExpertLoRA)}:
        found |= _nested(experts, [name for name in _PROJECTIONS if f"{experts}.{name}" in adapters])
    return found


def layer_of(key_path: str, config: Json) -> tuple[str, type[Adapter]]:
    """The inverse of `key_paths`, with the kind of adapter."""
    module, targets = key_path.removesuffix(".base_layer"), config.get("target_parameters") or ()
    names = [name for name in (*_PROJECTIONS, "weight") if any(ends_with(f"{module}.{name}", one) for one in targets)]
    if "weight" in names:
        return key_path, RouterLoRA
    # A bare name such as down_proj is a parameter only of the experts.
    if leaf(module).endswith("experts"):
        for path, own in _nested(module, names).items():
            if own == key_path:
                return path, ExpertLoRA
    return key_path, kind_in(config)


def stored_key_path(path: str, *, has_lora: bool, has_rows: bool) -> str:
    return f"{path}.{_WRAPPED[0]}" if has_rows else f"{path}.{_WRAPPED[1]}" if has_lora else path


def read_weights(folder: Path, config: Json) -> SortedTensors:
    if not (file := folder / peft.WEIGHTS_FILE).is_file():
        raise peft.missing_weights_error(folder, has_pickle=(folder / peft.PICKLE_FILE).exists())
    try:
        with safe_open(file, "pt") as opened:
            tensors = {key: opened.get_tensor(key) for key in opened.offset_keys()}
            found = SortedTensors(metadata=opened.metadata() or {})
    except SafetensorError as error:
        raise UserError(f"{file} is damaged or truncated: {error}") from error
    for key, tensor in tensors.items():
        if not key.startswith(peft.KEY_PREFIX) or not _sort(found, key.removeprefix(peft.KEY_PREFIX), tensor, config):
            raise UserError(f"{file} holds {key}, which is not a tensor of a {kind_in(config).__name__} adapter.")
    for path, own in found.layers.items():
        if missing := [name for name in found.kinds[path].tensor_names if name not in own]:
            raise UserError(f"{file} lacks {missing[0]} of {path}.")
    if config.get("trainable_token_indices") and not found.tokens:
        raise UserError(f"{file} lacks the rows for its trainable_token_indices.")
    version = Version(str(config.get("peft_version") or _EXPERT_LAYOUT_SINCE).partition("@")[0])
    if ExpertLoRA in found.kinds.values() and version < _EXPERT_LAYOUT_SINCE:
        raise UserError(
            f"{folder} was saved by PEFT {version}, which laid out the experts' matrices differently. "
            "Merge it with that version, and use the merged model."
        )
    return found


def _nested(experts: str, names: list[str]) -> dict[str, str]:
    return {f"{experts}.{name}": experts + ".base_layer" * depth for depth, name in enumerate(reversed(names))}


def _sort(found: SortedTensors, key: str, tensor: Tensor, config: Json) -> bool:
    """False for a tensor that has no place."""
    if name := _ending(key, kind_in(config).tensor_names):
        path, found_kind = layer_of(key.removesuffix(f".{name}"), config)
        found.layers[path][name], found.kinds[path] = tensor, found_kind
        return True
    if _ending(key, [ROWS]):
        path, asked = key.removesuffix(f".{ROWS}"), config.get("trainable_token_indices")
        if isinstance(asked, dict):  # a tied head is not named, and has the ids of the embeddings
            asked = next((ids for name, ids in asked.items() if path.endswith(name)), next(iter(asked.values()), None))
        found.tokens[path] = Rows(list(asked or ()), tensor)
        return bool(asked)
    saved = list(config.get("modules_to_save") or ())
    is_outside_blocks = not any(part.isdigit() for part in key.split("."))
    if saved and config.get("ensure_weight_tying") and is_outside_blocks and "base_layer" not in key:
        saved.append(next(part for part in reversed(key.split(".")[:-1]) if part not in _COPIES))  # the tied head
    parents = [key[:end] for end, character in enumerate(key) if character == "."]
    if module := next((path for path in parents if any(ends_with(path, name) for name in saved)), None):
        if not (name := key.removeprefix(f"{module}.")).startswith(tuple(f"{copy}." for copy in _COPIES)):
            found.modules[module][name] = tensor
        return True
    path, _, name = key.rpartition(".")
    if wrapper := _ending(path, _WRAPPED):
        path = path.removesuffix(f".{wrapper}")
    if is_outside_blocks and "lora_" not in key and (name, tensor.ndim) in (("weight", 2), ("bias", 1)):
        found.stored[path][name] = tensor
        return True
    return False


def _ending(key: str, names: Iterable[str]) -> str | None:
    return next((name for name in names if key.endswith(f".{name}")), None)
