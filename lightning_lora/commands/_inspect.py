"""What a model or an adapter holds, from its headers."""

import os
from typing import Any

from lightning_lora._inspect.checkpoint import read_checkpoint
from lightning_lora._inspect.describe import describe


def inspect(source: str | os.PathLike[str], *, revision: str | None = None) -> dict[str, Any]:
    """Describe a safetensors file, a model's or an adapter's folder, or a hub id, without reading any weights.

    The result is ready for JSON, with None for whatever the files do not tell.
    """
    checkpoint = read_checkpoint(source, revision)
    return {"source": os.fspath(source), **describe(checkpoint)}
