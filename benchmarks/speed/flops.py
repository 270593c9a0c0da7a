"""The FLOPs needed to train on some rows, and this machine's peak matmul throughput."""

import time
from pathlib import Path

import torch

from benchmarks.speed.job import RANK, Example, supervised
from benchmarks.speed.models import skeleton
from lightning_lora._models.experts.storage import expert_layers
from lightning_lora._models.experts.weights import expert_sizes
from lightning_lora._models.structure import features, layer_settings, linear_layers


def model_flops(folder: Path, examples: list[Example]) -> int:
    """The same count for every contender: it ignores padding, recomputation and shared prefixes.

    Per token, a frozen weight costs 4 FLOPs (forward and input gradient) and an adapter weight costs 6. The LM head
    counts only for supervised tokens. Causal attention costs 6 * length**2 * width per layer and row.
    """
    model = skeleton(folder)
    head, text = model.get_output_embeddings(), model.config.get_text_config()
    shapes = [features(layer) for layer in linear_layers(model).values() if layer is not head]
    for layer in expert_layers(model).values():
        shapes += [expert_sizes(layer)[1:]] * text.num_experts_per_tok
    per_token = sum(4 * d_in * d_out + 6 * RANK * (d_in + d_out) for d_in, d_out in shapes)
    width = max(layer_settings(text, "head_dim"), default=0) * text.num_attention_heads or text.hidden_size
    total = 0
    for example in examples:
        length = len(example["input_ids"])
        total += length * per_token + 6 * length**2 * width * text.num_hidden_layers
        total += 4 * head.weight.numel() * len(supervised(example["labels"]))
    return total


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Peak matmul throughput in FLOP/s: the fastest of a few large square matmuls."""
    size = 1536 if device.type == "cpu" else 8192
    left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        torch.mm(left, right.T, out=out)[0, 0].item()  # reading a value waits for the device
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)
