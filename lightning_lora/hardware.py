"""Small helpers for mixed precision."""

import torch

from lightning_lora._system import devices

__all__ = ["half_savings", "supports_mixed_precision", "to_float", "to_half"]


def supports_mixed_precision(device: str | torch.device | None = None) -> bool:
    """Whether 16-bit matmuls are faster than fp32 ones on `device` (default: this machine's best)."""
    device = devices.choose_device(device)
    if device.type == "cuda":
        return torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] >= 7
    if device.type == "mps":
        return torch.backends.mps.is_available()
    return devices.has_bf16(device)


def to_half(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in fp16, where values beyond 65504 become infinite. Integers, such as token ids, stay as they are."""
    return tensor.half() if tensor.is_floating_point() else tensor


def to_float(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in fp32. Integers stay as they are."""
    return tensor.float() if tensor.is_floating_point() else tensor


def half_savings(values: torch.Tensor | torch.nn.Module | int) -> int:
    """Bytes that fp16 saves on a tensor, on a module's parameters, or on that many fp32 values."""
    if isinstance(values, int):
        return 2 * values
    tensors = values.parameters() if isinstance(values, torch.nn.Module) else [values]
    return sum(t.numel() * max(0, t.element_size() - 2) for t in tensors if t.is_floating_point())
