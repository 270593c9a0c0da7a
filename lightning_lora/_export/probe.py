"""What the trained model gave for some fixed tokens, kept with an export so that it can be checked later."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora._adapters.inject import without_adapters
from lightning_lora._chat.clock import stopped_clock
from lightning_lora._chat.prompting import Prompter
from lightning_lora._export.peft_config import read_json
from lightning_lora._hub.source import max_positions
from lightning_lora._models.modes import device_of, undisturbed
from lightning_lora._models.nf4.quantize import base_dtype
from lightning_lora._models.structure import adapter_layers, embedding_rows, has_fused_experts
from lightning_lora._models.upcast import Widened
from lightning_lora._system.devices import dtype_name
from lightning_lora._system.logging import quietly
from lightning_lora.errors import UserError

# Not safetensors, since some servers load every such file in a model's folder as weights.
PROBE_FILE = "probe.json"

_CHAT = [
    {"role": "user", "content": "Name a river, and say what 12 + 30 is."},
    {"role": "assistant", "content": "The Nile is a river in Africa, and 12 + 30 = 42."},
    {"role": "user", "content": "Thanks! Describe a caf\u00e9."},
]
_TEXT = " ".join(turn["content"] for turn in _CHAT) + "\n\n  \tUPPER lower 3.14159 e\u0301 \u4e16\u754c \U0001f600"
_LONGEST, _CHOICES = 96, 12


@dataclass
class Probe:
    input_ids: list[int]
    choices: list[list[int]]  # at each position, the next tokens that the trained model liked best
    tuned: list[list[float]]  # their log-probabilities
    base: list[list[float]]  # the same with the adapters off
    arithmetic: str  # the dtype in which they were computed
    device: str
    layers: dict[str, list[float]]  # the sketch of each layer's update; empty for PEFT's own layers
    digests: dict[str, str]  # of the tokenizer and its template

    @classmethod
    def take(cls, model: Any, tokenizer: Any, data: Mapping[str, Any]) -> "Probe":
        """Where the model is sharded, every rank must call this."""
        ids = _fixed_ids(model, tokenizer)
        with undisturbed(model), quietly(), torch.autocast(device_of(model).type, enabled=False):
            try:
                # 16-bit arithmetic is noisy enough to hide a damaged layer, or all of a small adapter.
                arithmetic, (tuned, base) = torch.float32, _with_and_without(model, ids, widen=True)
            except (RuntimeError, TypeError):  # the architecture has a product that insists on one dtype
                arithmetic, (tuned, base) = base_dtype(model), _with_and_without(model, ids, widen=False)
        choices = tuned.topk(min(_CHOICES, tuned.shape[1])).indices
        layers = {
            path: sketch(layer.lora_A.weight, layer.lora_B.weight, layer.scale)
            for path, layer in adapter_layers(model).items()
        }
        return cls(
            ids,
            choices.tolist(),
            tuned.gather(1, choices).double().round(decimals=6).tolist(),
            base.gather(1, choices).double().round(decimals=6).tolist(),
            dtype_name(arithmetic),
            device_of(model).type,
            layers,
            tokenizer_digests(tokenizer, data),
        )

    @classmethod
    def read(cls, folder: Path) -> "Probe":
        try:
            probe = cls(**read_json(folder / PROBE_FILE))
            tables = torch.tensor([probe.choices, probe.tuned, probe.base])
            if tables.shape[1] != len(probe.input_ids) or not isinstance(probe.layers | probe.digests, dict):
                raise ValueError("its parts differ in size")
        except (OSError, TypeError, ValueError, IndexError, RuntimeError) as error:
            raise UserError(f"{folder / PROBE_FILE} is missing or damaged ({error}).") from error
        return probe

    def write(self, folder: Path) -> None:
        (folder / PROBE_FILE).write_text(json.dumps(asdict(self)) + "\n", encoding="utf-8")

    def ask(self, model: Any) -> Tensor:
        """Another model's log-probabilities for the same choices; NaN where its vocabulary is too small."""
        choices = torch.tensor(self.choices)
        if max(*self.input_ids, int(choices.max())) >= model.get_input_embeddings().weight.shape[0]:
            return torch.full(choices.shape, torch.nan)
        widen = self.arithmetic == "float32" and base_dtype(model) != torch.float32
        with undisturbed(model), quietly(), Widened() if widen else nullcontext():
            return _log_probabilities(model, self.input_ids).gather(1, choices)

    def rounds_in(self, model: nn.Module) -> bool:
        """Whether a 16-bit model keeps some of its own rounding when it is asked in fp32."""
        if self.arithmetic != "float32" or base_dtype(model) == torch.float32:
            return False
        with undisturbed(model), quietly(), Widened() as widened:
            _log_probabilities(model, [token % embedding_rows(model) for token in self.input_ids[:2]])
        return widened.rounded or has_fused_experts(model)


def drift(found: Any, expected: Any) -> float:
    """The root mean square of the differences in log-probability."""
    return float((torch.as_tensor(found) - torch.as_tensor(expected)).square().mean().sqrt())


def sketch(a: Any, b: Any, scale: float) -> list[float]:
    """The norm of a layer's update, and four fixed projections of it. The update itself is never formed."""
    a, b = (m.full_tensor() if hasattr(m, "full_tensor") else m for m in (a, b))
    a, b = a.detach().cpu().double(), b.detach().cpu().double() * scale
    rates = torch.tensor([[0.7], [1.1], [1.9], [2.3]], dtype=torch.float64)
    left, right = (torch.sin(rates * torch.arange(1, size + 1).square()) for size in (len(b), a.shape[1]))
    norm = ((b.T @ b) * (a @ a.T)).sum().clamp(min=0).sqrt()
    return [float(norm), *((left @ b) * (right @ a.T)).sum(1).tolist()]


def tokenizer_digests(tokenizer: Any, data: Mapping[str, Any]) -> dict[str, str]:
    if tokenizer is None:
        return {}
    encoded = [tokenizer.encode(_TEXT, add_special_tokens=False, verbose=False), tokenizer.eos_token_id]
    template = tokenizer.chat_template
    if isinstance(template, dict) and list(template) == ["default"]:
        template = template["default"]
    parts = {
        "tokenizer": [sorted(tokenizer.get_vocab().items()), encoded],
        # Saving and loading may change the template's line ends, which Jinja treats alike.
        "template": [json.dumps(template, sort_keys=True).replace("\\r\\n", "\\n"), _chat_ids(tokenizer, data)],
    }
    return {name: hashlib.sha256(json.dumps(part).encode()).hexdigest() for name, part in parts.items()}


def _chat_ids(tokenizer: Any, data: Mapping[str, Any]) -> list[int] | None:
    """The chat goes to the template as it is, with none of our rewrites, since stored digests depend on that."""
    if tokenizer is None:
        return Prompter(None).encode(_CHAT)
    if not tokenizer.chat_template:
        return None
    options = {"add_generation_prompt": True, "tokenize": False, **(data.get("chat_template_kwargs") or {})}
    try:
        template = stopped_clock(date(2000, 1, 1)) + tokenizer.get_chat_template()
        text = tokenizer.apply_chat_template(_CHAT, chat_template=template, **options)
    except Exception:  # a template is a program, and can fail in any way
        return None
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _fixed_ids(model: Any, tokenizer: Any) -> list[int]:
    # Template arguments may hold the user's own text, so they stay out.
    ids = _chat_ids(tokenizer, {}) or Prompter(tokenizer, raw=True).encode(_TEXT)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    return [token % vocabulary for token in ids[: min(_LONGEST, max_positions(model.config) or _LONGEST)]]


def _with_and_without(model: Any, ids: list[int], *, widen: bool) -> tuple[Tensor, Tensor]:
    with Widened() if widen and base_dtype(model) != torch.float32 else nullcontext():
        tuned = _log_probabilities(model, ids)
        with without_adapters(model):
            return tuned, _log_probabilities(model, ids)


def _log_probabilities(model: Any, ids: list[int]) -> Tensor:
    tokens = torch.tensor([ids], device=device_of(model))
    logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False, return_dict=True).logits
    return logits[0, -len(ids) :].float().log_softmax(-1).cpu()  # (positions, vocabulary)
