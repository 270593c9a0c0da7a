"""The cache folder. It holds tokens and facts of the user's data, so only its owner may read what is put there."""

import os
from pathlib import Path

from platformdirs.unix import Unix

PRIVATE_FOLDER = 0o700
PRIVATE_FILE = 0o600


def cache_root() -> Path:
    default = Unix("lightning-lora").user_cache_dir  # ~/.cache on every system, as documented
    return Path(os.environ.get("LIGHTNING_LORA_CACHE") or default).expanduser().absolute()


def make_cache_folder(name: str = "") -> Path:
    """The root, or a folder in it. One that exists keeps its permissions, since the user may have chosen it."""
    root = cache_root()
    root.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    (root / name).mkdir(PRIVATE_FOLDER, exist_ok=True)
    return root / name
