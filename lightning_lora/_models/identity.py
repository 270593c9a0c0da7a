"""Identifying every stored weight of a base. A file is read once: its digest is cached until the file changes."""

import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from lightning_lora._hub.source import ModelSource
from lightning_lora._inspect.checkpoint import PickleOnlyError, read_checkpoint
from lightning_lora._system.cache import cache_root, make_cache_folder
from lightning_lora._system.files import sha256, write_text

_DIGESTS = "weights"  # in the cache
THREADS = 8 if (os.cpu_count() or 1) >= 8 else 4
_VALUES_AT_ONCE = 2**22
_SETTLED_SECONDS = 2  # a file that is younger may change again without its times changing


def weights_digest(source: ModelSource) -> str | None:
    """The same for the same names and values, in any dtype and any shards. None for a pickle on the hub."""
    try:
        names = {tensor.file for tensor in read_checkpoint(source.name, source.commit()).tensors.values()}
        files = source.fetch_all(sorted(names))
    except PickleOnlyError:
        if not source.is_folder:
            return None
        files = sorted(Path(source.name).glob("pytorch_model*.bin"))
    return f"{sum(map(_file_sum, files)) % 2**128:032x}"


def tensor_digest(tensor: Tensor, name: str = "") -> bytes:
    """Floats count by their values. The tensor is read in parts, so that no large copy is made."""
    digest = hashlib.sha256(json.dumps([name, list(tensor.shape)]).encode())
    for part in tensor.detach().flatten().split(_VALUES_AT_ONCE):
        digest.update(_canonical(part.cpu()).contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


def _canonical(values: Tensor) -> Tensor:
    if values.dtype not in (torch.float32, torch.float16):
        return values
    wide = values.float()
    narrow = wide.bfloat16()
    return narrow if torch.equal(narrow.float(), wide) else wide


def _file_sum(file: Path) -> int:
    """The sum of its tensors' digests."""
    status = file.stat()
    state = [str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    name = hashlib.sha256(json.dumps(state).encode()).hexdigest()[:32]
    with suppress(OSError, ValueError):
        return int((cache_root() / _DIGESTS / name).read_text(encoding="ascii"), 16)
    is_settled = time.time() - max(status.st_mtime, status.st_ctime) > _SETTLED_SECONDS
    total = _read_sum(file) if file.suffix == ".safetensors" else int(sha256(file), 16)
    if is_settled:
        with suppress(OSError):
            write_text(make_cache_folder(_DIGESTS) / name, f"{total:x}")
    return total


def _read_sum(file: Path) -> int:
    def read(name: str) -> int:
        with safe_open(file, "pt") as opened:  # anew each time, so that no pages stay mapped
            return int.from_bytes(tensor_digest(opened.get_tensor(name), name))

    with safe_open(file, "pt") as opened:
        names = opened.offset_keys()
    with ThreadPoolExecutor(THREADS) as pool:
        return sum(pool.map(read, names))
