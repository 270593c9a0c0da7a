"""Writing an adapter's folder: the matrices, and what is needed to use them as they were trained."""

import copy
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save
from torch import nn
from transformers import PreTrainedModel

from lightning_lora._export.bundle import PeftAdapterBundle, whole_on_host
from lightning_lora._export.model_card import CARD_FILE, Loading, adapter_card, is_replaceable, loading_for
from lightning_lora._export.peft_config import CONFIG_FILE, WEIGHTS_FILE, per_layer, read_json
from lightning_lora._export.peft_targets import named_config, stock_class, without_weights, wrapper_of
from lightning_lora._export.probe import PROBE_FILE, Probe
from lightning_lora._export.record import RECORD_FILE, Record
from lightning_lora._export.rslora import weights_metadata, without_rslora
from lightning_lora._models.load import modules_to_skip
from lightning_lora._models.nf4.linear import NF4Linear
from lightning_lora._models.nf4.quantize import base_dtype, is_nf4, is_plain_subclass
from lightning_lora._models.structure import embedding_rows, plain_path, stop_ids
from lightning_lora._models.weight_reads import weight_reads
from lightning_lora._system.devices import dtype_name
from lightning_lora._system.files import Place, exists, whole_folder
from lightning_lora._system.logging import notice, quietly
from lightning_lora.errors import UserError

# What must not outlive the weights that it was written with. Readers start from the last of these.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.jinja")
_OWNED = (WEIGHTS_FILE, PROBE_FILE, RECORD_FILE, CONFIG_FILE)
_LORA_A = re.compile(r"base_model\.model\.(.+)\.lora_(A\.weight|embedding_A)")


@dataclass
class Export:
    """Made on every rank, since that gathers sharded adapters and runs a sharded base, and written on one."""

    model: Any
    base_model: str | None
    revision: str | None
    tokenizer: Any
    tokenizer_files: dict[str, bytes]
    step: int
    data: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if is_peft_model(self.model):
            state = self.model.state_dict()
            trained = {plain_path(name) for name, p in self.model.named_parameters() if p.requires_grad}
            self._state = {key: whole_on_host(v) if plain_path(key) in trained else v for key, v in state.items()}
        else:
            self._bundle = PeftAdapterBundle.from_model(self.model, self.base_model, revision=self.revision)
        self._probe = self._take_probe()

    def write(self, folder: Place) -> None:
        owned = (*_TOKENIZER_FILES, *_OWNED) if self.tokenizer_files else _OWNED  # the user may save their own there
        with whole_folder(folder, owned=owned) as scratch:
            if is_peft_model(self.model):
                self._write_with_peft(scratch)
            else:
                self._bundle.save(scratch)
            for name, content in self.tokenizer_files.items():
                (scratch / name).parent.mkdir(exist_ok=True)
                (scratch / name).write_bytes(content)
            self._write_generation_config(scratch)
            self._record().write(scratch)
            if self._probe is not None:
                self._probe.write(scratch)
            self._write_card(scratch, replace=is_replaceable(folder / CARD_FILE))

    def _take_probe(self) -> Probe | None:
        if not (isinstance(self.model, PreTrainedModel) or is_peft_model(self.model)):
            return None
        try:
            return Probe.take(self.model, self.tokenizer, self.data) if self.model.can_generate() else None
        except Exception as error:  # the adapter matters more than its proof
            notice(f"The adapter is saved without a probe, so verify cannot compare its outputs: {error!r}")
            return None

    def _write_card(self, folder: Path, *, replace: bool) -> None:
        (folder / CARD_FILE).unlink(missing_ok=True)  # PEFT's blank form
        if replace and (folder / CONFIG_FILE).exists():
            config = read_json(folder / CONFIG_FILE)
            has = {"has_tokenizer": self.tokenizer is not None, "rslora": self._uses_rslora()}
            card = adapter_card(config, self._record(), self._loading(), **has)
            (folder / CARD_FILE).write_text(card, encoding="utf-8")

    def _uses_rslora(self) -> bool:
        if is_peft_model(self.model):
            return bool(getattr(self.model.active_peft_config, "use_rslora", False))
        return self._bundle.rslora

    def _loading(self) -> Loading:
        model = self.model.get_base_model() if is_peft_model(self.model) else self.model
        if (kind := stock_class(model)) is None:
            return Loading()
        config = model.config if is_peft_model(self.model) else named_config(self.base_model, self.revision)
        loading = loading_for(config or model.config)
        if is_peft_model(self.model) or not is_nf4(model):
            return loading
        stock = wrapper_of(model, config) or without_weights(kind, model.config)
        quantizes = not any(is_plain_subclass(layer) for layer in stock.modules())
        reads = weight_reads(stock)  # with bitsandbytes' layers, these reads would find packed bytes
        skipped = modules_to_skip(stock, reads.never_called | reads.dtype_read)
        return loading._replace(skip_modules=skipped, quantizes=quantizes)

    def _write_with_peft(self, folder: Path) -> None:
        """PEFT knows its own variants best."""
        self.model.save_pretrained(folder, state_dict=self._state, safe_serialization=True)
        for file in folder.rglob(WEIGHTS_FILE):
            tensors = {plain_path(key): tensor for key, tensor in load_file(file).items()}
            config = read_json(file.with_name(CONFIG_FILE))
            # The keys of adapted parameters do not name them, so PEFT's patterns cannot be spelled out for those.
            patterned = config.get("target_parameters") and (config["rank_pattern"] or config["alpha_pattern"])
            rescale = bool(config.get("use_rslora")) and not patterned
            if rescale:
                paths = {match[1] for key in tensors if (match := _LORA_A.fullmatch(key))}
                ranks = {path: per_layer(config["rank_pattern"], path, config["r"]) for path in sorted(paths)}
                file.with_name(CONFIG_FILE).write_text(json.dumps(without_rslora(config, ranks), indent=2), "utf-8")
            content = save(tensors, metadata=weights_metadata(rslora=rescale))
            del tensors  # they map the file
            file.write_bytes(content)

    def _write_generation_config(self, folder: Path) -> None:
        """The base's, which also stops at the tokens that ended the answers in training."""
        config = copy.deepcopy(getattr(self.model, "generation_config", None))
        if config is None:
            return
        stops = list(dict.fromkeys([*stop_ids(config), *self.data.get("stop_token_ids", [])]))
        config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
        with quietly():
            config.to_json_file(folder / "generation_config.json")

    def _record(self) -> Record:
        nf4 = _nf4_layers(self.model)
        return Record(
            step=self.step,
            quantize="nf4" if nf4 else None,
            dtype=dtype_name(base_dtype(self.model)),
            data=self.data,
            probe=self._probe is not None,
            double_quant=any(nf4.values()),
            nf4_layers=list(nf4),
            vocab_size=embedding_rows(self.model) if self._probe is not None else None,
        )


def exported_step(folder: Place) -> int | None:
    """The step of the adapter in `folder`. None if there is no whole one."""
    try:
        is_whole = all(exists(folder / name) for name in (CONFIG_FILE, WEIGHTS_FILE, RECORD_FILE))
        return read_json(folder / RECORD_FILE).get("step") if is_whole else None
    except UserError:
        return None


def _nf4_layers(model: nn.Module) -> dict[str, bool]:
    """By their paths in the base: whether each has its scales quantized too."""
    layers = {}
    for path, layer in model.named_modules():
        path = plain_path(path).removeprefix("base_model.model.").removesuffix(".base_layer")
        if isinstance(layer, NF4Linear):
            layers[path] = layer.nested_block is not None
        elif hasattr(layer, "quant_state") and getattr(layer.weight, "quant_type", None) == "nf4":
            layers[path] = bool(getattr(layer.weight, "compress_statistics", False))
    return layers


def beyond_a_and_b(model: Any) -> list[str]:
    """What PEFT will save of its model besides plain LoRA matrices: DoRA's vectors, or a whole head."""
    trained = [plain_path(name) for name, parameter in model.named_parameters() if parameter.requires_grad]
    extra = [name for name in trained if ".lora_A." not in name and ".lora_B." not in name]
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return extra + ["the head's whole weight"] * hasattr(head, "lora_A")


def is_peft_model(module: nn.Module) -> bool:
    """Without importing PEFT, which need not be installed."""
    return any(kind.__name__ == "PeftModel" for kind in type(module).__mro__)
