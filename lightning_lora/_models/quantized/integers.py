"""GPTQ's and AWQ's weights: small integers packed into int32, with a scale and a zero for each group of inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_lora._models.quantized.config import UnreadableError
from lightning_lora._models.quantized.packed import Headers, Packed, Parts, parts_of
from lightning_lora._system.types import Json

_NEEDED = ("qweight", "qzeros", "scales")
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in its int32 each of eight outputs is


def find_gptq(headers: Headers, settings: Json) -> Iterator[Packed]:
    layout = "marlin" if settings.get("is_marlin_format") else _layout(settings, "gptq")
    if layout not in ("gptq", "gptq_v2"):
        raise UnreadableError(f"is in GPTQ's {layout!r:.40} layout, which cannot be read")
    if settings.get("rotation"):
        raise UnreadableError("rotates its activations, which only GPTQModel's own layers do")
    for key, parts in _layers(headers, ("g_idx",)):
        bits = _bits(parts, headers)
        if bits not in (2, 4, 8):
            raise UnreadableError(f"is in GPTQ of {bits:g} bits, and only 2, 4 and 8 can be read")
        if "g_idx" not in parts and settings.get("desc_act"):
            raise UnreadableError(f"lacks the order of the inputs of {key}")
        form = _GPTQ(int(bits), settings.get("group_size") or -1, settings.get("sym", True), layout == "gptq")
        yield Packed(key, parts, form.dequantize)


@dataclass(frozen=True)
class _GPTQ:
    bits: int
    group_size: int  # -1 where the config gives none
    is_symmetric: bool
    zeros_are_one_less: bool

    def dequantize(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        codes = _unpack(parts["qweight"].T, self.bits).flatten(1)  # (d_out, d_in)
        zeros = self._zeros(parts["qzeros"]).T  # (d_out, groups)
        groups = parts.get("g_idx")
        if groups is None:
            d_in = codes.shape[1]
            groups = torch.arange(d_in) // (self.group_size if self.group_size > 0 else d_in // zeros.shape[1])
        return ((codes - zeros[:, groups]) * parts["scales"].T.float()[:, groups]).to(dtype)

    def _zeros(self, packed: Tensor) -> Tensor:
        """A symmetric zero is the middle code. Some checkpoints store it in another layout than their config names."""
        stored = _unpack(packed, self.bits).flatten(1)
        middle = 2 ** (self.bits - 1)
        if self.is_symmetric and ((stored == middle).all() or (stored == middle - 1).all()):
            return torch.full_like(stored, middle)
        return (stored + self.zeros_are_one_less) % 2**self.bits


def find_awq(headers: Headers, settings: Json) -> Iterator[Packed]:
    if (layout := _layout(settings, "gemm")) != "gemm" or settings.get("backend") == "llm-awq":
        raise UnreadableError(f"is in AWQ's {layout!r:.40} layout, and only AutoAWQ's GEMM can be read")
    if scaled := next((key for key in headers if key.endswith(".scales") and _is_alone(key, headers)), None):
        raise UnreadableError(f"scales an activation by {scaled}, which only AWQ's own layers do")
    for key, parts in _layers(headers, ()):
        if (bits := _bits(parts, headers)) != 4:
            raise UnreadableError(f"is in AWQ of {bits:g} bits, and only 4 can be read")
        yield Packed(key, parts, _dequantize_awq)


def _dequantize_awq(parts: Parts, dtype: torch.dtype) -> Tensor:
    codes = _unpack(parts["qweight"], 4)[..., _AWQ_PLACES].flatten(1)  # (d_in, d_out)
    zeros = _unpack(parts["qzeros"], 4)[..., _AWQ_PLACES].flatten(1)  # (groups, d_out)
    by_group = codes.unflatten(0, (len(zeros), -1)) - zeros[:, None]
    return (by_group * parts["scales"].float()[:, None]).flatten(0, 1).T.to(dtype)


def _is_alone(scales: str, headers: Headers) -> bool:
    return scales.removesuffix("scales") + "qweight" not in headers


def _layout(settings: Json, default: str) -> str:
    """Each library has its own key for it."""
    stated = [settings[key] for key in ("checkpoint_format", "format", "version") if settings.get(key)]
    return str(stated[0] if stated else default).lower()


def _layers(headers: Headers, optional: tuple[str, ...]) -> Iterator[tuple[str, dict[str, str]]]:
    """The key and the parts of each that is whole."""
    for stem in (key.removesuffix("qweight") for key in headers if key.endswith(".qweight")):
        parts = parts_of(stem, (*_NEEDED, *optional), headers)
        is_whole = all(name in parts and len(headers[parts[name]].shape) == 2 for name in _NEEDED)
        if is_whole and headers[parts["qweight"]].dtype == "I32":
            yield f"{stem}weight", parts


def _bits(parts: dict[str, str], headers: Headers) -> float:
    """A config may give other widths for some layers, by patterns."""
    return 32 * headers[parts["qzeros"]].shape[1] / max(headers[parts["scales"]].shape[1], 1)


def _unpack(packed: Tensor, bits: int) -> Tensor:
    """The numbers in each int32, from its lowest bits up, along a new last dimension."""
    return (packed[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)) & (2**bits - 1)
