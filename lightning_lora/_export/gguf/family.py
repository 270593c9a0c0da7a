"""What describes an architecture to llama.cpp. The descriptions are in `families.py`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gguf import MODEL_ARCH, MODEL_ARCH_NAMES
from torch import Tensor
from transformers import PreTrainedConfig

from lightning_lora._export.gguf.file import Value
from lightning_lora._system.spelling import setting
from lightning_lora.errors import UserError

Setting = str | Callable[[PreTrainedConfig], Value | None]  # a name in the config, or a function of the config
Change = Callable[[Tensor, PreTrainedConfig], Tensor]


class UnsupportedError(UserError):
    """A model that no table here describes."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(
            f"This model cannot be written as GGUF here: {reason}. llama.cpp's own converter may know it. "
            f"Clone github.com/ggml-org/llama.cpp, and give that folder with {setting('converter')}."
        )


@dataclass(frozen=True)
class Family:
    """`names`, `changes` and `input_changes` go by regular expressions that are searched in a parameter's name."""

    arch: MODEL_ARCH
    assumed: Mapping[str, object]  # config values that llama.cpp has built in
    rope_types: tuple[str, ...] = ("linear", "yarn")  # besides plain RoPE
    keys: Mapping[str, Setting] = field(default_factory=dict)  # llama.cpp's further settings
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # that gguf lacks; two for a gate and an up
    changes: Mapping[str, Change] = field(default_factory=dict)  # of a linear layer, they only move its outputs
    input_changes: Mapping[str, Change] = field(default_factory=dict)  # they move a linear layer's inputs
    without_lora: tuple[str, ...] = ()  # the layers whose adapter llama.cpp loads and never applies
    has_free_head_size: bool = True  # or else the heads together must be as wide as the hidden state
    has_partial_rope: bool = False
    is_exact: bool = True  # or else llama.cpp approximates some function, even in f32

    @property
    def name(self) -> str:
        return MODEL_ARCH_NAMES[self.arch]


def layer_config(config: PreTrainedConfig, layer: int) -> PreTrainedConfig:
    """Gemma 4's heads differ by layer."""
    return config.per_layer_config[layer] if getattr(config, "is_heterogeneous", False) else config


def head_size(config: PreTrainedConfig, layer: int = -1) -> int:
    own = layer_config(config, layer % config.num_hidden_layers)
    return getattr(own, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rotated_size(config: PreTrainedConfig) -> int:
    """Of a head, where the model rotates only a part of it."""
    return int(head_size(config) * config.rope_parameters.get("partial_rotary_factor", 1))
