"""Generating answers through transformers' `generate`, from a live model or a saved one."""

import gc
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import BaseStreamer

from lightning_lora._adapters.dora import fixed_weights
from lightning_lora._adapters.inject import without_adapters
from lightning_lora._chat.prompter import Prompt, Prompter
from lightning_lora._export.bundle import PeftAdapterBundle
from lightning_lora._export.install import attach, saved_adapters, vocabulary_size
from lightning_lora._export.saved import GENERATION_FILE, SavedModel
from lightning_lora._hub.source import ModelSource, max_positions
from lightning_lora._models.experts.storage import expert_layers, unquantize_experts
from lightning_lora._models.experts.weights import NF4Experts
from lightning_lora._models.load import load_skeleton, load_weights
from lightning_lora._models.modes import evaluating
from lightning_lora._models.nf4.linear import NF4Linear
from lightning_lora._models.sharding import is_sharded
from lightning_lora._models.structure import device_of, embedding_rows, stop_ids
from lightning_lora._models.vocabulary import resize_vocabulary
from lightning_lora._system.devices import best_dtype, choose_device, free_memory, parse_dtype, seed_device
from lightning_lora._system.logging import quietly
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError, check_choice, check_number

Prompts = Sequence[list[int]]
OnText = Callable[[str], object]

_ONE_ANSWER = {"use_cache": True, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
_MIN_TEMPERATURE = 1e-6  # below this, sampling is greedy anyway, or overflows
# A config may turn these on for training. The router's loss fails on a cached step, and the rest cost memory.
_EXTRA_OUTPUTS = ("output_router_logits", "output_attentions", "output_hidden_states")


@dataclass(frozen=True)
class Sampling:
    """Greedy, unless `temperature` is above 0 or `top_k` or `top_p` is given."""

    max_new_tokens: int = 256
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("max_new_tokens", self.max_new_tokens, at_least=1, whole=True)
        if self.temperature is not None:
            check_number("temperature", self.temperature, at_least=0)
        if self.top_k is not None:
            check_number("top_k", self.top_k, at_least=1, whole=True)
        if self.top_p not in (None, 1):
            check_number("top_p", self.top_p, above=0, below=1)
        if self.seed is not None:
            check_number("seed", self.seed, at_least=0, below=2**63, whole=True)

    def arguments(self) -> Json:
        is_greedy = self.temperature is not None and self.temperature < _MIN_TEMPERATURE
        if is_greedy or (self.temperature, self.top_k, self.top_p) == (None, None, None):
            return {"do_sample": False}
        limits = {"top_k": self.top_k or 0, "top_p": float(self.top_p or 1)}
        return {"do_sample": True, "temperature": float(self.temperature or 1), **limits}


class Completion(NamedTuple):
    text: str
    finished: bool  # by a stop token, not by the length limit


def answer(model: PreTrainedModel, prompter: Prompter, prompt: Prompt, options: Json) -> str:
    """`options` are those of `LoRAModule.generate`. If the model is sharded, every rank must call this."""
    sampling = sampling_from(options, "system", "tools", "raw", "on_text")
    ids = prompter.encode(prompt, system=options.get("system"), tools=options.get("tools"))
    return complete(model, prompter, [ids], sampling, options.get("on_text"))[0].text


def sampling_from(options: Json, *other_options: str) -> Sampling:
    names = [field.name for field in fields(Sampling)]
    for name in options:
        check_choice("option", name, [*names, *other_options])
    return Sampling(**{name: value for name, value in options.items() if name in names})


def complete(
    model: PreTrainedModel, prompter: Prompter, prompts: Prompts, sampling: Sampling, on_text: OnText | None = None
) -> list[Completion]:
    """One batch. `on_text` gets a single prompt's answer piece by piece."""
    budget = min(answer_budget(model, ids, sampling.max_new_tokens) for ids in prompts)
    if budget < sampling.max_new_tokens and len(prompts) > 1:  # a long prompt must not cut its neighbours' answers
        return [complete(model, prompter, [ids], sampling)[0] for ids in prompts]
    stops = prompter.stops | set(() if prompter.on_bytes else stop_ids(model.generation_config))
    device, width, pad = device_of(model), max(map(len, prompts)), min(stops, default=0)
    padded = torch.tensor([[pad] * (width - len(ids)) + ids for ids in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device)
    with evaluating(model), fixed_weights(model), quietly():
        seed_device(device, secrets.randbits(63) if sampling.seed is None else sampling.seed)
        output = model.generate(  # type: ignore[operator]
            input_ids=padded,
            attention_mask=mask,
            max_new_tokens=budget,
            eos_token_id=sorted(stops) or None,
            pad_token_id=pad,
            synced_gpus=is_sharded(model),
            streamer=on_text and _Streamer(prompter, prompts[0], stops, on_text),
            **_ONE_ANSWER | sampling.arguments(),
            **{name: False for name in _EXTRA_OUTPUTS if getattr(model.config.get_text_config(), name, False)},
        )
    completions = []
    for ids, tokens in zip(prompts, output[:, width:].tolist(), strict=True):
        end = next((index for index, token in enumerate(tokens) if token in stops), len(tokens))
        completions.append(Completion(prompter.decode(tokens[:end], after=ids), end < len(tokens)))
    return completions


def answer_budget(model: PreTrainedModel, ids: Sequence[int], wanted: int) -> int:
    """How many of the wanted tokens fit after this prompt."""
    positions, vocabulary = max_positions(model.config), embedding_rows(model)
    if max(ids) >= vocabulary:
        raise UserError(f"The prompt holds token id {max(ids)}, but the model's vocabulary has {vocabulary} tokens.")
    if positions is not None and len(ids) >= positions:
        raise UserError(f"The prompt has {len(ids):,} tokens, and fills all of the model's {positions:,} positions.")
    return wanted if positions is None else min(wanted, positions - len(ids))


class _Streamer(BaseStreamer):
    """Sends pieces that add up to the completion. TextStreamer's lack the space before a continuation."""

    def __init__(self, prompter: Prompter, prompt: list[int], stops: set[int], send: OnText) -> None:
        self._prompter, self._prompt, self._stops, self._send = prompter, prompt, stops, send
        self._tokens: list[int] | None = None
        self._sent = 0

    def put(self, value: torch.Tensor) -> None:
        if self._tokens is None:  # the prompt comes first
            self._tokens = []
            return
        self._tokens += [token for token in value.flatten().tolist() if token not in self._stops]
        self._send_new(self._prompter.decode(self._tokens, self._prompt).rstrip("\ufffd"))

    def end(self) -> None:
        self._send_new(self._prompter.decode(self._tokens or [], self._prompt))

    def _send_new(self, text: str) -> None:
        if len(text) > self._sent:
            self._send(text[self._sent :])
            self._sent = len(text)


class InferenceModel:
    """The constructor checks everything that needs no weights. They load on first use."""

    def __init__(
        self, saved: SavedModel, *, compare: bool, raw: bool | None, quantize: str, dtype: str, device: str
    ) -> None:
        check_choice("quantize", quantize, ("auto", "nf4", "none"))
        if saved.given_base is not None and not (saved.is_adapter or compare):
            raise UserError(f"{saved.source.name} is a whole model, so --base has a use only with --compare.")
        self._saved, self.compares = saved, compare
        self._device = _usable_device(device)
        in_fp32 = (saved.record.merge.get("dtype") or saved.record.dtype) == "float32"
        self._dtype = parse_dtype(dtype) or (torch.float32 if in_fp32 else best_dtype(self._device))
        as_trained = saved.record.quantize if saved.is_adapter else None
        self._quantize = {"auto": as_trained, "nf4": "nf4", "none": None}[quantize]
        self._source = saved.base if saved.is_adapter else saved.source
        self.skeleton = load_skeleton(self._source, self._source.config())
        if saved.is_adapter:
            self._bundle = PeftAdapterBundle.load(saved.folder)
            saved_adapters(self._bundle, self.skeleton)  # checks that they fit
            resize_vocabulary(self.skeleton, vocabulary_size(self._bundle, self.skeleton))
        elif compare:
            saved.base.config()
        if saved.tokenizer is None and not saved.record.data:  # with a record, it was trained on bytes
            raise UserError(f"{saved.source.name} has no tokenizer{', nor has its base' if saved.is_adapter else ''}.")
        self.prompter = Prompter(saved.tokenizer, saved.record.data, raw=raw)

    def answer(self, prompts: Sequence[list[int]], sampling: Sampling, on_text: OnText | None = None) -> list[Json]:
        tuned = complete(self.model, self.prompter, prompts, sampling, on_text)
        rows: list[Json] = [{"answer": text, "finished": finished} for text, finished in tuned]
        if self.compares:
            for row, (text, finished) in zip(rows, self.complete_as_base(prompts, sampling), strict=True):
                row |= {"base_answer": text, "base_finished": finished}
        return rows

    def complete_as_base(self, prompts: Prompts, sampling: Sampling) -> list[Completion]:
        with without_adapters(self._base_model):
            return complete(self._base_model, self.prompter, prompts, sampling)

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
    experts = {path: layer for path, layer in expert_layers(model).items() if isinstance(layer, NF4Experts)}
    needed = sum(layer.shape.numel() for layer in (*layers.values(), *experts.values())) * dtype.itemsize
    if needed > free_memory(torch.device("cpu")) / 4:
        return
    unquantize_experts(model, {path: layer.dequantize(dtype) for path, layer in experts.items()})
    for path, layer in layers.items():
        plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
        plain.weight, plain.bias = nn.Parameter(layer.dequantize(dtype), requires_grad=False), layer.bias  # type: ignore[assignment]
        model.set_submodule(path, plain)
