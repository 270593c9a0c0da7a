"""What a LoRAModule holds and can tell about itself, before its weights load and after."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device

from lightning_lora._adapters.inject import adapter_parameters, inject, lora_state_dict
from lightning_lora._adapters.lora import LoRA
from lightning_lora._adapters.targets import PRESETS, left_out_of_presets
from lightning_lora._chat.prompting import Prompt
from lightning_lora._forward.runner import Runner
from lightning_lora._forward.select_path import choose_runner
from lightning_lora._generation.generate import answer
from lightning_lora._hub.source import ModelSource, max_positions
from lightning_lora._memory.parameter_count import base_size
from lightning_lora._models.base import Base
from lightning_lora._models.fingerprint import fingerprint
from lightning_lora._models.nf4.quantize import base_dtype
from lightning_lora._models.structure import has_fused_experts, is_stochastic, plain_path
from lightning_lora._objectives.distillation.config import Teaching
from lightning_lora._system.devices import choose_device, dtype_name
from lightning_lora._system.logging import notice
from lightning_lora._training.config import AdapterSettings
from lightning_lora._training.strategies import trainer_dtype
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError


class AdaptedModel(LightningModule):
    """The model's half of LoRAModule: a base that loads on first need, and its adapters."""

    model: Any
    _runner: Runner
    _teaching: Teaching | None

    def __init__(
        self,
        base: Base,
        adapter: AdapterSettings,
        quantize: str | None,
        dtype: torch.dtype | None,
        tokenizer: Any,
        seed: int,
    ) -> None:
        super().__init__()
        self._base, self._adapter, self._quantize, self._asked_dtype = base, adapter, quantize, dtype
        self._given_tokenizer, self._seed = tokenizer, seed

    def __getattr__(self, name: str) -> Any:
        if name == "model" and not self._is_loaded:
            self._load(self._planned_device)
        return super().__getattr__(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The transformers model's own forward pass, with the adapters."""
        model = self.model
        args, kwargs = move_data_to_device((args, kwargs), self.device)
        return model(*args, **kwargs)

    def cpu(self) -> Self:
        """Lightning calls this as a run ends. The model stays on its device then, to generate or to train again."""
        in_run = self._attached is not None and self._attached.state.stage is not None
        return self if in_run else super().cpu()

    def execution_path(self) -> dict[str, object]:
        """The layout, attention kernels and fused forms that training takes, as JSON-ready data. Loads the weights."""
        self.model  # noqa: B018  # loads it
        return self._runner.describe()

    def generate(self, prompt: Prompt, **options: Any) -> str:
        """The model's answer to a text or a list of messages, prompted as the last run's data was.

        `options`: max_new_tokens, temperature, top_k, top_p, seed, system, tools, raw, and on_text for streaming.
        """
        data = getattr(self._attached, "datamodule", None)
        if isinstance(data, InstructionDataModule):
            return answer(self.model, data.export_tokenizer(), data.describe(), prompt, **options)
        if self.tokenizer is None and not getattr(self, "train_on_bytes", False):
            raise UserError("generate needs a tokenizer, and the base has none. Give the module tokenizer=.")
        return answer(self.model, self.tokenizer, self._adapter.record.data, prompt, **options)

    def summary(self) -> dict[str, Any]:
        """The adapter's settings and the model's size, as JSON-ready data. Loads no weights."""
        model = self.model if self._is_loaded else self._base.skeleton
        dtype = base_dtype(model) if self._is_loaded else self._planned_dtype
        parameters, size = base_size(model, dtype, to_quantize=self._is_nf4)
        return {
            "base": self.base_path,
            "adapted_layers": len(self._sizes),
            "rank": self._adapter.rank,
            "alpha": self._adapter.alpha,
            "nf4": self._is_nf4,
            "dtype": dtype_name(dtype),
            "trainable_parameters": self.num_trainable_parameters,
            "total_parameters": parameters + self._adapter_parameters,
            "memory_bytes": size + 4 * self._adapter_parameters,
        }

    @property
    def num_trainable_parameters(self) -> int:
        return (
            sum(p.numel() for p in self._trained)
            if self._is_loaded
            else self._adapter_parameters + sum(p.numel() for p in self._trained)
        )

    @property
    def is_cuda(self) -> bool:
        return self._planned_device.type == "cuda"

    @property
    def gpu_name(self) -> str | None:
        return torch.cuda.get_device_name(self._planned_device) if self.is_cuda else None

    @property
    def gpu_total_memory(self) -> int | None:
        """In bytes."""
        return torch.cuda.get_device_properties(self._planned_device).total_memory if self.is_cuda else None

    @property
    def base_path(self) -> str | None:
        """The hub id or folder that checkpoints and exports name as the base."""
        return self._base.path

    @base_path.setter
    def base_path(self, path: str | os.PathLike[str] | None) -> None:
        self._base.path = None if path is None else os.fspath(path)

    @property
    def base_revision(self) -> str | None:
        return self._base.revision

    @base_revision.setter
    def base_revision(self, revision: str | None) -> None:
        self._base.revision = revision

    @cached_property
    def tokenizer(self) -> Any | None:
        given = self._given_tokenizer
        if given is None and self._adapter.folder and (self._adapter.folder / "tokenizer_config.json").is_file():
            given = self._adapter.folder  # it has the chat template that the adapter was trained with
        if not isinstance(given, str | os.PathLike):
            return self._base.tokenizer if given is None else given
        tokenizer = ModelSource(os.fspath(given), None, self._base.source.trust_remote_code).tokenizer()
        if tokenizer is None:
            raise UserError(f"{given} holds no tokenizer.")
        return tokenizer

    @property
    def has_tokenizer(self) -> bool:
        return self.tokenizer is not None

    def tokenize(self, text: str) -> list[int]:
        """All of the text's token ids, with no special token added; its UTF-8 bytes where there is no tokenizer."""
        if self.tokenizer is None:
            return list(text.encode())
        return self.tokenizer(text, add_special_tokens=False, truncation=False, verbose=False)["input_ids"]

    @property
    def max_positions(self) -> int | None:
        """The longest row that the base and any teacher are made for."""
        configs = [self._base.config, *([self._teaching.teacher.config] if self._teaching else [])]
        return min(filter(None, map(max_positions, configs)), default=None)

    @property
    def vocab_size(self) -> int:
        return self._base.skeleton.get_input_embeddings().weight.shape[0]

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        """What is trained, and nothing of the base."""
        state, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        kept = {plain_path(name) for name, p in self.named_parameters() if p.requires_grad} | set(lora_state_dict(self))
        for key in [key for key in state if key.startswith(f"{prefix}model.")]:
            value = state.pop(key)
            if plain_path(key.removeprefix(prefix)) in kept:
                state[prefix + plain_path(key.removeprefix(prefix))] = value
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """The base's keys may be absent. With `strict`, none of the adapters' may."""
        self.model  # noqa: B018  # loads it
        actual = {plain_path(key): key for key in super().state_dict()}
        state = {plain_path(key): value for key, value in state_dict.items()}
        missing, unexpected = [k for k in self.state_dict() if k not in state], [k for k in state if k not in actual]
        if strict and (missing or unexpected):
            problem = f"lack {missing[0]}" if missing else f"hold {unexpected[0]}, which this model does not"
            raise UserError(f"The weights {problem} ({len(missing)} keys missing, {len(unexpected)} unexpected).")
        result = super().load_state_dict({actual.get(k, k): v for k, v in state.items()}, strict=False, assign=assign)
        return result._replace(missing_keys=missing)

    @property
    def _is_loaded(self) -> bool:
        return "model" in dict(self.named_children())

    @property
    def _is_nf4(self) -> bool:
        return self._quantize is not None or self._base.is_nf4

    @property
    def _trained(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    @property
    def _attached(self) -> Trainer | None:
        try:
            return self.trainer
        except RuntimeError:
            return None

    @property
    def _planned_device(self) -> torch.device:
        if self._attached is not None:
            return self._attached.strategy.root_device
        return self.device if self._is_loaded else choose_device()

    @property
    def _planned_dtype(self) -> torch.dtype:
        asked = self._asked_dtype if self._attached is None else trainer_dtype(self._attached, self._asked_dtype)
        return asked or self._base.natural_dtype(self._planned_device)

    @cached_property
    def _sizes(self) -> dict[str, tuple[int, float]]:
        return self._adapter.sizes(self._base.skeleton)

    @cached_property
    def _adapter_parameters(self) -> int:
        return adapter_parameters(self._base.skeleton, {path: LoRA(*size) for path, size in self._sizes.items()})

    def _take_layers_of(self, saved: Mapping[str, list[float]]) -> None:
        """A checkpoint keeps its layers, including any that its preset would now leave out."""
        extra = {path: (int(rank), alpha) for path, (rank, alpha) in saved.items() if path not in self._sizes}
        if not extra or self._adapter.targets not in PRESETS:
            return
        if extra.keys() == left_out_of_presets(self.model, extra):
            adapters = {p: LoRA(*s, self._adapter.dropout, self._adapter.rslora) for p, s in extra.items()}
            self._adapter_parameters += adapter_parameters(self.model, adapters)
            self._sizes = self._sizes | extra
            inject(self.model, adapters)

    def _load(self, device: torch.device, *, on_host: bool = False) -> None:
        """With `on_host`, `device` does no more than quantize."""
        with torch.device("cpu"):  # in `configure_model`, Lightning has made its own device torch's default
            sizes = self._sizes  # a wrong target fails here, before any weights load
            model = self._base.load(self._quantize, self._planned_dtype, device, on_host=on_host)
            self._identity = {"weights": fingerprint(model, quantized_on=device), **self._base.identity()}
            self._adapter.apply(model, sizes, self._seed)
            self._runner = choose_runner(model)
        self._stochastic = is_stochastic(model)
        if self._runner.why_plain:
            notice(f"{type(model).__name__} takes a plain path, exact but slower, because {self._runner.why_plain}.")
        if has_fused_experts(model):
            notice("This model's fused expert weights are not linear layers, so they get neither LoRA nor NF4.")
        if self._adapter.record.quantize and not self._is_nf4:
            notice("The adapter was trained on an NF4 base. Set quantize to nf4 to have the same model again.")
        self.model = model
        self.to("cpu" if on_host else device)
