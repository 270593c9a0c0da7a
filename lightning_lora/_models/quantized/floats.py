"""Weights in small floats: FP8 with a scale for each block, MXFP4, and bitsandbytes' FP4 and NF4."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_lora._inspect.reader import StoredTensor
from lightning_lora._models.quantized.config import UnreadableError
from lightning_lora._models.quantized.packed import Headers, Packed, Parts, parts_of
from lightning_lora._system.transformers_internals import mxfp4_values
from lightning_lora._system.types import Json

if TYPE_CHECKING:  # slow to import
    from bitsandbytes.functional import QuantState

_FP8 = ("F8_E4M3", "F8_E5M2")
_FP8_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")  # each multiplies the codes
_EXPONENTS = ("F8_E8M0", "U8")  # scales that are powers of two
_EXPONENT_BIAS = 127
_MXFP4_BLOCK_BYTES = 16
_BNB_MARK = ".quant_state.bitsandbytes__"
_BNB_STATE = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def find_fp8(headers: Headers, settings: Json) -> Iterator[Packed]:
    """Such a checkpoint may hold its experts in MXFP4, as DeepSeek-V4's does."""
    for key, stored in headers.items():
        stem = key.removesuffix("weight")
        candidates = [stem + name for name in _FP8_SCALES] if stem != key else [f"{key}_scale_inv", f"{key}_scale"]
        if (scales := next((found for found in candidates if found in headers), None)) is None:
            continue
        parts = {"codes": key, "scales": scales}
        grid = headers[scales]
        if stored.dtype in _FP8:
            block = _block_size(key, stored.shape, grid.shape, settings.get("weight_block_size"))
            yield Packed(key, parts, partial(_dequantize_fp8, block))
        elif _is_mxfp4_matrix(stored, grid):
            yield Packed(key, parts, _dequantize_mxfp4_matrix)


def _block_size(key: str, shape: Sequence[int], grid: Sequence[int], stated: object) -> list[int]:
    """How many values share a scale, along each dimension. Only the config can tell of a last block that is smaller.

    Other blocks than the config's are not guessed: MiMo-V2's keys have 8 scales for 768 rows, but not one for each 96.
    """
    grid = [*grid, *[1] * (len(shape) - len(grid))]
    if len(grid) == len(shape) >= 2 and all(grid):
        if isinstance(stated, list) and [type(side) for side in stated] == [int, int] and min(stated) > 0:
            block = [*[1] * (len(shape) - 2), *stated]
            if [math.ceil(size / side) for size, side in zip(shape, block, strict=True)] == grid:
                return block
        is_by_row_or_whole = grid[-2] in (1, shape[-2])
        divides = not any(size % count for size, count in zip(shape, grid, strict=True))
        if divides and (is_by_row_or_whole or not stated):
            return [size // count for size, count in zip(shape, grid, strict=True)]
    raise UnreadableError(f"has scales for {key} that fit neither its shape nor weight_block_size")


def _dequantize_fp8(block: Sequence[int], parts: Parts, dtype: torch.dtype) -> Tensor:
    """transformers' own takes the blocks to be all of one size, which is wrong for a layer such as DeepSeek's keys."""
    codes, scales = parts["codes"], parts["scales"]
    scales = scales.float() if scales.is_floating_point() else (scales.float() - _EXPONENT_BIAS).exp2()
    scales = scales.view(*scales.shape, *[1] * (codes.ndim - scales.ndim))
    weight = torch.empty(codes.shape, dtype=dtype)
    for codes_part, scales_part, part in zip(
        codes.split(block[0]), scales.split(1), weight.split(block[0]), strict=True
    ):
        for dim in range(1, codes.ndim):
            scales_part = scales_part.repeat_interleave(block[dim], dim).narrow(dim, 0, codes.shape[dim])
        part.copy_(codes_part.float() * scales_part)
    return weight


def find_mxfp4(headers: Headers, _: Json) -> Iterator[Packed]:
    """Fused experts, as gpt-oss has them."""
    for stem in (key.removesuffix("blocks") for key in headers if key.endswith("_proj_blocks")):
        parts = parts_of(stem, ("blocks", "scales"), headers)
        shape = headers[parts["blocks"]].shape  # (experts, d_out, blocks, bytes)
        if "scales" in parts and len(shape) == 4 and headers[parts["scales"]].shape == shape[:-1]:
            yield Packed(stem.removesuffix("_"), parts, _dequantize_mxfp4)


def _dequantize_mxfp4(parts: Parts, dtype: torch.dtype) -> Tensor:
    """One expert at a time, as transformers needs several times the memory of its result."""
    experts, d_out, blocks, block_bytes = parts["blocks"].shape
    weight = torch.empty(experts, blocks * block_bytes * 2, d_out, dtype=dtype)
    for codes, scales, expert in zip(parts["blocks"].split(1), parts["scales"].split(1), weight.split(1), strict=True):
        expert.copy_(mxfp4_values(codes, scales))
    return weight


def _is_mxfp4_matrix(codes: StoredTensor, scales: StoredTensor) -> bool:
    if codes.dtype != "I8" or scales.dtype not in _EXPONENTS or len(scales.shape) != 2:
        return False
    return codes.shape == (scales.shape[0], scales.shape[1] * _MXFP4_BLOCK_BYTES)


def _dequantize_mxfp4_matrix(parts: Parts, dtype: torch.dtype) -> Tensor:
    blocks = parts["codes"].view(torch.uint8).unflatten(1, (-1, _MXFP4_BLOCK_BYTES))
    return mxfp4_values(blocks[None], parts["scales"].view(torch.uint8)[None])[0].T.to(dtype)


def find_bitsandbytes(headers: Headers, _: Json) -> Iterator[Packed]:
    for state in (key for key in headers if _BNB_MARK in key):
        key = state.partition(_BNB_MARK)[0]
        parts = parts_of(f"{key}.", (*_BNB_STATE, state.removeprefix(f"{key}.")), headers)
        if key in headers and "absmax" in parts:
            yield Packed(key, {"codes": key, **parts}, _dequantize_stored_4bit)


def _dequantize_stored_4bit(parts: Parts, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import QuantState

    state = {name: tensor for name, tensor in parts.items() if name != "codes"}
    return dequantize_4bit(parts["codes"], QuantState.from_dict(state, torch.device("cpu"))).to(dtype)


def dequantize_4bit(codes: Tensor, state: "QuantState") -> Tensor:
    """In fp32."""
    from bitsandbytes import functional as bnb

    block = state.blocksize
    absmax = bnb.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    # One block a row, whatever the layer's shape: the CPU kernel is wrong where a block spans two rows.
    rows = bnb.QuantState(absmax.float(), (len(absmax), block), None, block, state.quant_type, torch.float32)
    codes = codes.reshape(-1).view(torch.uint8)
    codes = F.pad(codes, (0, -len(codes) % (block // 2)))
    return bnb.dequantize_4bit(codes.view(-1, 1), rows).view(-1)[: math.prod(state.shape)].view(*state.shape)
