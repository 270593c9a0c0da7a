"""Finding the safetensors files of a model or an adapter, and reading their headers and its config."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath

from lightning_lora._hub.files import ModelFiles
from lightning_lora._hub.snapshot import UnavailableError
from lightning_lora._inspect.reader import IS_PICKLE, StoredTensor, read_header, read_json
from lightning_lora._system.types import Json
from lightning_lora.errors import MissingFileError, UserError

_MODEL, _ADAPTER, _INDEX = "model.safetensors", "adapter_model.safetensors", ".safetensors.index.json"
_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.safetensors")
_PICKLES = re.compile(r"(?!training_args|optimizer|scheduler|rng_state).*\.(bin|pt|pth|ckpt|pkl)")


class PickleOnlyError(UserError):
    """The weights are stored only as pickles, which are never opened."""


@dataclass(frozen=True)
class StoredWeights:
    tensors: dict[str, StoredTensor]
    config: Json  # empty where there is none
    config_label: str
    is_adapter: bool
    is_complete: bool  # false for one shard of several


def read_checkpoint(source: str | os.PathLike[str], revision: str | None = None) -> StoredWeights:
    """`source` is a safetensors file, an index of shards, a folder or a hub id."""
    folder, file = _locate(source, revision)
    files = [file] if file else _weight_files(folder)
    tensors = _read_indexed(folder, files[0]) if files[0].endswith(_INDEX) else _read_all(folder, files)
    if not tensors:
        raise UserError(f"{folder.label(files[0])} holds no tensors.")
    is_adapter = files == [_ADAPTER] or all(".lora_" in name for name in tensors)
    config_file = "adapter_config.json" if is_adapter else "config.json"
    # A file of another name may only happen to lie beside a config.
    has_usual_name = not file or file.startswith(("model.", "model-", "adapter_model."))
    config = read_json(folder, config_file) if has_usual_name and config_file in folder.listing() else {}
    shard = _SHARD.fullmatch(file or "")
    is_complete = not shard or int(shard[3]) == 1
    return StoredWeights(tensors, config, folder.label(config_file), is_adapter, is_complete)


def _locate(source: str | os.PathLike[str], revision: str | None) -> tuple[ModelFiles, str | None]:
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"Give a file, a folder or a hub id, not a {type(source).__name__}.")
    name = os.path.expanduser(source)
    if os.path.isdir(name):
        return ModelFiles(name), None
    if os.path.lexists(name):
        return ModelFiles(str(Path(name).parent)), Path(name).name
    is_id = isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)
    if not is_id or name.endswith((".safetensors", ".json", ".bin")):
        raise MissingFileError(f"There is no file or folder {name!r}.")
    model = ModelFiles(name, revision)
    has_weights = any(file.endswith((".safetensors", ".bin")) for file in model.listing())
    if model.snapshot.unlisted_folder and not has_weights:
        raise UnavailableError(f"The hub cannot be reached, and the weights of {name} are not in the cache.")
    return model, None


def _weight_files(folder: ModelFiles) -> list[str]:
    """In the order that transformers looks for them."""
    listing = folder.listing()
    for file in (_MODEL, f"model{_INDEX}", _ADAPTER):
        if file in listing:
            return [file]
    found = [file for file in listing if file.endswith(_INDEX) and "/" not in file]
    found = found or [file for file in listing if file.endswith(".safetensors") and "/" not in file]
    if not found:
        if pickle := next(filter(_PICKLES.fullmatch, listing), None):
            raise PickleOnlyError(f"{folder.name} has no safetensors file. Its {pickle} {IS_PICKLE}.")
        hint = f" For the adapter of this run, give {folder.label('adapter')}." if "adapter" in listing else ""
        raise MissingFileError(f"{folder.name} has no {_MODEL}, nor any other safetensors file.{hint}")
    if shard := _SHARD.fullmatch(found[0]):
        shards = [f"{shard[1]}-{number:05}-of-{shard[3]}.safetensors" for number in range(1, int(shard[3]) + 1)]
        if set(found) <= set(shards):
            _refuse_missing(folder, shards)
            return shards
    if len(found) > 1:
        raise UserError(f"{folder.name} holds several checkpoints, such as {found[0]} and {found[-1]}. Give one file.")
    return found


def _read_indexed(folder: ModelFiles, index: str) -> dict[str, StoredTensor]:
    weight_map = read_json(folder, index).get("weight_map")
    label = folder.label(index)
    if not isinstance(weight_map, dict) or {type(file) for file in weight_map.values()} != {str}:
        raise UserError(f'{label} must have a "weight_map" from the names of tensors to those of files.')
    shards = sorted(set(weight_map.values()))
    for shard in shards:
        path = PureWindowsPath(shard)  # which knows both kinds of separator
        if path.anchor or ".." in path.parts or not path.parts or not shard.isprintable():
            raise UserError(f"{label} points to {shard[:200]!r}, which is not a file inside its folder.")
    _refuse_missing(folder, [shard for shard in shards if "/" not in shard])
    tensors = _read_all(folder, shards)
    if lost := next((name for name in weight_map if name not in tensors), None):
        raise UserError(f"{label} puts {lost[:200]!r} in {weight_map[lost]}, which does not hold it.")
    return tensors


def _refuse_missing(folder: ModelFiles, shards: list[str]) -> None:
    if missing := sorted(set(shards) - set(folder.listing())):
        raise MissingFileError(
            f"{folder.name} is missing {len(missing)} of its {len(shards)} shards: "
            f"{', '.join(missing[:3])}{', ...' if len(missing) > 3 else ''}. Download or copy it again."
        )


def _read_all(folder: ModelFiles, files: list[str]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    with ThreadPoolExecutor(8) as pool:  # on the hub, each header is a round trip
        for header in pool.map(partial(read_header, folder), files):
            for name, tensor in header.items():
                if (first := tensors.setdefault(name, tensor)) is not tensor:
                    raise UserError(f"{folder.name} holds {name[:200]!r} twice: in {first.file} and {tensor.file}.")
    return tensors
