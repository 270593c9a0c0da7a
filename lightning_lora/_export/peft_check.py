"""Finding out before training whether stock PEFT will load the adapter onto the base that it names."""

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_lora._adapters.lora import LoRALinear
from lightning_lora._adapters.targets import bypassed_names
from lightning_lora._export.bundle import PeftAdapterBundle
from lightning_lora._export.peft_targets import named_config, stock_class, without_weights, wrapper_of
from lightning_lora._models.nf4.linear import NF4Linear
from lightning_lora._models.structure import adapter_layers, embedding_rows, leaf
from lightning_lora._models.weight_reads import weight_reads
from lightning_lora._system.logging import quietly

_MOST_LAYERS = 2000  # PEFT's time grows with their square. Only unfused experts, which are plain layers, make more


class Problem(NamedTuple):
    cause: str
    way_out: str = "Choose other targets."


def export_problem(model: nn.Module, base: str | None, revision: str | None) -> Problem | None:
    """Why the export would not give the trained model. PEFT is tried on a base without weights."""
    kind = stock_class(model)
    if kind is None or not kind.can_generate() or model.config.is_encoder_decoder:  # type: ignore[union-attr]
        return None
    config = named_config(base, revision)
    own = model.config if config is None or type(config) is not type(model.config) else config
    stock = wrapper_of(model, config) or without_weights(kind, own)  # type: ignore[arg-type]
    return next(_problems(model, stock, base, revision), None)


def differing_scales(model: nn.Module) -> bool:
    """Whether one `lora_alpha / r` does not describe every layer."""
    layers: list[LoRALinear] = list(adapter_layers(model).values())
    return len({(layer.rank, layer.scale) for layer in layers}) > 1


def _problems(model: nn.Module, stock: nn.Module, base: str | None, revision: str | None) -> Iterator[Problem]:
    if embedding_rows(model) != embedding_rows(stock):
        yield Problem(
            f"The model's embeddings have {embedding_rows(model):,} rows, and those of {base} have "
            f"{embedding_rows(stock):,}. An adapter holds only LoRA matrices, so the change would be lost.",
            "Load the model afresh, resize it, and save it and its tokenizer with save_pretrained before it gets "
            "adapters. Then give that folder as the base.",
        )
    sometimes_called = bypassed_names(model) & weight_reads(model).called
    for path, layer in adapter_layers(model).items():
        if leaf(path) in sometimes_called and isinstance(layer.base_layer, NF4Linear):
            yield Problem(f"PEFT would ignore an adapter on {path}, whose weight the model reads itself.")
    if len(adapter_layers(model)) > _MOST_LAYERS:
        return
    if reason := _peft_refusal(stock, PeftAdapterBundle.from_model(model, base, revision=revision)):
        yield Problem(f"PEFT could not load this adapter: {reason.rstrip('.')}.")


def _peft_refusal(stock: nn.Module, bundle: PeftAdapterBundle) -> str | None:
    import peft  # slow to import

    try:
        with quietly(), torch.device("meta"), torch.random.fork_rng(devices=[]):
            config = peft.LoraConfig(**json.loads(json.dumps(bundle._config())))
            adapted = peft.get_peft_model(stock, config, low_cpu_mem_usage=True)
            wanted = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
            if unfit := _unfit(wanted, bundle._tensors()):
                return unfit
            loaded = peft.set_peft_model_state_dict(adapted, bundle._tensors(), low_cpu_mem_usage=True)
            unexpected = loaded.unexpected_keys  # type: ignore[attr-defined]
    except (ValueError, TypeError, NotImplementedError) as error:
        return " ".join(str(error).split())[:300]
    return f"it misreads a key as {unexpected[0]}" if unexpected else None


def _unfit(wanted: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> str | None:
    if lacking := sorted(wanted.keys() - stored.keys()):
        return f"it would also look for {lacking[0]}"
    unfit = [key for key, tensor in stored.items() if key not in wanted or wanted[key].shape != tensor.shape]
    return f"the base has no place for {unfit[0]}" if unfit else None
