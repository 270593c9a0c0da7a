"""Remembering what a slow check found, so that the next run with the same facts starts sooner."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata

from lightning_lora._system.cache import cache_root, make_cache_folder
from lightning_lora._system.files import write_text

_FOLDER = "checks"  # in the cache. A file is named by a digest of the facts, and is empty if there was no fault
_PACKAGES = ("lightning-lora", "peft", "tokenizers", "torch", "transformers")


def remembered_fault(facts: object, find_fault: Callable[[], str | None]) -> str | None:
    """`facts` is JSON-ready, and has all that the check depends on but for the libraries' versions."""
    name = hashlib.sha256(json.dumps([_versions(), facts], sort_keys=True, default=str).encode()).hexdigest()[:32]
    with suppress(OSError, ValueError):
        return (cache_root() / _FOLDER / name).read_text(encoding="utf-8") or None
    fault = find_fault()
    with suppress(OSError):
        write_text(make_cache_folder(_FOLDER) / name, fault or "")
    return fault


@cache
def _versions() -> list[str]:
    return [found.version for name in _PACKAGES for found in metadata.distributions(name=name)]
