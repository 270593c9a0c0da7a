"""What a model's config says about how its checkpoint is quantized."""

import copy
import re

import yaml
from huggingface_hub import metadata_load
from transformers import PreTrainedConfig

from lightning_lora._hub.source import ModelSource
from lightning_lora._inspect.reader import read_json
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

CONFIG_KEYS = ("quantization_config", "compression_config")  # the second in early compressed-tensors checkpoints
_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


class UnreadableError(Exception):
    """Its text follows the model's name, and says why the checkpoint cannot be dequantized."""


def quantization_settings(config: PreTrainedConfig) -> Json:
    """Empty for an unquantized model."""
    for part in (config, config.get_text_config()):
        for key in CONFIG_KEYS:
            if found := getattr(part, key, None):
                return found if isinstance(found, dict) else found.to_dict()
    return {}


def stored_method(config: PreTrainedConfig) -> str | None:
    """transformers' name for the method. bitsandbytes' are nf4, fp4 and int8."""
    settings = quantization_settings(config)
    if not settings:
        return None
    if settings.get("load_in_4bit"):
        return str(settings.get("bnb_4bit_quant_type", "fp4"))
    if settings.get("load_in_8bit"):
        return "int8"
    method = settings.get("quant_method", "an unnamed method")
    return str(getattr(method, "value", method)).lower()


def stored_as_nf4(config: PreTrainedConfig) -> bool:
    return stored_method(config) == "nf4"


def with_quantization(config: PreTrainedConfig, settings: Json | None) -> PreTrainedConfig:
    """A copy with these settings in place of its own."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        for key in CONFIG_KEYS:
            vars(part).pop(key, None)
    if settings:
        config.quantization_config = settings
    return config


def refusal(source: ModelSource, cause: str) -> UserError:
    """Names the unquantized model, if the checkpoint's card or config does."""
    advice = "Give the unquantized model instead"
    if original := _original(source):
        advice += f". This one says that it was made from {original}"
    return UserError(f"{source.name} {cause}. {advice}.")


def _original(source: ModelSource) -> str | None:
    try:
        card = source.fetch("README.md")
        named = ((card and metadata_load(card)) or {}).get("base_model")
    except (UserError, OSError, ValueError, yaml.YAMLError):
        named = None
    named = named or read_json(source, "config.json").get("_name_or_path")
    if isinstance(named, list) and len(named) == 1:
        named = named[0]
    return named if isinstance(named, str) and _HUB_ID.fullmatch(named) and named != source.name else None


def dequantized_method(config: PreTrainedConfig) -> str | None:
    """How the base is stored, if training dequantizes it. NF4 stays as it is."""
    method = stored_method(config)
    return None if method == "nf4" else method
