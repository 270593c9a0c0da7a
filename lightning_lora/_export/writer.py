"""Writing an adapter's folder: the weights, and what is needed to use them as they were trained."""

import copy
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard, cast

from safetensors.torch import load_file, save
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora._adapters.lora import A, LoRA
from lightning_lora._adapters.tokens import rows_in_use
from lightning_lora._export import peft_config
from lightning_lora._export.bundle import Bundle, gather_to_cpu
from lightning_lora._export.card_results import validated, with_results
from lightning_lora._export.model_card import CARD_FILE, LoadOptions, adapter_card, is_replaceable
from lightning_lora._export.peft_config import CONFIG_FILE, KEY_PREFIX, WEIGHTS_FILE
from lightning_lora._export.probe import PROBE_FILE, Probe
from lightning_lora._export.tokenizer_files import write_files, write_templates
from lightning_lora._export.whole_modules import module_digests
from lightning_lora._hub.source import PROCESSOR_FILES, cached_config
from lightning_lora._models.experts.storage import nf4_experts
from lightning_lora._models.load import modules_to_skip
from lightning_lora._models.nf4.linear import NF4Linear
from lightning_lora._models.nf4.quantize import base_dtype, is_nf4, is_plain_subclass
from lightning_lora._models.quantized.load import skips_as_stored
from lightning_lora._models.structure import embedding_rows, output_head, plain_path, stop_ids
from lightning_lora._models.tasks import CAUSAL_LM, stock_class, task_type
from lightning_lora._models.vision import find_family
from lightning_lora._models.weight_reads import weight_reads
from lightning_lora._stored.adapter_record import RECORD_FILE, AdapterRecord, DtypeName, Training
from lightning_lora._stored.lookup import remember_run
from lightning_lora._stored.run_record import RunRecord
from lightning_lora._system.devices import dtype_name
from lightning_lora._system.files import (
    AnyPath,
    atomic_folder,
    exists,
    local_copy,
    read_json,
)
from lightning_lora._system.logging import notice, quietly
from lightning_lora.errors import UserError

if TYPE_CHECKING:
    from peft import PeftModel

# These must not outlive the weights that they were written with. The config comes last: readers start from it.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.jinja")
_OWNED = (WEIGHTS_FILE, PROBE_FILE, RECORD_FILE, CONFIG_FILE)


@dataclass
class Export:
    """Create it on every rank, since that gathers sharded adapters and runs a sharded base. Write it on one."""

    model: nn.Module
    base_model: str | None
    revision: str | None
    tokenizer: PreTrainedTokenizerBase | None
    tokenizer_files: dict[str, bytes]
    known: AdapterRecord  # all that the model itself does not show
    run: RunRecord | None

    def __post_init__(self) -> None:
        self._weights: _PeftModelWeights | Bundle
        if is_peft_model(self.model):
            self._weights = _PeftModelWeights(self.model)
        else:
            self._weights = Bundle.from_model(self.model, self.base_model, revision=self.revision)
        self._probe = self._take_probe()

    def write(self, folder: AnyPath) -> None:
        record = self._record()
        owned = list(_TOKENIZER_FILES if self.tokenizer_files else ())  # else the tokenizer is the user's
        owned += () if record.prompt is None else PROCESSOR_FILES
        with atomic_folder(folder, owned=[*owned, *_OWNED]) as scratch:
            self._weights.save(scratch)
            write_files(self.tokenizer_files, scratch)
            write_templates(scratch, self.tokenizer, record.prompt)
            self._write_generation_config(scratch)
            record.write(scratch)
            if self._probe is not None:
                self._probe.write(scratch)
            if is_replaceable(folder / CARD_FILE) and (scratch / CONFIG_FILE).exists():
                config = read_json(scratch / CONFIG_FILE)
                card = adapter_card(config, record, self._load_options(), rslora=self._weights.rslora)
                (scratch / CARD_FILE).write_text(with_results(card, validated(record)), encoding="utf-8")

    def _take_probe(self) -> Probe | None:
        if task_type(self._bare_model) != CAUSAL_LM:
            return None
        try:
            probe = Probe.take(self.model, self.tokenizer, self.known.prompt)
        except Exception as error:  # the adapter must be saved whatever fails here
            notice(f"The adapter is saved without a probe, so verify cannot compare its outputs: {error!r}")
            return None
        if isinstance(self._weights, Bundle):
            probe.modules = module_digests(self._weights.other_parts)
        return probe

    @property
    def _bare_model(self) -> nn.Module:
        return self.model.get_base_model() if is_peft_model(self.model) else self.model

    def _load_options(self) -> LoadOptions:
        has_tokenizer = self.tokenizer is not None
        model = self._bare_model
        cls = stock_class(model)
        if task_type(model) != CAUSAL_LM:
            return LoadOptions.for_task(cls, getattr(model, "config", None), has_tokenizer)
        if cls is None or not isinstance(model, PreTrainedModel):
            return LoadOptions(has_tokenizer)
        if is_peft_model(self.model):
            return LoadOptions.of(model.config, has_tokenizer)
        config = cached_config(self.base_model, self.revision)
        options = LoadOptions.of(config or model.config, has_tokenizer)
        base_rows = getattr(config and config.get_text_config(), "vocab_size", None)
        if base_rows != embedding_rows(model) and isinstance(self._weights, Bundle) and self._weights.other_parts:
            options.vocabulary = embedding_rows(model)
        if is_nf4(model):
            stock = peft_config.wrapper_of(model, config) or peft_config.without_weights(cls, model.config)
            reads = weight_reads(stock)  # in bitsandbytes' layers, these reads would find packed bytes
            options.skip_modules = modules_to_skip(stock, reads.never_called | reads.dtype_read)
            options.can_quantize = not any(map(is_plain_subclass, stock.modules()))
            if config is not None and not skips_as_stored(config, stock, _nf4_layers(model)):
                options.can_quantize = False
        return options

    def _write_generation_config(self, folder: Path) -> None:
        """The base's config, which also stops at the tokens that ended the answers in training."""
        if (config := copy.deepcopy(getattr(self.model, "generation_config", None))) is None:
            return
        stops = list(dict.fromkeys([*stop_ids(config), *self.known.stop_token_ids]))
        config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
        with quietly():
            config.to_json_file(folder / "generation_config.json")

    def _record(self) -> AdapterRecord:
        nf4 = _nf4_layers(self.model)
        return replace(
            self.known,
            run=remember_run(self.run),
            quantize="nf4" if nf4 else None,
            dtype=cast(DtypeName, dtype_name(base_dtype(self.model))),
            probe=self._probe is not None,
            double_quant=any(nf4.values()),
            nf4_layers=list(nf4),
            has_vision=find_family(self._bare_model) is not None,
            trains_head=_trains_head(self._bare_model),
            nf4_experts=nf4_experts(self.model),
            vocab_size=embedding_rows(self.model) if self._probe is not None else None,
        )


class _PeftModelWeights:
    """PEFT saves its own models, since it knows all of its variants."""

    def __init__(self, model: "PeftModel") -> None:
        self._model, self._state = model, model.state_dict()
        trained = set(_trained_names(model))
        self._state |= {key: gather_to_cpu(value) for key, value in self._state.items() if plain_path(key) in trained}
        self.rslora = bool(getattr(model.active_peft_config, "use_rslora", False))

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(str(folder), state_dict=self._state, safe_serialization=True)
        (folder / CARD_FILE).unlink(missing_ok=True)  # PEFT's blank form
        for file in folder.rglob(WEIGHTS_FILE):
            tensors = {plain_path(key): tensor for key, tensor in load_file(file).items()}
            config = read_json(file.with_name(CONFIG_FILE))
            # The keys of adapted parameters do not name them, so their patterns cannot be rewritten.
            has_patterns = config.get("target_parameters") and (config["rank_pattern"] or config["alpha_pattern"])
            rescale = bool(config.get("use_rslora")) and not has_patterns
            if rescale:
                ends = (f".{A}", ".lora_embedding_A")
                paths = {key.removesuffix(end) for key in tensors for end in ends if key.endswith(end)}
                config = peft_config.without_rslora(config, [path.removeprefix(KEY_PREFIX) for path in sorted(paths)])
                file.with_name(CONFIG_FILE).write_text(json.dumps(config, indent=2), encoding="utf-8")
            content = save(tensors, metadata=peft_config.weights_metadata(rslora=rescale))
            del tensors  # they map the file
            file.write_bytes(content)


def optimizer_settings(optimizers: Sequence[Optimizer]) -> Training:
    """A group's own rate is wherever the schedule has left it."""
    if len(optimizers) != 1:
        return Training()
    (optimizer,) = optimizers
    first = optimizer.param_groups[0]
    lr = float(first.get("initial_lr", optimizer.defaults.get("lr")) or 0)
    weight_decay = float(first.get("weight_decay") or 0)
    return Training(optimizer=type(optimizer).__name__, lr=lr or None, weight_decay=weight_decay or None)


def replace_adapter(source: AnyPath, target: AnyPath) -> None:
    """Copies one export over another, without the adapters of earlier steps."""
    with atomic_folder(target, owned=_OWNED) as scratch:
        shutil.copytree(local_copy(source), scratch, ignore=shutil.ignore_patterns("step-*", ".*"), dirs_exist_ok=True)
        if not is_replaceable(target / CARD_FILE):
            (scratch / CARD_FILE).unlink(missing_ok=True)


def exported_step(folder: AnyPath) -> int | None:
    """The step of the adapter in `folder`. None if there is no complete one."""
    try:
        is_complete = all(exists(folder / name) for name in (CONFIG_FILE, WEIGHTS_FILE, RECORD_FILE))
        return read_json(folder / RECORD_FILE).get("step") if is_complete else None
    except UserError:
        return None


def non_lora_weights(model: nn.Module) -> list[str]:
    """What PEFT will save of its model besides plain LoRA matrices: DoRA's vectors, or a whole head."""
    plain = {name.removesuffix(".weight") for name in LoRA.tensor_names}
    extra = [name for name in _trained_names(model) if plain.isdisjoint(name.split("."))]
    if hasattr(output_head(model), "base_layer"):
        extra.append("the head's whole weight")
    return extra


def is_peft_model(module: nn.Module) -> TypeGuard["PeftModel"]:
    """Without importing PEFT, which is slow."""
    return any(cls.__name__ == "PeftModel" for cls in type(module).__mro__)


def _trained_names(model: nn.Module) -> list[str]:
    return [plain_path(name) for name, parameter in model.named_parameters() if parameter.requires_grad]


def _nf4_layers(model: nn.Module) -> dict[str, bool]:
    """Whether each NF4 layer uses double quantization, by its path in the base."""
    layers = {}
    for path, layer in model.named_modules():
        path = plain_path(path).removeprefix(KEY_PREFIX).removesuffix(".base_layer")
        if isinstance(layer, NF4Linear):
            layers[path] = layer.nested_block is not None
        elif hasattr(layer, "quant_state") and getattr(layer.weight, "quant_type", None) == "nf4":
            layers[path] = bool(getattr(layer.weight, "compress_statistics", False))
    return layers


def _trains_head(model: nn.Module) -> bool:
    head = output_head(model)
    return head is not None and (rows_in_use(head) is not None or any(p.requires_grad for p in head.parameters()))
