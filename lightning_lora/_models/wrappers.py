"""Text models that are published inside a multimodal wrapper, such as Qwen3.5 and Llama 4.

transformers can load some of them without the wrapper, and we train them so. Servers load the wrapper, where the same
layer has another path.
"""

from collections.abc import Iterable

import transformers
from torch import nn
from transformers import PreTrainedConfig

_WRAPPERS = ("model", "language_model", "text_model")


def published_class_name(config: PreTrainedConfig) -> str:
    """The auto class that loads the whole of the checkpoint, as servers do."""
    wrapper = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    text_model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    saved_bare = getattr(text_model, "__name__", None) in (config.architectures or ())
    if wrapper is None or wrapper is text_model or saved_bare:
        return "AutoModelForCausalLM"
    return "AutoModelForImageTextToText"


def unwrapped(path: str) -> str:
    """A layer's path from the decoder on, which is the same with and without a wrapper."""
    first, _, rest = path.partition(".")
    return unwrapped(rest) if rest and first in _WRAPPERS else path


def is_wrapped(path: str) -> bool:
    return any(part in _WRAPPERS[1:] for part in path.split("."))


def paths_in(model: nn.Module, paths: Iterable[str]) -> dict[str, str]:
    """What `model` calls each of the layers. One that it does not have keeps its path."""
    present = [path for path, _ in model.named_modules()]
    own = {unwrapped(path): path for path in present} | {path: path for path in present}
    return {path: own.get(path) or own.get(unwrapped(path), path) for path in paths}
