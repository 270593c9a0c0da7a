"""Checking before training that stock PEFT will load the adapter onto the base that it names."""

import json

import torch
from torch import nn
from transformers import PreTrainedModel

from lightning_lora._adapters.lora import LoRA
from lightning_lora._adapters.parts import trained_parts
from lightning_lora._adapters.stored_weights import stored_weights
from lightning_lora._adapters.targets import bypassed_names
from lightning_lora._adapters.tokens import rows_in_use
from lightning_lora._export.bundle import Bundle
from lightning_lora._export.peft_config import without_weights, wrapper_of
from lightning_lora._hub.source import cached_config
from lightning_lora._models.nf4.linear import NF4Linear
from lightning_lora._models.nf4.quantize import float_weights
from lightning_lora._models.structure import adapter_layers, embedding_rows, leaf, saved_modules
from lightning_lora._models.tasks import CAUSAL_LM, stock_class, task_type
from lightning_lora._models.vocabulary import is_tied, resize_vocabulary, vocabulary_layers
from lightning_lora._models.weight_reads import weight_reads
from lightning_lora._system.logging import notice, quietly
from lightning_lora._system.verdicts import remembered_fault
from lightning_lora.errors import UserError

_MAX_LAYERS = 2000  # PEFT's time grows with their square. Only models with unfused experts have more
_OTHER_TARGETS = "Choose other targets."


def check_exportable(model: nn.Module, base: str | None, revision: str | None, *, is_trained: bool) -> None:
    """Weights that are trained already are worth saving even where PEFT will not load them."""
    for name, weight in float_weights(model).items():
        if weight.requires_grad:
            raise UserError(f"{name} is trained, but the adapter would lose it. Freeze it, or use modules_to_save.")
    if problem := export_problem(model, base, revision):
        if not is_trained:
            raise UserError(" ".join(problem))
        notice(f"{problem[0]} The weights are trained already, so they are kept. `merge` needs no PEFT.")
    if differing_scales(model):
        notice("The layers differ in rank or scale. PEFT loads that; vLLM and SGLang need a merged model.")
    say_if_merge_is_needed(model)


def say_if_merge_is_needed(model: nn.Module) -> None:
    adapters = {path: layer.adapter for path, layer in adapter_layers(model).items()}
    extras = [words for placed in trained_parts(model) if (words := placed.part.beyond_lora(placed.path))]
    servers = "vLLM and llama.cpp need" if extras else "vLLM needs"
    extras += ["LoRA on fused weights" for path, adapter in adapters.items() if adapter.parameter_name(path)]
    if extras and task_type(model) == CAUSAL_LM:
        notice(f"The adapter holds {extras[0]}. PEFT loads that; {servers} a merged model.")


def export_problem(model: nn.Module, base: str | None, revision: str | None) -> tuple[str, str] | None:
    """Why the export would not give the trained model, and the way out. PEFT is tried on a base without weights."""
    cls = stock_class(model)
    if cls is None or not isinstance(model, PreTrainedModel):
        Bundle.from_model(model, base, revision=revision)
        return None
    if task_type(model) != CAUSAL_LM:
        bundle = Bundle.from_model(model, base, revision=revision)
        error = _peft_load_error(without_weights(cls, model.config), bundle) if cls is type(model) else None
        return (f"PEFT could not load this adapter: {error.rstrip('.')}.", _OTHER_TARGETS) if error else None
    config = cached_config(base, revision)
    published = config if config is not None and type(config) is type(model.config) else model.config
    stock = wrapper_of(model, config) or without_weights(cls, published)

    bundle = Bundle.from_model(model, base, revision=revision)
    if _records_new_rows(model, embedding_rows(stock)):
        resize_vocabulary(stock, embedding_rows(model))
    if embedding_rows(model) != embedding_rows(stock):
        return (
            f"The model's embeddings have {embedding_rows(model):,} rows, and those of {base} have "
            f"{embedding_rows(stock):,}. This adapter does not record that, so the change would be lost.",
            "Give the larger model to a LoRAModule, and leave train_tokens at auto. Or resize it and save it with its "
            "tokenizer, using save_pretrained, before it gets adapters. Then give that folder as the base.",
        )
    layers = adapter_layers(model)
    sometimes_called = bypassed_names(model) & weight_reads(model).called
    for path, layer in layers.items():
        if leaf(path) in sometimes_called and isinstance(layer.base_layer, NF4Linear):
            return f"PEFT would ignore an adapter on {path}, whose weight the model reads directly.", _OTHER_TARGETS
    if len(layers) > _MAX_LAYERS:
        return None
    error = _peft_load_error(stock, bundle)
    return (f"PEFT could not load this adapter: {error.rstrip('.')}.", _OTHER_TARGETS) if error else None


def _records_new_rows(model: nn.Module, base_rows: int) -> bool:
    """Whether the vocabulary has grown, and the adapter holds every new row of both layers."""
    new, whole = set(range(base_rows, embedding_rows(model))), {*saved_modules(model), *stored_weights(model)}
    is_stored_once = is_tied(model) and stored_weights(model)
    for path, layer in vocabulary_layers(model).items():
        rows = rows_in_use(layer)
        if not (path in whole or is_stored_once or (rows is not None and new <= set(rows.ids))):
            return False
    return bool(new)


def differing_scales(model: nn.Module) -> bool:
    """Whether one `lora_alpha / r` does not describe every layer."""
    settings = [LoRA.from_peft(layer.adapter.peft_config()) for layer in adapter_layers(model).values()]
    return len({(lora.rank, lora.scale) for lora in settings}) > 1


def _peft_load_error(stock: nn.Module, bundle: Bundle) -> str | None:
    layers = {path: f"{type(layer).__module__}.{type(layer).__name__}" for path, layer in stock.named_modules()}
    shapes = {name: list(tensor.shape) for name, tensor in (stock.state_dict() | bundle.peft_state_dict()).items()}
    facts = [layers, shapes, str(stock.config), bundle.peft_config(), bool(bundle.stored)]
    return remembered_fault(facts, lambda: _try_peft(stock, bundle))


def _try_peft(stock: nn.Module, bundle: Bundle) -> str | None:
    import peft  # slow to import

    stored = bundle.peft_state_dict()
    try:
        with quietly(), torch.device("meta"), torch.random.fork_rng(devices=[]):
            config = peft.LoraConfig(**json.loads(json.dumps(bundle.peft_config())))
            adapted = peft.get_peft_model(stock, config, low_cpu_mem_usage=True)
            wanted = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
            accepted = peft.get_peft_model_state_dict(adapted, save_embedding_layers=bool(bundle.stored))
            if missing := wanted.keys() - stored.keys():
                return f"it would also look for {min(missing)}"
            for key, tensor in stored.items():
                if key not in accepted or accepted[key].shape != tensor.shape:
                    return f"the base has no place for {key}"
            loaded = peft.set_peft_model_state_dict(adapted, stored, low_cpu_mem_usage=True)
            unexpected = loaded.unexpected_keys  # type: ignore[attr-defined]
    except (ValueError, TypeError, NotImplementedError) as error:
        return " ".join(str(error).split())[:300]
    return f"it misreads a key as {unexpected[0]}" if unexpected else None
