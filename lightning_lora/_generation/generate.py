"""Generating answers from a live model or a saved one."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import cached_property

import torch
from transformers import GenerationConfig, PreTrainedModel

from lightning_lora._adapters.inject import without_adapters
from lightning_lora._chat.prompter import Prompt, Prompter
from lightning_lora._export.bundle import PeftAdapterBundle
from lightning_lora._export.install import attach, saved_adapters, vocabulary_size
from lightning_lora._export.saved import GENERATION_FILE, SavedModel
from lightning_lora._generation.complete import Completion, OnCompletion, OnText, Prompts, complete
from lightning_lora._generation.continuous import Limits
from lightning_lora._generation.layers import dequantize_if_it_fits, merge_where_exact
from lightning_lora._generation.request import Sampling
from lightning_lora._hub.source import ModelSource
from lightning_lora._models.load import load_skeleton, load_weights
from lightning_lora._models.structure import embedding_rows
from lightning_lora._models.vocabulary import resize_vocabulary
from lightning_lora._system.devices import best_dtype, choose_device, parse_dtype
from lightning_lora._system.logging import quietly
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError, check_choice

QUANTIZE_CHOICES = ("auto", "nf4", "none")


def answer(model: PreTrainedModel, prompter: Prompter, prompt: Prompt, options: Json) -> str:
    """`options` are those of `LoRAModule.generate`. If the model is sharded, every rank must call this."""
    sampling = sampling_from(options, "system", "tools", "raw", "on_text")
    ids = prompter.encode(prompt, system=options.get("system"), tools=options.get("tools"))
    return complete(model, prompter, [ids], sampling, on_text=options.get("on_text"))[0].text


def sampling_from(options: Json, *other_options: str) -> Sampling:
    names = [field.name for field in fields(Sampling)]
    for name in options:
        check_choice("option", name, [*names, *other_options])
    return Sampling(**{name: value for name, value in options.items() if name in names})


class InferenceModel:
    """The constructor checks everything that needs no weights. They load on first use."""

    def __init__(
        self, saved: SavedModel, *, compare: bool, raw: bool | None, quantize: str, dtype: str, device: str
    ) -> None:
        check_choice("quantize", quantize, QUANTIZE_CHOICES)
        if saved.given_base is not None and not (saved.is_adapter or compare):
            raise UserError(f"{saved.source.name} is a whole model, so --base has a use only with --compare.")
        self._saved, self.compares = saved, compare
        self._device = _usable_device(device)
        in_fp32 = (saved.record.merge or saved.record).dtype == "float32"
        self._dtype = parse_dtype(dtype) or (torch.float32 if in_fp32 else best_dtype(self._device))
        as_trained = saved.record.quantize if saved.is_adapter else None
        self._quantize = {"auto": as_trained, "nf4": "nf4", "none": None}[quantize]
        self._source = saved.whole_model
        self.skeleton = load_skeleton(self._source, self._source.config())
        if saved.is_adapter:
            self._bundle = PeftAdapterBundle.load(saved.folder)
            saved_adapters(self._bundle, self.skeleton)  # checks that they fit
            resize_vocabulary(self.skeleton, vocabulary_size(self._bundle, self.skeleton))
        elif compare:
            saved.base.config()
        if saved.tokenizer is None and saved.record.prompt is None:  # with a record, it was trained on bytes
            raise UserError(f"{saved.source.name} has no tokenizer{', nor has its base' if saved.is_adapter else ''}.")
        self.prompter = Prompter(saved.tokenizer, saved.record.prompt, raw=raw)
        if saved.is_adapter or compare:
            saved.check_base()

    def answer(self, prompt: list[int], sampling: Sampling, on_text: OnText | None = None) -> Json:
        (tuned,) = complete(self.model, self.prompter, [prompt], sampling, on_text=on_text)
        return answer_row(tuned, self.complete([prompt], sampling, as_base=True)[0] if self.compares else None)

    def complete(
        self,
        prompts: Prompts,
        sampling: Sampling,
        *,
        as_base: bool = False,
        limits: Limits | None = None,
        on_completion: OnCompletion | None = None,
    ) -> list[Completion]:
        with self.in_use(as_base=as_base) as model:
            return complete(model, self.prompter, prompts, sampling, limits=limits, on_completion=on_completion)

    @contextmanager
    def in_use(self, *, as_base: bool) -> Iterator[PreTrainedModel]:
        model = self._base_model if as_base else self.model
        with without_adapters(model) if as_base else nullcontext():
            yield model

    def unload(self) -> None:
        """The weights load again if they are needed."""
        for name in ("model", "_base_model"):
            vars(self).pop(name, None)
        gc.collect()

    @property
    def arithmetic(self) -> str:
        """What decides the answers besides the weights."""
        return f"{self._quantize} {self._dtype} {self._device.type}"

    @cached_property
    def model(self) -> PreTrainedModel:
        model = self._load(self._source)
        if self._saved.is_adapter:
            attach(self._bundle, model)
            if not self.compares:
                merge_where_exact(model)
            if (self._saved.folder / GENERATION_FILE).is_file():
                with self._saved.source.loading("generation config"), quietly():
                    model.generation_config = GenerationConfig.from_pretrained(self._saved.folder)
        return model

    @cached_property
    def _base_model(self) -> PreTrainedModel:
        if self._saved.is_adapter:
            return self.model
        base = self._load(self._saved.base)
        resize_vocabulary(base, max(embedding_rows(base), embedding_rows(self.skeleton)))  # for prompts with new tokens
        return base

    def _load(self, source: ModelSource) -> PreTrainedModel:
        float_experts = self._saved.is_adapter and self._saved.record.has_float_experts
        model = load_weights(source, self._quantize, self._dtype, self._device, float_experts=float_experts)
        dequantize_if_it_fits(model, self._dtype)
        return model


def answer_row(tuned: Completion, base: Completion | None) -> Json:
    row: Json = {"answer": tuned.text, "finished": tuned.finished}
    return row if base is None else row | {"base_answer": base.text, "base_finished": base.finished}


def _usable_device(device: str) -> torch.device:
    chosen = choose_device(device)
    try:
        torch.zeros(1, device=chosen).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UserError(f"The device {device} cannot be used here: {str(error).splitlines()[0][:200]}") from error
    return chosen
