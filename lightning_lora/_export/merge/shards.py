"""Writing a model's tensors as transformers' safetensors shards, with one shard in memory."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> list[Path]:
    """A tensor larger than `shard_bytes` gets a shard of its own."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = filled = 0

    def flush() -> None:
        try:
            save_file(held, folder / f"part-{len(shards)}", metadata={"format": "pt"})
        except SafetensorError as error:  # such as a full disk
            raise OSError(f"Cannot write the merged weights: {error}") from error
        shards.append(list(held))
        held.clear()

    for key, tensor in tensors:
        if held and filled + tensor.nbytes > shard_bytes:
            flush()
            filled = 0
        held[key] = tensor.contiguous()
        total, filled = total + tensor.nbytes, filled + tensor.nbytes
    flush()

    count = len(shards)
    names = [
        f"model-{n:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors" for n in range(1, count + 1)
    ]
    for number, name in enumerate(names):
        (folder / f"part-{number}").rename(folder / name)
        shutil.copymode(folder / "config.json", folder / name)  # safetensors makes files that only their owner can read
    if count > 1:
        places = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    return [folder / name for name in names]


def digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
