"""A checkpoint's description, as data ready for JSON. None stands for what its files do not say."""

import math
import re
from collections import Counter
from contextlib import suppress
from typing import TypeVar

from lightning_lora._inspect.checkpoint import Checkpoint
from lightning_lora._inspect.roles import (
    Role,
    assign_roles,
    find_stacks,
    hidden_size,
    in_tower,
    is_linear,
    main_stack,
    nf4_bytes,
    parameter_count,
)
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

_LORA = re.compile(r"\.lora_(embedding_)?A(\.|$)")
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
_EXPECTED = {int: "a whole number above 0", float: "a number", str: "text", bool: "true or false", dict: "an object"}
_Value = TypeVar("_Value")


def describe(checkpoint: Checkpoint) -> Json:
    tensors, notes = checkpoint.tensors, list[str]()
    roles = assign_roles(tensors, lambda: _is_tied(checkpoint, notes))
    counts = {name: parameter_count(tensor, roles[name]) for name, tensor in tensors.items()}
    linear = [name for name in tensors if not checkpoint.is_adapter and is_linear(name, tensors[name], roles[name])]
    total = sum(counts.values())
    in_nf4 = 2 * total + sum(nf4_bytes(counts[name]) - 2 * counts[name] for name in linear)
    memory = {"float32": 4 * total, "float16": 2 * total, "nf4": None if checkpoint.is_adapter else in_nf4}
    if packed := next((name for name, role in roles.items() if role == "packed"), None):
        notes.append(f"{packed} holds integers packed in a way that the header does not describe.")
    if not checkpoint.is_complete:
        notes.append("This is one shard of several, and only its tensors are counted. Give the folder for all.")
    return {
        "kind": "adapter" if checkpoint.is_adapter else "model",
        "model_type": _setting(checkpoint, str, "model_type", outer=True),
        "parameters": None if packed else total,
        **_dimensions(checkpoint, roles, notes),
        "targets": sorted({name.split(".")[-2] for name in linear if "." in name and not in_tower(name)}),
        **(_adapter(checkpoint, notes) if checkpoint.is_adapter else {}),
        "memory_bytes": dict.fromkeys(memory) if packed else memory,
        "stored_bytes": sum(tensor.size for tensor in tensors.values()),
        "files": sorted({tensor.file for tensor in tensors.values()}),
        "notes": notes,
        "tensors": [
            {"name": name, "dtype": tensors[name].dtype, "shape": list(tensors[name].shape), "role": roles[name]}
            for name in sorted(tensors, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
        ],
    }


def _is_tied(checkpoint: Checkpoint, notes: list[str]) -> bool:
    for outer in (True, False):
        if (tied := _setting(checkpoint, bool, "tie_word_embeddings", outer=outer)) is not None:
            return tied
    if (model_type := _setting(checkpoint, str, "model_type", outer=True)) is not None:
        import transformers  # slow, but nothing else knows each architecture's default

        with suppress(ValueError):
            return bool(getattr(transformers.AutoConfig.for_model(model_type), "tie_word_embeddings", False))
    notes.append("No config says whether the output head is tied to the embedding. Both are counted.")
    return False


def _dimensions(checkpoint: Checkpoint, roles: dict[str, Role], notes: list[str]) -> Json:
    stacks, stack = find_stacks(checkpoint.tensors), main_stack(checkpoint.tensors)
    numbers = stacks[stack] if stack else set()
    has_all_layers = checkpoint.is_adapter or (checkpoint.is_complete and numbers == set(range(len(numbers))))
    unpacked = {name: tensor for name, tensor in checkpoint.tensors.items() if roles[name] == "parameter"}
    seen = {"layers": len(numbers) if numbers and has_all_layers else None, "hidden_size": hidden_size(unpacked, stack)}
    found: Json = {}
    for key, aliases in (("layers", _DEPTH), ("hidden_size", _WIDTH)):
        stated = _setting(checkpoint, int, *aliases)
        if stated and seen[key] and stated != seen[key]:
            notes.append(f"The config gives {key} as {stated}, but the tensors suggest {seen[key]}.")
        found[key] = stated or seen[key]
    if numbers and checkpoint.is_complete and not has_all_layers:
        notes.append(f"The layers of {stack} are not numbered from 0 without a gap, so some may be missing.")
    return found | {"stacks": {path: len(stacks[path]) for path in sorted(stacks)}}


def _adapter(checkpoint: Checkpoint, notes: list[str]) -> Json:
    """The tensors say what is adapted, and at which rank: a config may give only a pattern."""
    matrices = {name: tensor for name, tensor in checkpoint.tensors.items() if _LORA.search(name) and tensor.shape}
    ranks = Counter(tensor.shape[0] for tensor in matrices.values())
    rank = _setting(checkpoint, int, "r")
    if ranks and set(ranks) != {rank or min(ranks)}:
        notes.append(f"The matrices have rank {', '.join(map(str, sorted(ranks)))}.")
    return {
        "base_model": _setting(checkpoint, str, "base_model_name_or_path") or None,
        "rank": rank if rank in ranks or not ranks else ranks.most_common(1)[0][0],
        "alpha": _setting(checkpoint, float, "lora_alpha"),
        "targets": sorted({_LORA.split(name)[0].rpartition(".")[2] for name in matrices}),
    }


def _setting(checkpoint: Checkpoint, kind: type[_Value], *keys: str, outer: bool = False) -> _Value | None:
    """The first of `keys` that is set: in the nested config of a text model if there is one, unless `outer`."""
    nested = None if outer else _setting(checkpoint, dict, "text_config", "llm_config", outer=True)
    config = nested or checkpoint.config
    for key in keys:
        value = config.get(key)
        if value is None:
            continue
        if kind is float:
            is_valid = type(value) in (int, float) and abs(value) < math.inf
        else:
            is_valid = type(value) is kind and (kind is not int or value > 0)
        if not is_valid:
            raise UserError(f'{checkpoint.config_label}: "{key}" must be {_EXPECTED[kind]}, not {value!r:.80}.')
        return value
    return None
