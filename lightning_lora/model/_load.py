"""Loading a frozen base model from a folder or the hub."""

import copy
import os
from typing import Any

import torch
import transformers
from torch import nn

from lightning_lora._devices import best_dtype, choose_device, parse_dtype
from lightning_lora._hub import Source
from lightning_lora._notices import quietly
from lightning_lora.errors import UserError, check_choice
from lightning_lora.model._mapped import releasing_pages
from lightning_lora.model._quantize import adopt_nf4, refuse_unquantized


def load_base(
    base: str | os.PathLike[str],
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    quantize: str | None = None,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    allow_pickle: bool = False,
) -> nn.Module:
    """A frozen causal language model in training mode, ready for `apply_lora`."""
    check_choice("quantize", quantize, (None, "nf4"))
    place = choose_device(device)
    source = Source(os.fspath(base), revision, trust_remote_code)
    return load_weights(source, quantize, parse_dtype(dtype) or best_dtype(place), place, allow_pickle=allow_pickle)


def load_weights(
    source: Source, quantize: str | None, dtype: torch.dtype, device: torch.device, *, allow_pickle: bool = False
) -> Any:
    config = source.config()
    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": device}}
    if not stored_as_nf4(config) and quantize:  # transformers quantizes each tensor as it reads it
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    with quietly(), releasing_pages():
        model, missing = source.model(_auto_class(config, source), allow_pickle=allow_pickle, **options)
    if missing:
        raise UserError(
            f"{source.name} lacks {len(missing)} weights of a {type(model).__name__}, such as {missing[0]}, "
            "which would be left random. Is it a causal language model, and whole?"
        )
    adopt_nf4(model)
    if quantize:
        refuse_unquantized(model)
    return model.requires_grad_(False).train()


def load_skeleton(source: Source, config: Any) -> Any:
    """The model's modules and shapes, with no weights."""
    auto_class, config = _auto_class(config, source), copy.deepcopy(config)
    config.name_or_path = source.folder()  # where any code of the model's own is, as of its commit
    with source.explained("architecture"), quietly(), torch.device("meta"), torch.random.fork_rng(devices=[]):
        return auto_class.from_config(config, trust_remote_code=source.trust_remote_code)


def stored_as_nf4(config: Any) -> bool:
    """Whether the checkpoint is already NF4. Any other quantization is refused."""
    stored = getattr(config, "quantization_config", None)
    if not stored:
        return False
    stored = stored if isinstance(stored, dict) else stored.to_dict()
    method = stored.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes":
        method = stored.get("bnb_4bit_quant_type", "fp4") if stored.get("load_in_4bit") else "int8"
    if method != "nf4":
        raise UserError(f"The model is quantized with {method}. Only unquantized and NF4 models can be trained.")
    return True


def _auto_class(config: Any, source: Source) -> Any:
    if not getattr(config, "is_encoder_decoder", False):
        remote = getattr(config, "auto_map", {})
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote:
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    raise UserError(f"{source.name} is a {config.model_type} model, not a causal language model.")
