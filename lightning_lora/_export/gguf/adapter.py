"""An adapter alone as the contents of a GGUF file, for `llama-server --lora`."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType, Keys
from torch import Tensor, nn

from lightning_lora._adapters.base import Adapter
from lightning_lora._adapters.experts import ExpertLoRA, RouterLoRA
from lightning_lora._adapters.lora import A, B, LoRA
from lightning_lora._export.gguf.family import Family
from lightning_lora._export.gguf.file import Contents, GGUFFile, Metadata
from lightning_lora._export.gguf.model import storage_metadata
from lightning_lora._export.gguf.prompting import STOP_KEYS, Prompting
from lightning_lora._export.gguf.vocabulary import overrides, splitting_rules
from lightning_lora._export.gguf.weights import Weights
from lightning_lora._export.install import layers_for
from lightning_lora._models.vocabulary import is_tied, vocabulary_layers
from lightning_lora._system.files import AnyPath
from lightning_lora._system.spelling import setting
from lightning_lora.errors import UserError

TEMPLATE_FILE = "chat_template.jinja"
NEEDS_NF4 = "it was trained on the base in NF4, and on a GGUF file of the base it is another model"


def adapter_contents(weights: Weights, kind: GGMLQuantizationType) -> Contents:
    """A file has one alpha, and llama.cpp knows no rsLoRA. So each layer's scale goes into its B, and alpha is 0."""
    layers = layers_for(weights.bundle, weights.skeleton)
    bundle, adapters = weights.bundle, {path: layer.adapter for path, layer in layers.items()}
    whole = [*bundle.modules, *bundle.stored]
    if parts := unservable_parts(weights.family, weights.skeleton, adapters, whole, has_token_rows=bool(bundle.tokens)):
        raise UserError(
            f"llama.cpp cannot take {' or '.join(parts)} in an adapter. {setting('format', 'gguf')} merges that too."
        )
    tensors: dict[str, Tensor] = {}
    for path, (adapter, own) in layers.items():
        assert isinstance(adapter, LoRA)
        a, b = adapter.by_expert(own) if isinstance(adapter, ExpertLoRA) else (own[A], own[B])
        parameter = adapter.parameter_name(path) or f"{path}.weight"
        a = weights.convert_inputs(parameter, a)
        for name, part in weights.convert_outputs(parameter, b * adapter.scale):
            tensors |= {f"{name}.lora_a": a, f"{name}.lora_b": part}
    metadata: Metadata = {Keys.General.TYPE: gguf.GGUFType.ADAPTER, **storage_metadata(kind)}
    metadata |= {Keys.Adapter.TYPE: "lora", Keys.Adapter.LORA_ALPHA: 0.0}
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return Contents(weights.family.name, metadata, shapes, tensors.items())


def write_template(folder: Path, prompting: Prompting) -> None:
    (folder / TEMPLATE_FILE).write_text(prompting.templates()["default"], encoding="utf-8", newline="")


def adapter_flags(base: str, adapter: AnyPath, template: AnyPath, prompting: Prompting) -> list[str]:
    """For llama-server. An adapter's file holds no template, no stop token and no tokenizer."""
    tokenizer, flags = prompting.tokenizer, ["--model", base, "--lora", str(adapter)]
    settings = splitting_rules(tokenizer, starts_with_marker=prompting.starts_with_marker)
    own_stops = [token for token in prompting.trained_stops if token != tokenizer.eos_token_id]
    settings |= dict(zip(STOP_KEYS[1:], own_stops, strict=False))
    if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] and not prompting.adds_bos:
        settings[Keys.Tokenizer.ADD_BOS] = False
    flags += ["--chat-template-file", str(template)]
    return [*flags, "--override-kv", overrides(settings)] if settings else flags


def served_flags(file: GGUFFile, model: Path, prompting: Prompting, scratch: Path) -> list[str]:
    """For llama-server, as `export` prints them. If `file` is an adapter, `model` is its base."""
    if not file.is_adapter:
        return ["--model", str(model)]
    write_template(scratch, prompting)
    adapter = scratch / "adapter.gguf"  # --lora would split a path at its commas
    if "," in str(file.path) and not adapter.exists():
        shutil.copyfile(file.path, adapter)
    return adapter_flags(str(model), adapter if adapter.exists() else file.path, scratch / TEMPLATE_FILE, prompting)


def unservable_parts(
    family: Family, model: nn.Module, adapters: Mapping[str, Adapter], whole: Sequence[str], *, has_token_rows: bool
) -> list[str]:
    """What a run trains that an adapter's file cannot carry. `whole` are the modules that are saved whole."""
    head = list(vocabulary_layers(model))[-1]
    kinds = {type(adapter) for adapter in adapters.values()} - {LoRA, ExpertLoRA, RouterLoRA}
    parts = sorted(kind.__name__ for kind in kinds)
    parts += ["trained token rows"] * has_token_rows
    parts += [f"all of {path}" for path in whole[:1]]
    parts += [f"LoRA on {head}, which is tied to the embeddings"] * (head in adapters and is_tied(model))
    return parts + [f"LoRA on {name}" for name in family.without_lora if any(path.endswith(name) for path in adapters)]
