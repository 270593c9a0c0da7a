"""A model's safetensors files, seen as those of the unquantized model and read one tensor at a time."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lightning_lora._hub.source import ModelSource
from lightning_lora._inspect.checkpoint import PickleOnlyError, read_checkpoint
from lightning_lora._models.experts.storage import expert_layers
from lightning_lora._models.quantized.compressed import find_compressed
from lightning_lora._models.quantized.config import UnreadableError, quantization_settings, refusal, stored_method
from lightning_lora._models.quantized.floats import find_bitsandbytes, find_fp8, find_mxfp4
from lightning_lora._models.quantized.integers import find_awq, find_gptq
from lightning_lora._models.quantized.packed import FLOATS, Headers, Packed
from lightning_lora._system.transformers_internals import is_remote_code, stored_forms
from lightning_lora._system.types import Json
from lightning_lora.errors import MissingFileError, UserError

_FINDERS: dict[str, Callable[[Headers, Json], Iterator[Packed]]] = {
    "nf4": find_bitsandbytes,
    "fp4": find_bitsandbytes,
    "fp8": find_fp8,
    "fbgemm_fp8": find_fp8,
    "mxfp4": find_mxfp4,
    "compressed-tensors": find_compressed,
    "gptq": find_gptq,
    "awq": find_awq,
}
_NF4_IN_MEMORY = ("codes", "absmax", "nested_absmax", "nested_quant_map")
_MODELOPT_FILE = "hf_quant_config.json"  # its checkpoints may have nothing in their config
# Scales of activations and of the cache, which training does not quantize, and of weights that are still floats.
_CALIBRATION = re.compile(
    r"[._]((input|output|weight)_(global_)?(scale(_ub)?|zero_point)"
    r"|(activation|act|q|k|v|kv)_scale|input_scale_inv|qscale_act)$"
)
# How the formats end the keys of their codes and of their scales.
_CODES = re.compile(r"(weight|_packed|_blocks|_proj)$")
_SCALES = re.compile(r"[._](scales?|scale_inv|absmax|SCB)$")


class WeightFiles:
    """The constructor reads only headers, and refuses a checkpoint that could not be loaded.

    A key names a tensor as an unquantized checkpoint would, and a name is that of a model's parameter.
    """

    def __init__(self, source: ModelSource, config: PreTrainedConfig, skeleton: PreTrainedModel) -> None:
        self.source = source
        self.skeleton = skeleton
        self.method = _readable_method(source, config)
        refuse_undeclared(source, config, skeleton)
        self.tensors = read_checkpoint(source.name, source.commit()).tensors
        self._fetch = functools.cache(source.fetch)
        try:
            found = _FINDERS[self.method](self.tensors, quantization_settings(config)) if self.method else ()
            self.packed = {weight.key: weight for weight in found}
            parts = {key for weight in self.packed.values() for key in weight.parts.values()}
            self.keys = [key for key in self.tensors | self.packed if key in self.packed or key not in parts]
            self.key_of, self.conversions = stored_forms(self.keys, skeleton)
            if self.method:
                self._drop_leftovers()
                self._check()
        except UnreadableError as error:
            raise refusal(source, str(error)) from error

    @functools.cached_property
    def nf4_layers(self) -> dict[str, Packed]:
        """The linear layers that stay in NF4, by their paths. Every other quantized weight is dequantized."""
        if self.method != "nf4":
            return {}
        layers = self._quantized_layers.items()
        return {path: self.packed[key] for key, (path, layer) in layers if type(layer) in (nn.Linear, Conv1D)}

    @functools.cached_property
    def nf4_keys(self) -> set[str]:
        return {weight.key for weight in self.nf4_layers.values()}

    @functools.cached_property
    def nf4_sizes(self) -> dict[str, int]:
        """The bytes that each of `nf4_layers` takes in memory."""
        return {
            path: sum(self.tensors[key].size for name, key in weight.parts.items() if name in _NF4_IN_MEMORY)
            for path, weight in self.nf4_layers.items()
        }

    @functools.cached_property
    def has_nf4_experts(self) -> bool:
        """transformers fuses the experts, which it can only do in floats. They then go back into NF4."""
        keys = [key for path in expert_layers(self.skeleton) for key in self._keys_for(path)]
        return self.method == "nf4" and any(key in self.packed for key in keys)

    def is_dequantized(self, key: str) -> bool:
        return key in self.packed and key not in self.nf4_keys

    def values(self, key: str, dtype: torch.dtype) -> Tensor:
        """A quantized weight comes in `dtype`, and any other tensor as it is stored. NF4 is always (d_out, d_in)."""
        if key not in self.packed:
            return self.stored(key)
        weight = self.packed[key]
        with self.source.loading(f"weight {key}"):
            values = weight.dequantize({name: self.stored(part) for name, part in weight.parts.items()}, dtype)
        _, layer = self._quantized_layers.get(key, (None, None))
        return (values.T if isinstance(layer, Conv1D) and key not in self.nf4_keys else values).contiguous()

    def stored(self, key: str) -> Tensor:
        if (file := self._fetch(self.tensors[key].file)) is None:
            raise MissingFileError(f"{self.source.name} has no {self.tensors[key].file}.")
        with safe_open(file, "pt") as opened:  # anew each time, so that the pages read so far do not stay mapped
            return opened.get_tensor(key).clone()

    @functools.cached_property
    def _quantized_layers(self) -> dict[str, tuple[str, nn.Module]]:
        """The path and the module of each quantized key that is a module's `weight` as it is."""
        keys = {f"{path}.weight": (path, layer) for path, layer in self.skeleton.named_modules()}
        return {key: keys[name] for name, key in self.key_of.items() if key in self.packed and name in keys}

    def _keys_for(self, name: str) -> list[str]:
        if name in self.key_of:
            return [self.key_of[name]]
        return [key for conversion in self.conversions if conversion.name == name for key in conversion.patterns]

    def _used_keys(self) -> set[str]:
        """Those that make a tensor of the model."""
        names = self.skeleton.state_dict()
        as_they_are = {key for name, key in self.key_of.items() if name in names}
        return as_they_are | {key for conversion in self.conversions for key in conversion.patterns}

    def _drop_leftovers(self) -> None:
        """Calibration's scales, and the biases of zeros that AutoGPTQ gives to layers that have none."""
        used = self._used_keys()
        biases = {key.removesuffix("weight") + "bias" for key in used & self.packed.keys()}
        leftovers = {key for key in self.keys if key not in used and (key in biases or _CALIBRATION.search(key))}
        if leftovers:
            self.keys = [key for key in self.keys if key not in leftovers]
            self.key_of = {name: key for name, key in self.key_of.items() if key not in leftovers}

    def _check(self) -> None:
        """transformers would take codes for numbers, and leave a weight that it cannot find random."""
        parameters = dict(self.skeleton.named_parameters(remove_duplicate=False))
        buffers = {self.key_of.get(name) for name in self.skeleton.state_dict().keys() - parameters.keys()}
        buffers |= {self.key_of.get(name) for name, tensor in parameters.items() if not tensor.is_floating_point()}
        used = self._used_keys()
        for key in sorted(used - self.packed.keys() - buffers):
            if self.tensors[key].dtype not in FLOATS:
                raise UnreadableError(f"holds {key} in no form of {self.method} that can be read")
        names = {*self.key_of, *(name for conversion in self.conversions for name in conversion.targets)}
        found = {parameters[name] for name in names & parameters.keys()}  # with those that are tied to them
        lost = [name for name, tensor in parameters.items() if tensor not in found and tensor.ndim > 1]
        unused = set(self.keys) - used
        if lost and any(key in self.packed or self.tensors[key].dtype not in FLOATS for key in unused):
            raise UnreadableError(f"has no {lost[0]} in a form of {self.method} that can be read")
        self._check_unused(used, unused)

    def _check_unused(self, used: set[str], unused: set[str]) -> None:
        """A tensor beside a weight may be part of its values, as is an offset, or a scale beside FP8 that was cast."""
        quantized_layers = {key.removesuffix(".weight") for key in used & self.packed.keys()}
        for key in sorted(unused):
            if key.rpartition(".")[0] in quantized_layers or key.removesuffix("_scale_inv") in used:
                raise UnreadableError(f"holds {key}, and it is not known how {self.method} applies that")


def quantized_files(source: ModelSource, config: PreTrainedConfig, skeleton: PreTrainedModel) -> WeightFiles | None:
    """None where transformers reads the files by itself: those of an unquantized model, and NF4 in a pickle."""
    method = _readable_method(source, config)
    try:
        return WeightFiles(source, config, skeleton) if method else None
    except PickleOnlyError as error:
        if method == "nf4":
            return None
        raise refusal(source, f"is quantized with {method} and stored as a pickle") from error


def refuse_undeclared(source: ModelSource, config: PreTrainedConfig, skeleton: PreTrainedModel) -> None:
    """Without a quantization_config, transformers would take FP8's codes for the weights, and drop their scales."""
    if stored_method(config) or is_remote_code(type(skeleton)):  # which may have quantized layers of its own
        return
    tensors: Headers = {}
    with suppress(UserError):  # loading says what else is wrong with the files
        tensors = read_checkpoint(source.name, source.commit()).tensors
    codes = [key for key, stored in tensors.items() if stored.dtype not in FLOATS and _CODES.search(key)]
    if codes and any(map(_SCALES.search, tensors)):
        raise refusal(source, f"holds {codes[0]} quantized, but its config.json has no quantization_config")


def _readable_method(source: ModelSource, config: PreTrainedConfig) -> str | None:
    method = stored_method(config)
    if method is None and _MODELOPT_FILE in source.listing():
        method = "modelopt"
    if method is not None and method not in _FINDERS:
        raise refusal(source, f"is quantized with {method:.40}, which cannot be read")
    return method
