"""What a model or an adapter holds, from its headers."""

import os
from pathlib import Path

from lightning_lora._system.types import Json


def inspect(source: str | os.PathLike[str], *, revision: str | None = None) -> Json:
    """Describe a safetensors file, a model's or an adapter's folder, or a hub id, without reading any weights.

    A .ckpt file or a run is described as its adapter. The result is ready for JSON; unknown values are None.

    Args:
        source: A safetensors or .ckpt file, a folder or a hub id.
        revision: A branch, tag or commit on the hub.
    """
    from lightning_lora._inspect.checkpoint import read_checkpoint
    from lightning_lora._inspect.describe import describe

    found = source
    if isinstance(source, str | os.PathLike) and _is_run(Path(source).expanduser()):
        found = Path(source).expanduser() / "adapter"
    elif isinstance(source, str | os.PathLike) and os.fspath(source).endswith(".ckpt"):
        from lightning_lora._export.from_checkpoint import adapter_folder  # it imports torch, which takes seconds

        found = adapter_folder(source)
    description = describe(read_checkpoint(found, revision))
    return {"source": os.fspath(source), **description}


def _is_run(folder: Path) -> bool:
    return (folder / "config.yaml").is_file() and (folder / "adapter").is_dir()
