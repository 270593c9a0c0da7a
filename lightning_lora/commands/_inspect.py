"""What a model or an adapter holds, from its headers."""

import os

from lightning_lora._inspect.checkpoint import read_checkpoint
from lightning_lora._inspect.describe import describe
from lightning_lora._system.types import Json


def inspect(source: str | os.PathLike[str], *, revision: str | None = None) -> Json:
    """Describe a safetensors file, a model's or an adapter's folder, or a hub id, without reading any weights.

    The result is ready for JSON, with None for whatever the files do not say.
    """
    description = describe(read_checkpoint(source, revision))
    return {"source": os.fspath(source), **description}
