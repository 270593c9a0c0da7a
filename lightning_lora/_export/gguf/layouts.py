"""The ways in which llama.cpp holds a tensor otherwise than transformers does."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from lightning_lora._export.gguf.family import head_size

_GEMMA_27B_LAYERS = 62


def pair_rotated(tensor: Tensor, config: PreTrainedConfig) -> Tensor:
    """For an architecture in which llama.cpp rotates neighbouring values, and transformers the two halves."""
    by_half = tensor.unflatten(0, (-1, 2, head_size(config) // 2))  # (heads, 2, d_head / 2, ...)
    return by_half.transpose(1, 2).flatten(0, 2)


def plus_one(tensor: Tensor, config: PreTrainedConfig) -> Tensor:
    """For a norm whose weight transformers stores less one."""
    return tensor + 1


def scale_gemma_queries(tensor: Tensor, config: PreTrainedConfig) -> Tensor:
    """llama.cpp takes its attention scale from the model's shape."""
    is_27b = config.num_hidden_layers == _GEMMA_27B_LAYERS
    assumed = config.hidden_size // config.num_attention_heads if is_27b else head_size(config)
    return tensor * (assumed / config.query_pre_attn_scalar) ** 0.5


def gates_first(tensor: Tensor, config: PreTrainedConfig) -> Tensor:
    """For (experts, outputs, ...), where gate and up take turns."""
    return torch.cat([tensor[:, 0::2], tensor[:, 1::2]], dim=1)


def as_filters(tensor: Tensor, config: PreTrainedConfig) -> Tensor:
    """From a depthwise convolution's (channels, 1, width)."""
    return tensor.squeeze(1)


def as_decay(tensor: Tensor, config: PreTrainedConfig) -> Tensor:
    return -tensor.exp()


def as_column(tensor: Tensor, config: PreTrainedConfig) -> Tensor:
    return tensor[:, None]


def by_mamba_group(tensor: Tensor, config: PreTrainedConfig) -> Tensor:
    return tensor.view(config.mamba_n_groups, -1)


def tile_values(tensor: Tensor, config: PreTrainedConfig) -> Tensor:
    """In linear attention, the value heads of one key head are neighbours in transformers, and far apart here."""
    keys = config.linear_num_key_heads
    by_key = tensor.unflatten(0, (keys, config.linear_num_value_heads // keys, -1))
    return by_key.transpose(0, 1).flatten(0, 2)


def tile_values_after_keys(tensor: Tensor, config: PreTrainedConfig) -> Tensor:
    start = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return torch.cat([tensor[:start], tile_values(tensor[start:], config)])


def tile_value_inputs(tensor: Tensor, config: PreTrainedConfig) -> Tensor:
    return tile_values(tensor.T, config).T
