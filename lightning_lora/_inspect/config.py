"""Checked values from a config's JSON, without transformers."""

from typing import Any

from lightning_lora._inspect.checkpoint import Checkpoint
from lightning_lora.errors import UserError

_KINDS = {int: "a whole number above 0", float: "a number", str: "text", bool: "true or false", dict: "an object"}


def setting(checkpoint: Checkpoint, kind: type, *keys: str) -> Any:
    """The first of `keys` that is set. Where the config nests a text model's, that one is read."""
    nested = _first(checkpoint.config, checkpoint.config_label, dict, ("text_config", "llm_config"))
    return _first(nested or checkpoint.config, checkpoint.config_label, kind, keys)


def outer_setting(checkpoint: Checkpoint, kind: type, key: str) -> Any:
    return _first(checkpoint.config, checkpoint.config_label, kind, (key,))


def ties_embeddings(checkpoint: Checkpoint) -> bool | None:
    """None where neither the config nor its architecture tells."""
    for read in (outer_setting, setting):
        if (tied := read(checkpoint, bool, "tie_word_embeddings")) is not None:
            return tied
    architecture = outer_setting(checkpoint, str, "model_type")
    if architecture is None:
        return None
    import transformers  # slow, but nothing else knows each architecture's default

    try:
        return bool(getattr(transformers.AutoConfig.for_model(architecture), "tie_word_embeddings", False))
    except ValueError:
        return None


def _first(config: dict[str, Any], label: str, kind: type, keys: tuple[str, ...]) -> Any:
    for key in keys:
        value = config.get(key)
        if value is None:
            continue
        if kind is float:
            is_sound = type(value) in (int, float) and abs(value) < float("inf")
        else:
            is_sound = (kind is not int or (isinstance(value, int) and value > 0)) and type(value) is kind
        if not is_sound:
            raise UserError(f'{label}: "{key}" must be {_KINDS[kind]}, not {value!r:.80}.')
        return value
    return None
