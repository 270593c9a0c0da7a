"""What a pass through the model holds in memory."""

from typing import Any

import torch

from lightning_lora._devices import free_memory


def chunk_positions(vocabulary: int, device: torch.device) -> int:
    """How many positions the loss scores at once."""
    logits = 2**23 if device.type == "cpu" else 2**27
    return max(128, logits // vocabulary)


def activation_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """What the backward pass needs of each token, without activation checkpointing."""
    hidden = getattr(config, "hidden_size", 4096)
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * hidden
    return getattr(config, "num_hidden_layers", 32) * (10 * hidden + 4 * inner) * dtype.itemsize


def choose_memory_settings(
    config: Any, dtype: torch.dtype, device: torch.device, activation_checkpointing: Any, micro_batch_tokens: Any
) -> dict[str, Any]:
    """What "auto" means for both, with the weights loaded."""
    tokens = micro_batch_tokens if micro_batch_tokens != "auto" else 1024 if device.type == "cpu" else 8192
    needed = max(tokens, 2048) * activation_bytes_per_token(config.get_text_config(), dtype)
    return {"micro_batch_tokens": tokens, "activation_checkpointing": needed > 0.6 * free_memory(device)}
