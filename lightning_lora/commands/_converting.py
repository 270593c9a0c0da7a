"""llama.cpp's converter, joined to the merge that it starts from."""

from pathlib import Path

from lightning_lora._export.gguf.converter import Converter
from lightning_lora._export.saved import SavedModel
from lightning_lora.commands._merging import write_merged
from lightning_lora.commands._options import Opening

_SHARD_MB = 2000


def converter_for(script: Path, saved: SavedModel, opening: Opening) -> Converter:
    def merge(folder: Path, dtype: str) -> None:
        write_merged(saved.name, folder, opening, into="auto", dtype=dtype, shard_mb=_SHARD_MB, max_rounding=1)

    return Converter(script, saved, merge)
