"""Find transformers' fastest attention implementation for packed sequences on this machine.

Given position ids that restart, and neither a mask nor a cache, FlashAttention computes each row separately. SDPA
gets a block-diagonal mask, which is also exact but scores every pair of tokens in the micro-batch.
"""

import torch
import transformers

from lightning_lora._system.devices import DTYPES


def quickest_attention(device: str, dtype: str) -> tuple[str, dict[str, str]]:
    """Return its name, and why each faster implementation could not be used."""
    passed_over = {}
    for name in _flash_versions(device, dtype):
        try:
            check_packed_rows(name, device, DTYPES[dtype])
        except Exception as error:  # a kernel that is absent, or built for another torch, fails in many ways
            passed_over[name] = repr(error)[:200]
        else:
            return name, passed_over
    return "sdpa", passed_over


def _flash_versions(device: str, dtype: str) -> list[str]:
    """transformers takes each from its own package, or else from the cache of `kernels`."""
    generation = torch.cuda.get_device_capability()[0] if device == "cuda" else 0
    if generation < 8 or dtype == "float32":
        return []
    return ["flash_attention_3", "flash_attention_2"] if generation == 9 else ["flash_attention_2"]


def check_packed_rows(attention: str, device: str, dtype: torch.dtype) -> None:
    """Raise unless this attention runs forward and backward in a tiny Llama and keeps packed rows separate."""
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=128, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    inputs = torch.randn(1, 16, 128, device=device, dtype=dtype, requires_grad=True)  # two rows of 8 tokens
    positions = torch.arange(8, device=device).repeat(1, 2)
    logits = model.to(device)(inputs_embeds=inputs, position_ids=positions, use_cache=False).logits
    (gradient,) = torch.autograd.grad(logits[:, 8:].sum(), inputs)
    if gradient[:, :8].any():
        raise RuntimeError(f"With {attention}, a packed row attends to the one before it.")
