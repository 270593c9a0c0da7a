"""A saved model or adapter, ready to answer beside its base."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from transformers import GenerationConfig, PreTrainedModel

from lightning_lora._adapters.parts import without_adapters
from lightning_lora._chat.image_format import ImageFormat
from lightning_lora._chat.prompter import Prompter
from lightning_lora._export.bundle import Bundle
from lightning_lora._export.install import attach, saved_adapters, vocabulary_size
from lightning_lora._export.peft_config import WEIGHTS_FILE
from lightning_lora._export.saved import GENERATION_FILE, SavedModel
from lightning_lora._generation.complete import Completion, OnText, complete
from lightning_lora._generation.completer import Completer, LocalCompleter
from lightning_lora._generation.layers import dequantize_if_it_fits, merge_where_exact
from lightning_lora._generation.request import Sampling
from lightning_lora._hub.source import ModelSource
from lightning_lora._models.load import load_skeleton, load_weights
from lightning_lora._models.structure import embedding_rows
from lightning_lora._models.vocabulary import resize_vocabulary
from lightning_lora._system.devices import best_dtype, choose_device, parse_dtype, release_memory
from lightning_lora._system.files import sha256
from lightning_lora._system.logging import quietly
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError, check_choice

QUANTIZE_CHOICES = ("auto", "nf4", "none")


@dataclass(frozen=True)
class Loading:
    quantize: str = "auto"
    dtype: str = "auto"
    device: str = "auto"


class KeptWeights:
    """One loaded model, which outlasts the InferenceModel that asked for it."""

    def __init__(self) -> None:
        self._key: object = None
        self._model: PreTrainedModel | None = None

    def get(self, key: object, load: Callable[[], PreTrainedModel]) -> PreTrainedModel:
        if self._model is None or key != self._key:
            self.free()
            self._model = load()
            self._key = key
        return self._model

    def free(self) -> None:
        self._model = None
        release_memory()


class InferenceModel:
    """The constructor checks everything that needs no weights. They load on first use."""

    def __init__(
        self,
        saved: SavedModel,
        loading: Loading,
        *,
        compare: bool,
        raw: bool | None = None,
        kept: KeptWeights | None = None,
    ) -> None:
        check_choice("quantize", loading.quantize, QUANTIZE_CHOICES)
        if saved.given_base is not None and not (saved.is_adapter or compare):
            raise UserError(
                f"{saved.source.name} is a whole model, so {setting('base')} has a use only with {setting('compare')}."
            )
        self._saved = saved
        self._kept = kept
        self.compares = compare
        self._device = _usable_device(loading.device)
        in_fp32 = (saved.record.merge or saved.record).dtype == "float32"
        self._dtype = parse_dtype(loading.dtype) or (torch.float32 if in_fp32 else best_dtype(self._device))
        as_trained = saved.record.quantize if saved.is_adapter else None
        self._quantize = {"auto": as_trained, "nf4": "nf4", "none": None}[loading.quantize]
        self._source = saved.whole_model
        self.skeleton = load_skeleton(self._source, self._source.config())
        if saved.is_adapter:
            self._bundle = Bundle.load(saved.folder)
            saved_adapters(self._bundle, self.skeleton)  # checks that they fit
            resize_vocabulary(self.skeleton, vocabulary_size(self._bundle, self.skeleton))
        elif compare:
            saved.base.config()
        if saved.tokenizer is None and saved.record.prompt is None:  # with a record, it was trained on bytes
            raise UserError(f"{saved.source.name} has no tokenizer{', nor has its base' if saved.is_adapter else ''}.")
        self.prompter = Prompter(saved.tokenizer, saved.record.prompt, raw=raw, images=self._image_format)
        if saved.is_adapter or compare:
            saved.check_base()
        self.tuned: Completer = LocalCompleter(partial(self.in_use, as_base=False), self.prompter)
        self.base: Completer = LocalCompleter(partial(self.in_use, as_base=True), self.prompter)

    def answer(self, prompt: list[int], sampling: Sampling, on_text: OnText | None = None) -> Json:
        if isinstance(self.tuned, LocalCompleter):
            (tuned,) = complete(self.model, self.prompter, [prompt], sampling, on_text=on_text)
        else:
            (tuned,) = self.tuned.complete([prompt], sampling)
            if on_text is not None:
                on_text(tuned.text)
        return answer_row(tuned, self.base.complete([prompt], sampling)[0] if self.compares else None)

    def _image_format(self) -> ImageFormat:
        """Called for the first prompt with an image, which is encoded before the weights load."""
        self._source = self._source.seeing()
        return self._saved.image_format()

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
        if self._kept is None:
            return self._load_tuned(may_merge=not self.compares)
        adapter = sha256(self._saved.folder / WEIGHTS_FILE) if self._saved.is_adapter else None  # a resume changes it
        key = self._source, adapter, self.arithmetic, self._device
        return self._kept.get(key, partial(self._load_tuned, may_merge=False))

    def _load_tuned(self, *, may_merge: bool) -> PreTrainedModel:
        model = self._load(self._source)
        if self._saved.is_adapter:
            attach(self._bundle, model)
            if may_merge:
                merge_where_exact(model)
            if (self._saved.folder / GENERATION_FILE).is_file():
                with self._saved.source.loading("generation config"), quietly():
                    model.generation_config = GenerationConfig.from_pretrained(self._saved.folder)
        return model

    @cached_property
    def _base_model(self) -> PreTrainedModel:
        if self._saved.is_adapter:
            return self.model
        base = self._load(self._saved.base.seeing() if self._source.with_vision else self._saved.base)
        resize_vocabulary(base, max(embedding_rows(base), embedding_rows(self.skeleton)))  # for prompts with new tokens
        return base

    def _load(self, source: ModelSource) -> PreTrainedModel:
        float_experts = self._saved.is_adapter and self._saved.record.has_float_experts
        model = load_weights(source, self._quantize, self._dtype, self._device, float_experts=float_experts)
        dequantize_if_it_fits(model, self._dtype)
        return model


def answer_row(tuned: Completion, base: Completion | None) -> Json:
    row = answer_fields(tuned)
    return row if base is None else row | answer_fields(base, "base_")


def answer_fields(completion: Completion, prefix: str = "") -> Json:
    fields = {"answer": completion.text, "finished": completion.finished, "confidence": completion.confidence}
    return {prefix + name: value for name, value in fields.items() if value is not None}


def _usable_device(device: str) -> torch.device:
    chosen = choose_device(device)
    try:
        torch.zeros(1, device=chosen).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UserError(f"The device {device} cannot be used here: {str(error).splitlines()[0][:200]}") from error
    return chosen
