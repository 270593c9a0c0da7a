"""Weights in any format of compressed-tensors, which that library dequantizes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from packaging.version import Version
from pydantic import ValidationError
from torch import Tensor, nn

from lightning_lora._models.quantized.config import UnreadableError
from lightning_lora._models.quantized.packed import FLOATS, Headers, Packed, Parts, parts_of
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

if TYPE_CHECKING:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

_OLDEST = "0.19"  # earlier ones misread a layer that its blocks do not divide


def find_compressed(headers: Headers, settings: Json) -> Iterator[Packed]:
    if find_spec("compressed_tensors") is None or Version(version("compressed-tensors")) < Version(_OLDEST):
        raise UserError(
            f"This model needs compressed-tensors {_OLDEST} or later. Run `pip install -U compressed-tensors` first."
        )
    if settings.get("transform_config"):
        raise UnreadableError("rotates its weights and activations, which only compressed-tensors' own layers do")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnreadableError("is stored as sparse matrices, which cannot be read")
    if any(key.endswith(".weight_g_idx") for key in headers):
        raise UnreadableError("has its inputs grouped out of order, which compressed-tensors no longer reads")
    schemes = _schemes(settings)
    for path in (key.removesuffix(".weight_scale") for key in headers if key.endswith(".weight_scale")):
        if f"{path}.weight" in headers and headers[f"{path}.weight"].dtype in FLOATS:  # calibrated, not yet compressed
            continue
        scheme = _scheme_of(path, schemes)
        compressor = _compressor(scheme, settings)
        names = compressor.compression_param_names(scheme)
        parts = parts_of(f"{path}.", names, headers)
        if lost := [name for name in names if name not in parts and name.startswith("weight")]:
            raise UnreadableError(f"lacks {path}.{lost[0]}, which its quantization_config calls for")
        if not _fits(scheme, parts, headers):
            raise UnreadableError(f"has other bits or groups in {path} than its quantization_config says")
        yield Packed(f"{path}.weight", parts, partial(_dequantize, compressor, scheme))


def _fits(scheme: "QuantizationScheme", parts: Mapping[str, str], headers: Headers) -> bool:
    """The library unpacks integers by the scheme's width, and cuts off whatever is left over."""
    weights = scheme.weights
    if "weight_shape" not in parts or weights.strategy not in ("group", "channel"):
        return True
    d_in = headers[parts["weight_packed"]].shape[-1] * 32 // weights.num_bits
    groups = math.ceil(d_in / weights.group_size) if weights.strategy == "group" else 1
    return headers[parts["weight_scale"]].shape[-1:] == (groups,)


def _dequantize(compressor: "BaseCompressor", scheme: "QuantizationScheme", parts: Parts, dtype: torch.dtype) -> Tensor:
    if "weight_shape" in parts:  # with a scale for each row, only this shows a wrong width
        words = math.ceil(int(parts["weight_shape"][-1]) * scheme.weights.num_bits / 32)
        if words != parts["weight_packed"].shape[-1]:
            raise ValueError(f"it is not in the {scheme.weights.num_bits} bits that the quantization_config says")
    return compressor.decompress(dict(parts), scheme)["weight"].to(dtype)


def _schemes(settings: Json) -> list["QuantizationScheme"]:
    """Those that quantize weights."""
    from compressed_tensors.quantization import QuantizationConfig

    given = settings.get("config_groups") or {}  # none where only the cache is quantized, or weights are only zeroed
    try:
        groups = QuantizationConfig.model_validate({"config_groups": given}).config_groups
    except (ValidationError, KeyError, NotImplementedError) as error:
        raise UnreadableError("has a quantization_config that this compressed-tensors does not understand") from error
    return [scheme for scheme in groups.values() if scheme.weights is not None]


def _scheme_of(path: str, schemes: Sequence["QuantizationScheme"]) -> "QuantizationScheme":
    """As in compressed-tensors: a layer's name, then the patterns in alphabetical order, then a class."""
    from compressed_tensors.utils import match_name

    kind = "Embedding" if "embed" in path.rpartition(".")[2] else "Linear"
    by_target = {target: scheme for scheme in schemes for target in scheme.targets}
    for target in (path, *(target for target in sorted(by_target) if match_name(path, target)), kind):
        if target in by_target:
            return by_target[target]
    if len(schemes) != 1:
        raise UnreadableError(f"does not say how {path} is quantized")
    return schemes[0]


def _compressor(scheme: "QuantizationScheme", settings: Json) -> "BaseCompressor":
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format

    name = scheme.format or settings.get("format")
    if name in (None, "mixed-precision"):
        name = infer_module_format(nn.Linear, scheme)
    try:
        return BaseCompressor.get_value_from_registry(getattr(name, "value", name))
    except KeyError as error:
        raise UnreadableError(f"is in the format {name!r:.40}, which this compressed-tensors does not know") from error
