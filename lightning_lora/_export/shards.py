"""Writing a model's weights as safetensors shards."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from lightning_lora._system.files import write_json


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> list[Path]:
    """Holds one shard in memory, where huggingface_hub's splitting needs every tensor up front."""
    shard_of: dict[str, int] = {}
    shard: dict[str, Tensor] = {}
    sizes = [0]  # of each shard

    def save() -> None:
        try:
            save_file(shard, folder / f"part-{len(sizes) - 1}", metadata={"format": "pt"})
        except SafetensorError as error:  # such as a full disk
            raise OSError(f"Cannot write the merged weights: {error}") from error
        shard.clear()

    for key, tensor in tensors:
        if shard and sizes[-1] + tensor.nbytes > shard_bytes:
            save()
            sizes.append(0)
        shard[key], shard_of[key] = tensor.contiguous(), len(sizes) - 1
        sizes[-1] += tensor.nbytes
    save()

    names = ["model.safetensors"]
    if len(sizes) > 1:
        names = [f"model-{number:05}-of-{len(sizes):05}.safetensors" for number in range(1, len(sizes) + 1)]
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": {key: names[n] for key, n in shard_of.items()}}
        write_json(folder / "model.safetensors.index.json", index)
    for number, name in enumerate(names):
        (folder / f"part-{number}").rename(folder / name)
        shutil.copymode(folder / "config.json", folder / name)  # safetensors makes files that only their owner can read
    return [folder / name for name in names]
