"""Writing tensors as transformers' safetensors shards. huggingface_hub's splitting needs all of them up front."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> list[Path]:
    """Holds one shard in memory. A tensor larger than `shard_bytes` gets a shard of its own."""
    shard_keys: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    total_size = shard_size = 0

    def flush() -> None:
        try:
            save_file(shard, folder / f"part-{len(shard_keys)}", metadata={"format": "pt"})
        except SafetensorError as error:  # such as a full disk
            raise OSError(f"Cannot write the merged weights: {error}") from error
        shard_keys.append(list(shard))
        shard.clear()

    for key, tensor in tensors:
        if shard and shard_size + tensor.nbytes > shard_bytes:
            flush()
            shard_size = 0
        shard[key] = tensor.contiguous()
        shard_size += tensor.nbytes
        total_size += tensor.nbytes
    flush()

    count, names = len(shard_keys), ["model.safetensors"]
    if count > 1:
        names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        weight_map = {key: name for name, keys in zip(names, shard_keys, strict=True) for key in keys}
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    for number, name in enumerate(names):
        (folder / f"part-{number}").rename(folder / name)
        shutil.copymode(folder / "config.json", folder / name)  # safetensors makes files that only their owner can read
    return [folder / name for name in names]


def sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
