"""A frozen model to learn from."""

import gc
import inspect
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora._forward.kernels import attention
from lightning_lora._hub.source import max_positions
from lightning_lora._inspect.checkpoint import PickleOnlyError, read_checkpoint
from lightning_lora._memory.activations import inference_bytes
from lightning_lora._memory.parameter_count import base_size
from lightning_lora._models.base import Base
from lightning_lora._models.nf4.quantize import base_dtype
from lightning_lora._models.structure import adapter_layers, embedding_rows, features, linear_layers
from lightning_lora._system.devices import DTYPES, choose_device, parse_dtype
from lightning_lora._system.logging import quietly
from lightning_lora._system.transformers_internals import attention_implementations
from lightning_lora.errors import UserError, check_choice, check_number

Ids = Tensor | np.ndarray | Sequence[Sequence[int]]

SAME_MODEL = "The teacher is the very model that is being trained. Give it a copy, or its name."


class SafeTensorsTeacher:
    """A frozen causal language model, from a folder or a hub id, whose weights load on first use.

    It is no `nn.Module`, so a module that holds it does not train, save, move or synchronize it.
    A model given as an object is frozen, moved, cast and quantized in place.
    """

    def __init__(
        self,
        base: str | os.PathLike[str] | nn.Module,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        quantize: str | None = None,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        allow_pickle: bool = False,
    ) -> None:
        check_choice("quantize", quantize, (None, "nf4"))
        if not isinstance(base, str | os.PathLike | nn.Module):
            raise UserError(f"A teacher is a hub id, a folder or a loaded model, not a {type(base).__name__}.")
        if not isinstance(base, nn.Module) and os.path.isdir(folder := os.path.expanduser(base)):
            base = os.path.abspath(folder)  # the working directory may change before the weights load
        self._arguments = (base, revision, trust_remote_code, allow_pickle)
        self._base = Base(*self._arguments)
        self._dtype = parse_dtype(dtype)
        self._device = None if device == "auto" else choose_device(device)
        self._model: PreTrainedModel | None = None
        self._loaded_dtype: torch.dtype | None = None
        self._float_experts = False
        self.quantize = quantize

    def __getstate__(self) -> dict[str, object]:
        """Whatever can be read again is left out, weights above all."""
        return vars(self) | {"_base": Base(*self._arguments), "_model": None, "_loaded_dtype": None}

    @property
    def config(self) -> PreTrainedConfig:
        return self._base.config

    @property
    def skeleton(self) -> PreTrainedModel:
        """The model's modules and shapes. One that is named has no weights here."""
        return self._base.skeleton

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self._base.tokenizer

    @property
    def num_layers(self) -> int:
        return self.config.get_text_config().num_hidden_layers

    @property
    def hidden_size(self) -> int:
        return self.config.get_text_config().hidden_size

    @property
    def num_parameters(self) -> int:
        """Tied weights count once, and NF4 weights at their real size."""
        return base_size(self.skeleton, torch.float32, to_quantize=False)[0]

    @cached_property
    def tensor_names(self) -> list[str]:
        """As the safetensors files have them. For a model object or an allowed pickle, as its state dict does."""
        if self._base.given is None:
            try:
                return sorted(read_checkpoint(self._base.source.name, self._base.source.commit()).tensors)
            except PickleOnlyError:
                if not self._base.source.allow_pickle:
                    raise
        return sorted(self.skeleton.state_dict())

    def weight_bytes(self, dtype: torch.dtype | None = None) -> int:
        """What the weights take after `load(device, dtype)`."""
        return base_size(
            self.skeleton,
            self._choose_dtype(dtype),
            to_quantize=self._is_nf4,
            float_experts=self._float_experts or not (self.quantize or self._base.has_nf4_experts),
            stored_nf4=self._base.nf4_sizes,
        )[1]

    def estimate_memory(
        self, batch_size: int, length: int, *, hidden_states: bool = False, attentions: bool = False
    ) -> int:
        """The peak bytes of the weights and one call: for logits, or else of the method that the flag names."""
        check_number("batch_size", batch_size, at_least=1, whole=True)
        check_number("length", length, at_least=1, whole=True)
        width, config = self._choose_dtype(None).itemsize, self.skeleton.config.get_text_config()
        work = inference_bytes(config, int(batch_size), int(length), width, hidden_states, attentions)
        if self._is_nf4:  # one layer at a time is unpacked
            work += width * max((math.prod(features(m)) for m in linear_layers(self.skeleton).values()), default=0)
        return self.weight_bytes() + work

    @property
    def model(self) -> PreTrainedModel:
        """The transformers model, loaded if it was not."""
        return self.load() if self._model is None else self._model

    def load(self, device: str | torch.device | None = None, dtype: torch.dtype | None = None) -> PreTrainedModel:
        """Load or move the model, and return it. `dtype` counts only where the teacher's own is "auto"."""
        present = self._base.given if self._model is None else self._model
        if present is not None and adapter_layers(present):
            raise UserError(SAME_MODEL)
        place = choose_device(device or self._device or (None if present is None else present.device))
        chosen = self._choose_dtype(dtype)
        if self._model is None or chosen != self._loaded_dtype:
            if self._model is not None:  # read again, since a cast cannot bring back what an earlier one rounded off
                self._model = present = None
                gc.collect()  # a patched model refers to itself
            with torch.random.fork_rng(devices=[]):
                self._model = self._base.load(self.quantize, chosen, place, float_experts=self._float_experts)
            self._loaded_dtype = chosen
            self._base.given_experts.clear()
        # transformers' own `to` refuses some quantized models, though their layers are ours by now.
        return nn.Module.to(self._model, place).requires_grad_(False).eval()

    def __call__(self, input_ids: Ids, attention_mask: Ids | None = None, **inputs: Any) -> Tensor:
        """The logits, (rows, length, vocabulary), on the teacher's device. `inputs` go to the model."""
        return self._run(input_ids, attention_mask, inputs).logits

    def hidden_states(self, input_ids: Ids, attention_mask: Ids | None = None, **inputs: Any) -> tuple[Tensor, ...]:
        """The embeddings and then each layer's output, (rows, length, hidden). The last is after the final norm."""
        options = self._few_logits() | inputs | {"output_hidden_states": True}
        return tuple(self._run(input_ids, attention_mask, options).hidden_states)

    def attentions(self, input_ids: Ids, attention_mask: Ids | None = None, **inputs: Any) -> tuple[Tensor, ...]:
        """Each attention layer's weights, (rows, heads, length, length)."""
        options = self._few_logits() | inputs | {"output_attentions": True}
        if not (weights := getattr(self._run(input_ids, attention_mask, options), "attentions", None)):
            raise UserError(f"{type(self.model).__name__} gives no attention weights.")
        return tuple(weights)

    @property
    def _is_nf4(self) -> bool:
        return bool(self.quantize) or self._base.is_nf4

    def _choose_dtype(self, offered: torch.dtype | None) -> torch.dtype:
        """With nothing else to go by, the checkpoint's own, as in transformers."""
        if chosen := self._dtype or (offered and parse_dtype(offered)) or self._loaded_dtype:
            return chosen
        stored = self.config.dtype if self._base.given is None else base_dtype(self._base.given)
        return stored if isinstance(stored, torch.dtype) and stored in DTYPES.values() else torch.float32

    def _few_logits(self) -> dict[str, int]:
        return {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(self.model.forward).parameters else {}

    def _run(self, input_ids: Ids, attention_mask: Ids | None, options: dict[str, Any]) -> Any:
        model = self.model
        inputs = _checked(model, input_ids, attention_mask) | options
        inputs = {key: value.to(model.device) if isinstance(value, Tensor) else value for key, value in inputs.items()}
        with torch.no_grad(), _stock_attention(model, eager=bool(options.get("output_attentions"))):
            try:
                return model(**{"use_cache": False} | inputs | {"return_dict": True})
            except (IndexError, RuntimeError) as error:
                limit, length = max_positions(model.config), inputs["input_ids"].shape[1]
                if limit is None or length <= limit or "memory" in str(error):
                    raise
                raise UserError(f"The teacher takes rows of at most {limit} tokens, not {length}.") from error


def stored_identity(teacher: SafeTensorsTeacher) -> dict[str, object]:
    return teacher._base.identity()


def _checked(model: PreTrainedModel, input_ids: Ids, attention_mask: Ids | None) -> dict[str, Any]:
    try:
        ids = torch.as_tensor(input_ids)
        mask = None if attention_mask is None else torch.as_tensor(attention_mask)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"The teacher takes token ids in rows of one length, and their mask: {error}") from error
    if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
        raise UserError(f"input_ids must be integers of shape (rows, length), not {ids.dtype} of {tuple(ids.shape)}.")
    if mask is not None and mask.ndim <= 2 and mask.shape != ids.shape:
        raise UserError(f"attention_mask has shape {tuple(mask.shape)}, and input_ids {tuple(ids.shape)}.")
    ids, vocabulary = ids.long(), embedding_rows(model)
    if (strays := ids[(ids < 0) | (ids >= vocabulary)]).numel():
        raise UserError(f"The id {int(strays[0])} is not among the teacher's {vocabulary} tokens. Use its tokenizer.")
    return {"input_ids": ids, "attention_mask": mask}


@contextmanager
def _stock_attention(model: PreTrainedModel, *, eager: bool) -> Iterator[None]:
    """Only the eager implementation gives weights, and the packed one of a training run takes no padded batch."""
    before = attention_implementations(model.config)
    if not eager and before[""] != attention.NAME:
        yield
        return
    with quietly():
        model.set_attn_implementation("eager" if eager else model.get_correct_attn_implementation(None))
    try:
        yield
    finally:
        with quietly():
            model.set_attn_implementation(before)


def keep_float_experts(teacher: SafeTensorsTeacher) -> None:
    """For a run whose teacher was in NF4 but for its experts. Call it before the teacher loads."""
    teacher._float_experts = True
