"""The folder of finished stores. One process builds each, while the others wait for it."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

from lightning_lora._system.files import atomic_folder
from lightning_lora.data._tokens.store import Store
from lightning_lora.errors import UserError

_KEEP_SECONDS = 30 * 24 * 3600


def cache_folder() -> Path:
    if given := os.environ.get("LIGHTNING_LORA_CACHE"):
        return Path(given).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "lightning-lora"


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def cached_store(key: Any, build: Callable[[Path], None]) -> Store:
    root = cache_folder()
    folder = root / f"tokens-{digest_of([key, _code_digest()])[:32]}"
    try:
        if not Store(folder).is_whole():
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                if not Store(folder).is_whole():
                    shutil.rmtree(folder, ignore_errors=True)
                    _remove_unused(root)
                    with atomic_folder(folder) as scratch:
                        build(scratch)
    except UserError:
        raise
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {root}: {error.strerror or error}. "
            "Set LIGHTNING_LORA_CACHE to another folder."
        ) from error
    with suppress(OSError):
        os.utime(folder)
    return Store(folder)


@cache
def _code_digest() -> str:
    """Other code may give other tokens."""
    package = Path(__file__).parents[2]
    code = b"".join(path.read_bytes() for part in ("data", "_chat") for path in sorted((package / part).rglob("*.py")))
    return hashlib.sha256(code + metadata.version("transformers").encode()).hexdigest()


def _remove_unused(root: Path) -> None:
    for folder in [*root.glob(f"tokens-{'?' * 32}"), *root.glob(f".tokens-{'?' * 32}.partial-*")]:
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _KEEP_SECONDS:
                shutil.rmtree(folder)
                Path(f"{folder}.lock").unlink(missing_ok=True)
