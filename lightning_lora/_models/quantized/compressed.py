"""Weights in any format of compressed-tensors, which that library dequantizes."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from lightning_lora._models.quantized.config import UnreadableError
from lightning_lora._models.quantized.packed import FLOATS, Headers, Packed, Parts, parts_of
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

if TYPE_CHECKING:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme


def find_compressed(headers: Headers, settings: Json) -> Iterator[Packed]:
    if find_spec("compressed_tensors") is None:
        raise UserError("This model is stored with compressed-tensors. Run `pip install compressed-tensors` first.")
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
        yield Packed(f"{path}.weight", parts, partial(_dequantize, compressor, scheme))


def _dequantize(compressor: "BaseCompressor", scheme: "QuantizationScheme", parts: Parts, dtype: torch.dtype) -> Tensor:
    return compressor.decompress(dict(parts), scheme)["weight"].to(dtype)


def _schemes(settings: Json) -> list["QuantizationScheme"]:
    """Those that quantize weights."""
    from compressed_tensors.quantization import QuantizationConfig

    try:
        groups = QuantizationConfig.model_validate({"config_groups": settings.get("config_groups")}).config_groups
    except (ValidationError, KeyError) as error:
        raise UnreadableError("has a quantization_config that this compressed-tensors does not understand") from error
    return [scheme for scheme in groups.values() if scheme.weights is not None]


def _scheme_of(path: str, schemes: Sequence["QuantizationScheme"]) -> "QuantizationScheme":
    """As in compressed-tensors, a layer's name counts before a pattern, and a pattern before a class."""
    from compressed_tensors.utils import match_name

    kind = "Embedding" if "embed" in path.rpartition(".")[2] else "Linear"
    found = [scheme for scheme in schemes if path in scheme.targets]
    found += [scheme for scheme in schemes if any(match_name(path, target) for target in scheme.targets)]
    found += [scheme for scheme in schemes if kind in scheme.targets or len(schemes) == 1]
    if not found:
        raise UnreadableError(f"does not say how {path} is quantized")
    return found[0]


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
