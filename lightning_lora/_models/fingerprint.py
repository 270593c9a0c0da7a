"""Telling one base from another, wherever it lies and however it is loaded. Only digests of one `kind` compare."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lightning_lora._hub.source import ModelSource
from lightning_lora._inspect.checkpoint import PickleOnlyError, read_checkpoint
from lightning_lora._models.nf4.linear import NF4Linear
from lightning_lora._models.nf4.quantize import base_dtype, float_weights
from lightning_lora._system.devices import dtype_name

_SAMPLES = 251  # of each tensor
_MOST_TENSORS = 1000
# These say how a model is stored, loaded or sampled from, and not what it computes.
_INERT = {"dtype", "torch_dtype", "transformers_version", "architectures", "auto_map", "quantization_config"}
_INERT |= {"use_cache", "return_dict", "output_attentions", "output_hidden_states", "id2label", "label2id"}
_INERT |= {"bos_token_id", "eos_token_id", "pad_token_id", "initializer_range", "transformers_weights"}


def fingerprint(model: nn.Module, quantized_on: torch.device | None = None) -> dict[str, str]:
    """Of the weights as they are trained on."""
    packed = [layer.packed for layer in model.modules() if isinstance(layer, NF4Linear)]
    kind = dtype_name(base_dtype(model)) + (f", nf4 on {(quantized_on or packed[0].device).type}" if packed else "")
    return {"kind": kind, "digest": _digest(map(_sample, (*float_weights(model).values(), *packed)))}


def files_fingerprint(source: ModelSource) -> dict[str, str] | None:
    """Of the weights as they are stored, which no dtype, quantization or device changes. None for a pickle."""
    try:
        tensors = read_checkpoint(source.name, source.commit()).tensors
    except PickleOnlyError:
        return None

    def sample(name: str) -> Tensor:
        with safe_open(str(source.fetch(tensors[name].file)), "pt") as file:  # anew, so that no pages stay mapped
            return _sample(file.get_tensor(name)).clone()

    return {"kind": "files", "digest": _digest(map(sample, sorted(tensors)[:: 1 + len(tensors) // _MOST_TENSORS]))}


def object_fingerprint(model: nn.Module) -> dict[str, str]:
    """Of a model as it is given. Rounded to bf16, it is the same whether the caller loaded it in that or in fp32."""
    if base_dtype(model) == torch.float16 or any(isinstance(layer, NF4Linear) for layer in model.modules()):
        return fingerprint(model)
    return {"kind": "object", "digest": _digest(_sample(w).bfloat16() for w in float_weights(model).values())}


def config_settings(config: PreTrainedConfig) -> dict[str, object]:
    """What decides the model's function besides its weights, by dotted name, in plain types."""
    return dict(_flat(json.loads(json.dumps(config.to_dict(), default=str))))


def _flat(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in settings.items():
        if name in _INERT or name.startswith("_"):
            continue
        yield prefix + name, "set" if isinstance(value, dict) else value
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")


def _sample(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:: max(1, weight.numel() // _SAMPLES)]


def _digest(samples: Iterable[Tensor]) -> str:
    digests = sorted(hashlib.sha256(sample.float().cpu().numpy().tobytes()).digest() for sample in samples)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
