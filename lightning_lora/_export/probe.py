"""`probe.json`: the trained model's outputs for fixed tokens, which `verify` compares with."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from lightning_lora._adapters.base import Adapter
from lightning_lora._adapters.parts import without_adapters
from lightning_lora._chat.conversation import Conversation
from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._chat.prompter import Prompter
from lightning_lora._chat.render import ChatRenderer
from lightning_lora._chat.values import BadRowError
from lightning_lora._export.bundle import gather_to_cpu
from lightning_lora._export.probe_image import image_inputs
from lightning_lora._hub.source import max_positions
from lightning_lora._models.experts.storage import expert_layers, experts_in_float32, other_experts
from lightning_lora._models.modes import UpcastMode, evaluating
from lightning_lora._models.nf4.quantize import base_dtype
from lightning_lora._models.structure import adapter_layers, device_of, embedding_rows, has_fused_experts
from lightning_lora._system.devices import dtype_name
from lightning_lora._system.files import read_json
from lightning_lora._system.logging import quietly
from lightning_lora.errors import UserError

PROBE_FILE = "probe.json"  # not safetensors, since some servers load every such file as weights

_CHAT = [
    {"role": "user", "content": "Name a river, and say what 12 + 30 is."},
    {"role": "assistant", "content": "The Nile is a river in Africa, and 12 + 30 = 42."},
    {"role": "user", "content": "Thanks! Describe a caf\u00e9."},
]
_TEXT = " ".join(turn["content"] for turn in _CHAT) + "\n\n  \tUPPER lower 3.14159 e\u0301 \u4e16\u754c \U0001f600"
_MAX_TOKENS = 96
_TOP_K = 12


@dataclass
class Probe:
    input_ids: list[int]
    choices: list[list[int]]  # at each position, the trained model's likeliest next tokens
    tuned: list[list[float]]  # their log-probabilities
    base: list[list[float]]  # the same with the adapters off
    arithmetic: str  # the dtype in which they were computed
    device: str
    layers: dict[str, list[float]]  # each layer's `sketch`; empty for a PeftModel
    digests: dict[str, str]  # of the tokenizer and its template
    modules: dict[str, str] = field(default_factory=dict)  # the digest of each one that is saved whole
    upcast_experts: bool = False  # whether fused experts had that arithmetic too, and not the model's dtype
    image_inputs: Mapping[str, Tensor] = field(
        default_factory=dict
    )  # a whole prompt that ends with the ids; not stored

    @classmethod
    def take(cls, model: nn.Module, tokenizer: PreTrainedTokenizerBase | None, prompt: PromptFormat | None) -> "Probe":
        """Where the model is sharded, every rank must call this."""
        # It holds none of the user's text.
        ids = _chat_ids(tokenizer, None) or Prompter(tokenizer, raw=True).encode(Conversation(_TEXT))
        length = min(_MAX_TOKENS, max_positions(model.config) or _MAX_TOKENS)  # type: ignore[arg-type]
        ids = [token % embedding_rows(model) for token in ids[:length]]
        if with_image := image_inputs(tokenizer, prompt):
            ids = with_image["input_ids"][0, -_MAX_TOKENS:].tolist()

        def tuned_and_base(*, upcast: bool) -> tuple[Tensor, Tensor]:
            tuned = _log_probs(model, ids, with_image, upcast=upcast)
            with without_adapters(model):
                return tuned, _log_probs(model, ids, with_image, upcast=upcast)

        with torch.autocast(device_of(model).type, enabled=False):
            try:  # 16-bit arithmetic is noisy enough to hide a damaged layer, or all of a small adapter
                (tuned, base), dtype = tuned_and_base(upcast=True), torch.float32
            except (RuntimeError, TypeError):  # the architecture has a matmul that cannot be upcast
                (tuned, base), dtype = tuned_and_base(upcast=False), base_dtype(model)
        choices = tuned.topk(min(_TOP_K, tuned.shape[1])).indices
        return cls(
            input_ids=ids,
            choices=choices.tolist(),
            tuned=tuned.gather(1, choices).double().round(decimals=6).tolist(),
            base=base.gather(1, choices).double().round(decimals=6).tolist(),
            arithmetic=dtype_name(dtype),
            device=device_of(model).type,
            layers={path: sketch(layer.adapter, layer.tensors()) for path, layer in adapter_layers(model).items()},
            digests=tokenizer_digests(tokenizer, prompt),
            upcast_experts=bool(expert_layers(model)),
        )

    @classmethod
    def read(cls, folder: Path) -> "Probe":
        try:
            probe = cls(**read_json(folder / PROBE_FILE))
            tables = torch.tensor([probe.choices, probe.tuned, probe.base])
            if tables.shape[1] != len(probe.input_ids) or not isinstance(
                probe.layers | probe.digests | probe.modules, dict
            ):
                raise ValueError("its parts differ in size")
        except (OSError, TypeError, ValueError, IndexError, RuntimeError) as error:
            raise UserError(f"{folder / PROBE_FILE} is missing or damaged ({error}).") from error
        return probe

    def write(self, folder: Path) -> None:
        content = {
            name: value for name, value in asdict(self).items() if value or name not in ("modules", "upcast_experts")
        }
        del content["image_inputs"]
        (folder / PROBE_FILE).write_text(json.dumps(content) + "\n", encoding="utf-8")

    def log_probs(self, model: nn.Module) -> Tensor:
        """Another model's log-probabilities for the same choices; NaN if its vocabulary is too small."""
        choices = torch.tensor(self.choices)
        if max(*self.input_ids, int(choices.max())) >= embedding_rows(model):
            return torch.full(choices.shape, torch.nan)
        upcast = self.arithmetic == "float32"
        return _log_probs(model, self.input_ids, self.image_inputs, upcast=upcast, experts=self.upcast_experts).gather(
            1, choices
        )

    def rounds_in(self, model: nn.Module) -> bool:
        """Whether a 16-bit model still rounds to 16 bits somewhere when it is run in fp32."""
        if self.arithmetic != "float32" or base_dtype(model) == torch.float32:
            return False
        with UpcastMode() as mode, experts_in_float32(model) if self.upcast_experts else nullcontext():
            _log_probs(model, [token % embedding_rows(model) for token in self.input_ids[-2:]], {}, upcast=False)
        is_exact = self.upcast_experts and self.device == "cpu" and not other_experts(model)
        return mode.rounded or (has_fused_experts(model) and not is_exact)


def drift(found: Tensor | list[list[float]], expected: Tensor | list[list[float]]) -> float:
    """The root mean square of the differences in log-probability."""
    return float((torch.as_tensor(found) - torch.as_tensor(expected)).square().mean().sqrt())


def sketch(adapter: Adapter, tensors: Mapping[str, Tensor]) -> list[float]:
    """The norm and four fixed projections of each product of the adapter's factors, without forming it."""
    rates = torch.tensor([[0.7], [1.1], [1.9], [2.3]], dtype=torch.float64)
    numbers = []
    for b, a in adapter.factors({name: gather_to_cpu(tensor).double() for name, tensor in tensors.items()}):
        left, right = (torch.sin(rates * torch.arange(1, size + 1).square()) for size in (len(b), a.shape[1]))
        norm = ((b.T @ b) * (a @ a.T)).sum().clamp(min=0).sqrt()
        projections = ((left @ b) * (right @ a.T)).sum(1)
        numbers += [float(norm), *projections.tolist()]
    return numbers


def same_sketch(found: list[float], trained: list[float]) -> bool:
    if len(found) != len(trained):
        return False
    ours, theirs = torch.tensor([found, trained]).view(2, -1, 5)  # each (products, 5), with the norm first
    return bool(((ours - theirs).abs() <= 1e-4 * theirs[:, :1]).all())


def tokenizer_digests(tokenizer: PreTrainedTokenizerBase | None, prompt: PromptFormat | None) -> dict[str, str]:
    if tokenizer is None:
        return {}
    encoded = [tokenizer.encode(_TEXT, add_special_tokens=False, verbose=False), tokenizer.eos_token_id]
    template = tokenizer.chat_template
    if isinstance(template, dict) and list(template) == ["default"]:
        template = template["default"]
    parts = {
        "tokenizer": [sorted(tokenizer.get_vocab().items()), encoded],
        # Saving and loading may change the template's line ends, which Jinja treats alike.
        "template": [json.dumps(template, sort_keys=True).replace("\\r\\n", "\\n"), _chat_ids(tokenizer, prompt)],
    }
    return {name: hashlib.sha256(json.dumps(part).encode()).hexdigest() for name, part in parts.items()}


def _chat_ids(tokenizer: PreTrainedTokenizerBase | None, prompt: PromptFormat | None) -> list[int] | None:
    """The chat goes to the template as it is, with none of our rewrites, since stored digests depend on that."""
    if tokenizer is None:
        return Prompter(None).encode(Conversation(_CHAT))
    if not tokenizer.chat_template:
        return None
    try:
        renderer = ChatRenderer(tokenizer, date(2000, 1, 1), (prompt or PromptFormat()).chat_template_kwargs)
        text = renderer.template.render(_CHAT, None, prompt=True)
    except (BadRowError, UserError):
        return None
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _log_probs(
    model: nn.Module, ids: list[int], with_image: Mapping[str, Tensor], *, upcast: bool, experts: bool = True
) -> Tensor:
    """(positions, vocabulary). With `upcast`, a 16-bit model computes in fp32."""
    tokens = torch.tensor([ids], device=device_of(model))
    inputs = {name: one.to(tokens.device) for name, one in with_image.items()}
    inputs = inputs or {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    precision = UpcastMode() if upcast and base_dtype(model) != torch.float32 else nullcontext()
    with evaluating(model), quietly(), precision, experts_in_float32(model) if upcast and experts else nullcontext():
        output = model(**inputs, use_cache=False, return_dict=True)
        return output.logits[0, -len(ids) :].float().log_softmax(-1).cpu()
