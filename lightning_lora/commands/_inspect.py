"""What a model or an adapter holds, from its headers."""

import os

from lightning_lora._inspect.checkpoint import read_checkpoint
from lightning_lora._inspect.describe import describe
from lightning_lora._system.types import Json


def inspect(source: str | os.PathLike[str], *, revision: str | None = None) -> Json:
    """Describe a safetensors file, a model's or an adapter's folder, or a hub id, without reading any weights.

    A checkpoint is described as its adapter. The result is ready for JSON, with None for whatever the files do not say.
    """
    found = source
    if isinstance(source, str | os.PathLike) and os.fspath(source).endswith(".ckpt"):
        from lightning_lora._export.from_checkpoint import adapter_folder  # it imports torch, which takes seconds

        found = adapter_folder(source)
    description = describe(read_checkpoint(found, revision))
    return {"source": os.fspath(source), **description}
