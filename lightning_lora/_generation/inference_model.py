"""A saved adapter or model, loaded for generation."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from lightning_lora._adapters.inject import inject, without_adapters
from lightning_lora._chat.render import Prompter
from lightning_lora._export.bundle import PeftAdapterBundle, install, saved_adapters
from lightning_lora._export.saved import GENERATION_FILE, SavedModel
from lightning_lora._generation.generate import OnText, Sampling, complete
from lightning_lora._hub.source import ModelSource
from lightning_lora._models.load import load_skeleton, load_weights
from lightning_lora._models.nf4.linear import NF4Linear
from lightning_lora._system.devices import best_dtype, choose_device, free_memory, parse_dtype
from lightning_lora._system.logging import quietly
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError, check_choice


class InferenceModel:
    """The constructor checks everything that needs no weights. They load on first use."""

    def __init__(
        self, saved: SavedModel, *, compare: bool, raw: bool | None, quantize: str, dtype: str, device: str
    ) -> None:
        check_choice("quantize", quantize, ("auto", "nf4", "none"))
        if saved.given_base is not None and not (saved.is_adapter or compare):
            raise UserError(f"{saved.source.name} is a whole model, so --base has a use only with --compare.")
        self._saved, self._compare = saved, compare
        self._device = _usable_device(device)
        in_fp32 = (saved.record.merge.get("dtype") or saved.record.dtype) == "float32"
        self._dtype = parse_dtype(dtype) or (torch.float32 if in_fp32 else best_dtype(self._device))
        as_trained = saved.record.quantize if saved.is_adapter else None
        self._quantize = {"auto": as_trained, "nf4": "nf4", "none": None}[quantize]
        self._source = saved.base if saved.is_adapter else saved.source
        self.skeleton = load_skeleton(self._source, self._source.config())
        if saved.is_adapter:
            self._bundle = PeftAdapterBundle.load(saved.folder)
            self._sizes = saved_adapters(self._bundle, self.skeleton)
        elif compare:
            saved.base.config()
        if saved.tokenizer is None and not saved.record.data:  # with a record, it was trained on bytes
            raise UserError(f"{saved.source.name} has no tokenizer{', nor has its base' if saved.is_adapter else ''}.")
        self.prompter = Prompter(saved.tokenizer, saved.record.data, raw=raw)

    def answer(self, prompts: Sequence[list[int]], sampling: Sampling, on_text: OnText | None = None) -> list[Json]:
        tuned = complete(self.model, self.prompter, prompts, sampling, on_text)
        rows: list[Json] = [{"answer": text, "finished": finished} for text, finished in tuned]
        if self._compare:
            with without_adapters(self.model):
                plain = complete(self._base_model, self.prompter, prompts, sampling)
            for row, (text, finished) in zip(rows, plain, strict=True):
                row |= {"base_answer": text, "base_finished": finished}
        return rows

    @cached_property
    def model(self) -> PreTrainedModel:
        model = self._load(self._source)
        if self._saved.is_adapter:
            inject(model, self._sizes)
            install(self._bundle, model)
            if (self._saved.folder / GENERATION_FILE).is_file():
                with self._saved.source.loading("generation config"), quietly():
                    model.generation_config = GenerationConfig.from_pretrained(self._saved.folder)
        return model

    @cached_property
    def _base_model(self) -> PreTrainedModel:
        return self.model if self._saved.is_adapter else self._load(self._saved.base)

    def _load(self, source: ModelSource) -> PreTrainedModel:
        model = load_weights(source, self._quantize, self._dtype, self._device)
        if self._device.type == "cpu":
            _dequantize_if_it_fits(model, self._dtype)
        return model


def _usable_device(device: str) -> torch.device:
    chosen = choose_device(device)
    try:
        torch.zeros(1, device=chosen).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UserError(f"The device {device} cannot be used here: {str(error).splitlines()[0][:200]}") from error
    return chosen


def _dequantize_if_it_fits(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """On a CPU, dequantizing every weight again for each token would take most of the time."""
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, NF4Linear)}
    needed = sum(layer.in_features * layer.out_features for layer in layers.values()) * dtype.itemsize
    if needed > free_memory(torch.device("cpu")) / 4:
        return
    for path, layer in layers.items():
        plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
        plain.weight, plain.bias = nn.Parameter(layer.dequantize(dtype), requires_grad=False), layer.bias  # type: ignore[assignment]
        model.set_submodule(path, plain)
