"""The settings of llama.cpp that are no single value of the config. Each refuses what llama.cpp cannot be told."""

from transformers import PreTrainedConfig

from lightning_lora._export.gguf.family import UnsupportedError, head_size, layer_config, rotated_size

_GEMMA_PERIOD = 6  # every sixth layer attends to the whole row, unless the file says otherwise
_GPT_OSS_PERIOD = 2
_SMOLLM3_PERIOD = 4


def one_or_each(values: list[int]) -> int | list[int]:
    """A setting by layer, as llama.cpp's converter writes it."""
    return values[0] if len(set(values)) == 1 else values


def key_value_heads(config: PreTrainedConfig) -> int | list[int]:
    layers = range(config.num_hidden_layers)
    return one_or_each([layer_config(config, layer).num_key_value_heads for layer in layers])


def hybrid_key_value_heads(config: PreTrainedConfig) -> int | list[int]:
    """llama.cpp takes a layer that has none for a recurrent one."""
    attends = [kind in ("full_attention", "attention") for kind in config.layer_types]
    return one_or_each([config.num_key_value_heads * has_heads for has_heads in attends])


def full_attention_period(config: PreTrainedConfig) -> int:
    is_full = [kind == "full_attention" for kind in config.layer_types]
    for period in (_GEMMA_PERIOD, *range(1, len(is_full) + 2)):
        if is_full == [(layer + 1) % period == 0 for layer in range(len(is_full))]:
            return period
    raise UnsupportedError("its layers with full attention are not evenly spaced")


def gemma3_period(config: PreTrainedConfig) -> int | None:
    period = full_attention_period(config)
    return None if period == _GEMMA_PERIOD else period


def gpt_oss_period(config: PreTrainedConfig) -> int | None:
    period = full_attention_period(config)
    return None if period == _GPT_OSS_PERIOD else period


def sliding_layers(config: PreTrainedConfig) -> list[bool]:
    return [kind == "sliding_attention" for kind in config.layer_types]


def sliding_head_size(config: PreTrainedConfig) -> int:
    if not any(sliding_layers(config)):
        raise UnsupportedError("it has no layer with sliding attention")
    return head_size(config, sliding_layers(config).index(True))


def shared_cache_layers(config: PreTrainedConfig) -> int:
    """llama.cpp lets them read the caches of the two layers before them."""
    shared = config.num_kv_shared_layers
    if shared and sliding_layers(config)[:-shared][-2:] != [True, False]:
        raise UnsupportedError("the layers that share their keys do not follow a sliding and a full one")
    return shared


def smollm3_rotated_size(config: PreTrainedConfig) -> int:
    """llama.cpp has built in which layers are not rotated."""
    rotates = [bool((layer + 1) % _SMOLLM3_PERIOD) for layer in range(config.num_hidden_layers)]
    if list(map(bool, config.no_rope_layers[: len(rotates)])) != rotates:
        raise UnsupportedError("its layers without RoPE are not every fourth")
    return head_size(config)


def rope_sections(config: PreTrainedConfig) -> list[int]:
    """The frequencies go to time, height and width in turn, which are all one for text."""
    pairs = rotated_size(config) // 2
    return [*(len(range(axis, pairs, 3)) for axis in range(3)), 0]


def linear_head_size(config: PreTrainedConfig) -> int:
    if config.linear_key_head_dim != config.linear_value_head_dim:
        raise UnsupportedError("the keys and values of its linear attention differ in size")
    return config.linear_key_head_dim
