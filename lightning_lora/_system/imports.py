"""Importing what a user has named."""

import os
import pkgutil
import re
import sys
from importlib.util import find_spec

from lightning_lora.errors import UserError


def import_object(path: str, what: str) -> object:
    """`path` is module.name. The module may be a file in the working directory, as with `python -m`."""
    try:
        if find_spec(re.split("[.:]", path)[0]) is None and os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {what} {path}: {error}. Its module must be installed, on PYTHONPATH, "
            "or in the working directory."
        ) from error
