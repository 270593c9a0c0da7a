"""Loading a checkpoint through transformers, while each quantized weight is dequantized as its turn comes."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lightning_lora._models.quantized.config import quantization_settings, with_quantization
from lightning_lora._models.quantized.files import WeightFiles
from lightning_lora._models.structure import paths_in
from lightning_lora._system.transformers_internals import LazyTensor, is_skipped
from lightning_lora.errors import UserError

_NO_READ_AHEAD = "HF_DEACTIVATE_ASYNC_LOAD"


def load_quantized(
    files: WeightFiles, config: PreTrainedConfig, auto_class: Any, **options: Any
) -> tuple[PreTrainedModel, list[str]]:
    """As `ModelSource.model`. Linear layers in NF4 stay so, and every other weight comes as floats."""
    source = files.source
    config = _config_for(files, config)
    if not any(map(files.is_dequantized, files.packed)):
        return source.model(auto_class, config=config, **options)
    if "adapter_config.json" in source.listing():
        raise UserError(f"{source.name} holds an adapter beside its quantized weights. Give each a folder of its own.")
    source.fetch_weights()
    source.fetch_companions()
    model_class: Any = type(files.skeleton)  # an auto class takes no state dict
    tensors = _lazy_tensors(files, options["dtype"])
    with source.loading("weights"), _one_at_a_time():
        if source.has("generation_config.json"):
            options["generation_config"] = GenerationConfig.from_pretrained(source.folder())
        model, report = model_class.from_pretrained(
            None, config=config, state_dict=tensors, output_loading_info=True, **options
        )
    model.name_or_path = model.config.name_or_path = source.name
    return model, sorted(report["missing_keys"])


def skips_as_stored(config: PreTrainedConfig, model: nn.Module, nf4_layers: Collection[str]) -> bool:
    """Whether transformers by itself would leave just the right layers out of a checkpoint's NF4."""
    skip_modules = quantization_settings(config).get("llm_int8_skip_modules")
    if not skip_modules:
        return True
    quantized = set(paths_in(model, nf4_layers).values())
    return all(is_skipped(path, skip_modules) != (path in quantized) for path in _linear_paths(model))


def _linear_paths(model: nn.Module) -> list[str]:
    return [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)]


def _config_for(files: WeightFiles, config: PreTrainedConfig) -> PreTrainedConfig:
    """The headers say which layers are in NF4. The config's list may name them as an earlier transformers did."""
    settings = None
    if files.nf4_layers:
        skipped = [f"{re.escape(path)}$" for path in _linear_paths(files.skeleton) if path not in files.nf4_layers]
        settings = quantization_settings(config) | {"llm_int8_skip_modules": skipped}
    is_text_only = type(files.skeleton.config) is not type(config)
    return with_quantization(config.get_text_config() if is_text_only else config, settings)


def _lazy_tensors(files: WeightFiles, dtype: torch.dtype) -> dict[str, LazyTensor]:
    as_stored = [key for key in files.keys if key not in files.packed]
    as_stored += [key for weight in files.nf4_layers.values() for key in weight.parts.values()]
    tensors = {key: LazyTensor(partial(files.stored, key), files.tensors[key].dtype) for key in as_stored}
    for key in filter(files.is_dequantized, files.packed):
        tensors[key] = LazyTensor(partial(files.values, key, dtype), "F32")
    return tensors


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """transformers' threads would dequantize the whole model before much of it is back in NF4."""
    before = os.environ.get(_NO_READ_AHEAD)
    os.environ[_NO_READ_AHEAD] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_NO_READ_AHEAD]
        else:
            os.environ[_NO_READ_AHEAD] = before
