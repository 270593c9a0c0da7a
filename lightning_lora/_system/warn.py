"""The library's logger, for code that must not wait for Lightning or transformers to import."""

import logging

from lightning_lora.errors import escape_controls


def warn(message: str) -> None:
    """On any rank."""
    logging.getLogger("lightning_lora").warning(escape_controls(message))
