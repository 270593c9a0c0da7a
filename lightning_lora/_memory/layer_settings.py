"""Sizes from a config in which they may differ from layer to layer, as in Gemma 4."""

from transformers import PreTrainedConfig


def layer_settings(config: PreTrainedConfig, name: str) -> list[int]:
    """One value for each layer, or one for all; none where the setting is absent."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    found = [getattr(layer, name, None) for layer in layers]
    return [value for some in found for value in (some if isinstance(some, list | tuple) else [some]) if value]
