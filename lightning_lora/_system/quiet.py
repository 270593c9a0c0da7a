"""Hiding other libraries' tips, and their advice on settings that we chose on purpose."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_LEVELS = {"lightning": logging.WARNING, "lightning.pytorch": logging.WARNING, "lightning.fabric": logging.WARNING}


@contextmanager
def quiet_libraries() -> Iterator[None]:
    import transformers
    from lightning.pytorch.utilities.warnings import PossibleUserWarning

    with ExitStack() as undo:
        for name, level in _LEVELS.items():
            logger = logging.getLogger(name)
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", message=".*LeafSpec|Total length of `list` across ranks is zero")
        if not (sys.stderr and sys.stderr.isatty()) and transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            undo.callback(transformers.logging.enable_progress_bar)
        yield
