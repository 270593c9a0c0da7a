"""Building the adapted model, with the adapters that the arguments describe or with a saved one's."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora._adapters.base import Adapter
from lightning_lora._adapters.experts import PARAMETER_KINDS
from lightning_lora._adapters.inject import inject, lora_outside, refuse_quantized
from lightning_lora._adapters.kinds import ADAPTER_KINDS, adapter_for, name_of
from lightning_lora._adapters.lora import LoRA
from lightning_lora._adapters.stored_weights import stored_weights
from lightning_lora._adapters.targets import (
    has_preset,
    is_within,
    left_out_of_presets,
    select_layers,
    select_modules,
    split_names,
)
from lightning_lora._adapters.tokens import token_rows
from lightning_lora._config import RunConfig, default_of
from lightning_lora._export.bundle import Bundle
from lightning_lora._export.from_checkpoint import adapter_folder
from lightning_lora._export.install import install, modules_for, saved_adapters, tokens_for, vocabulary_size
from lightning_lora._export.peft_config import CONFIG_FILE, per_layer, read_config
from lightning_lora._export.saved import SavedModel
from lightning_lora._forward.runner import Runner
from lightning_lora._forward.select_path import select_path
from lightning_lora._hub.source import ModelSource, may_be_hub_id
from lightning_lora._hub.tokenizer_rules import as_rebuilt
from lightning_lora._memory.parameter_count import base_size
from lightning_lora._models.base import Base, fingerprint
from lightning_lora._models.experts.storage import (
    expert_layers,
    layer_at,
    nf4_experts,
    other_experts,
    unquantize_experts,
)
from lightning_lora._models.nf4.linear import NF4Linear
from lightning_lora._models.nf4.quantize import base_dtype, quantizable
from lightning_lora._models.sharding import is_sharded
from lightning_lora._models.structure import embedding_rows, embedding_weight, has_dropout
from lightning_lora._models.vision import find_family
from lightning_lora._models.vocabulary import is_tied, vocabulary_layers
from lightning_lora._stored.adapter_record import AdapterRecord
from lightning_lora._system.devices import dtype_name, parse_dtype
from lightning_lora._system.files import is_url
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora._training.tokens import TokenChooser, TokenConfig
from lightning_lora.errors import UserError

_Given = TypeVar("_Given")
Tokenizer = PreTrainedTokenizerBase | str | os.PathLike[str]


@dataclass(frozen=True)
class AdapterConfig:
    lora: LoRA  # for the layers that no pattern names
    targets: str | Sequence[str]
    rank_pattern: Mapping[str, int] | None
    alpha_pattern: Mapping[str, float] | None
    modules_to_save: str | Sequence[str] | None = None
    asked: LoRA | None = None  # `lora`, before a saved adapter's settings replaced it
    saved: Bundle | None = None  # the weights to start from
    start: SavedModel | None = None  # and all else that was saved with them

    @classmethod
    def of(cls, config: RunConfig) -> "AdapterConfig":
        kind = "dora" if config.dora else config.adapter_kind
        lora = ADAPTER_KINDS[kind or "lora"](config.rank, config.alpha, config.dropout, config.rslora)
        targets = config.targets
        if isinstance(targets, Iterable) and not isinstance(targets, str):
            targets = list(targets)
        asked = cls(lora, targets, config.rank_pattern, config.alpha_pattern, config.modules_to_save)
        if config.adapter is None:
            return asked
        return asked.starting_from(config.adapter, kind, trust_remote_code=config.trust_remote_code)

    @property
    def record(self) -> AdapterRecord:
        return AdapterRecord() if self.start is None else self.start.record

    def starting_from(
        self, adapter: str | os.PathLike[str], asked_kind: str | None, *, trust_remote_code: bool
    ) -> "AdapterConfig":
        """`adapter` is a folder, a run's folder, a checkpoint, or a hub id as owner/name."""
        start = open_adapter(adapter, trust_remote_code=trust_remote_code)
        saved = Bundle.load(start.folder)
        for name in ("rank", "alpha", "rslora"):
            asked, own = getattr(self.lora, name), getattr(saved, name)
            has_pattern = getattr(self, f"{name}_pattern", None)  # then the layers are compared one by one
            if asked not in (default_of(name), own) and not has_pattern:
                raise UserError(f"{name} is {asked}, but the adapter in {adapter} has {own}. Leave {name} out.")
        kinds = {name_of(layer.adapter) for layer in saved.layers.values()}
        kind = min(kinds - {"lora"}, default="lora")  # experts and routers have plain LoRA beside any kind
        if asked_kind not in (None, kind):
            raise UserError(f"The adapter in {adapter} is {kind}, not {asked_kind}. Leave dora and adapter_kind out.")
        lora = ADAPTER_KINDS[kind](saved.rank, saved.alpha, self.lora.dropout, saved.rslora)
        return replace(self, lora=lora, asked=self.lora, saved=saved, start=start)

    def adapters(self, model: nn.Module) -> dict[str, Adapter]:
        """By each layer's path, for a model that has no adapters yet."""
        whole = self.whole_modules(model)
        if self.saved is None:
            return self._asked_for(model, self.lora, whole)
        own = saved_adapters(self.saved, model)
        saved: dict[str, Adapter] = {}
        for path, adapter in own.items():
            rank, alpha = adapter.rank_and_alpha
            saved[path] = adapter_for(model, path, replace(self.lora, rank=rank, alpha=alpha))
        if split_names(self.targets, "targets") != ["all-linear"] or self.rank_pattern or self.alpha_pattern:
            asked = self.asked or self.lora
            as_given = replace(self.lora, rank=asked.rank, alpha=asked.alpha)
            if all(saved != self._asked_for(model, lora, whole) for lora in (self.lora, as_given)):
                raise UserError(
                    "The saved adapter has other layers than targets and the patterns ask for. Leave them out."
                )
        return saved

    def whole_modules(self, model: nn.Module) -> list[str]:
        """Their paths. More may be added to those of a saved adapter."""
        named = select_modules(model, self.modules_to_save or ())
        if self.saved is None:
            return named
        layers = saved_adapters(self.saved, model)
        if inside := [path for path in layers if is_within(path, named)]:
            raise UserError(f"The saved adapter has LoRA on {inside[0]}, so modules_to_save cannot include that layer.")
        return select_modules(model, [*modules_for(self.saved, model), *named])

    def _asked_for(self, model: nn.Module, lora: LoRA, whole: Sequence[str]) -> dict[str, Adapter]:
        asked: dict[str, Adapter] = {}
        for path in select_layers(model, self.targets):
            rank = per_layer(self.rank_pattern, path, lora.rank)
            alpha = per_layer(self.alpha_pattern, path, lora.alpha)
            asked[path] = adapter_for(model, path, replace(lora, rank=rank, alpha=alpha))
        return lora_outside(asked, whole)

    def hyperparameters(self, adapters: Mapping[str, Adapter], whole: Sequence[str]) -> Json:
        """Arguments that build the same layers again, without the saved adapter's folder."""
        if self.saved is None:
            return {}
        rank, alpha = self.lora.rank, self.lora.alpha
        sizes = {path: adapter.rank_and_alpha for path, adapter in adapters.items()}
        return {
            "adapter": None,
            "rank": rank,
            "alpha": alpha,
            "rslora": self.lora.rslora,
            "adapter_kind": name_of(self.lora),
            "targets": list(adapters),
            "modules_to_save": list(whole) or None,
            "rank_pattern": {path: own for path, (own, _) in sizes.items() if own != rank} or None,
            "alpha_pattern": {path: own for path, (_, own) in sizes.items() if own != alpha} or None,
        }


def open_adapter(adapter: str | os.PathLike[str], *, trust_remote_code: bool) -> SavedModel:
    given = adapter_folder(adapter)
    is_hub_id = "/" in given and may_be_hub_id(given) and not os.path.exists(given)
    if not (is_hub_id or is_url(given)):
        given = os.path.abspath(given)
        if not os.path.isfile(os.path.join(given, CONFIG_FILE)):
            read_config(Path(given))  # says what the folder lacks
    start = SavedModel(given, None, None, trust_remote_code)
    if not start.is_adapter:
        raise UserError(f"{given} is a whole model, not an adapter. Give it as the base.")
    return start


def base_to_use(base: _Given | None, revision: str | None, start: SavedModel | None) -> tuple[_Given | str, str | None]:
    """With its revision. Where they are not given, they are those of the adapter to `start` from."""
    name, own_revision = (None, None) if start is None else start.named_base
    if base is not None:
        return base, own_revision if revision is None and base == name else revision
    if start is None:
        raise UserError(
            f"Give a base model as {setting('model.base')}. Only an adapter to start from names its own. "
            "A checkpoint of a model object needs it again: load_from_checkpoint(..., base=model)."
        )
    if name is None or (os.path.isabs(name) and not os.path.isdir(name)):
        where = "does not name its base" if name is None else f"had its base in {name}, which is gone"
        raise UserError(f"The adapter {where}. Give it as {setting('model.base')}.")
    return name, revision or own_revision


@dataclass
class ModelBuilder:
    base: Base
    config: AdapterConfig
    quantize: str | None
    dtype: torch.dtype | None  # None for "auto"
    given_tokenizer: Tokenizer | None
    token_config: TokenConfig
    runner: Runner | None = None  # this and the identity are known once the model is built
    identity: Json = field(default_factory=dict)

    @classmethod
    def of(cls, config: RunConfig) -> "ModelBuilder":
        adapters = AdapterConfig.of(config)
        name, revision = base_to_use(config.base, config.revision, adapters.start)
        base = Base(name, revision, config.trust_remote_code, config.allow_pickle)
        if config.base_path:
            base.rename(os.fspath(config.base_path))
        starts_with_vision = adapters.start is not None and adapters.start.needs_vision
        if config.load_vision or starts_with_vision or "vision" in split_names(adapters.targets, "targets"):
            base.source = base.source.seeing()
        tokens = TokenConfig.of(config.new_tokens, config.train_tokens)
        return cls(base, adapters, config.quantize, parse_dtype(config.dtype), config.tokenizer, tokens)

    def __post_init__(self) -> None:
        self.quantize = {None: self.config.record.quantize, "nf4": "nf4", "none": None}[self.quantize]
        self.tokens = TokenChooser(self.token_config, self.base)

    @cached_property
    def float_experts(self) -> bool:
        return not (self.quantize or self.base.has_nf4_experts) or self.config.record.has_float_experts

    def load_vision(self) -> None:
        """For data with images."""
        if find_family(self.base.skeleton) is not None:
            return
        if self.runner is not None:
            raise UserError(f"The model is loaded without its vision tower. Pass {setting('model.load_vision', True)}.")
        self.base.source = self.base.source.seeing()
        del self.base.skeleton
        for name in ("adapters", "whole"):
            vars(self).pop(name, None)

    @cached_property
    def adapters(self) -> dict[str, Adapter]:
        return self.config.adapters(self.base.skeleton)

    def largest_alpha(self) -> float:
        """Of any layer, as plain LoRA would need it for the same scale."""
        sizes = (adapter.rank_and_alpha for adapter in self.adapters.values())
        return max(alpha * math.sqrt(rank) if self.config.lora.rslora else alpha for rank, alpha in sizes)

    @cached_property
    def whole(self) -> dict[str, int]:
        """The number of parameters in each module that is trained whole, by its path."""
        model = self.base.skeleton
        paths = self.config.whole_modules(model)
        if paths and self.is_nf4:
            stored = self.base.nf4_sizes
            nf4 = quantizable(model) if stored is None else list(stored)
            nf4 += [path for path, m in model.named_modules() if isinstance(m, NF4Linear)]
            nf4 += [] if self.float_experts else expert_layers(model)
            refuse_quantized([path for path in paths if any(is_within(layer, [path]) for layer in nf4)])
        return {path: sum(p.numel() for p in model.get_submodule(path).parameters()) for path in sorted(paths)}

    @property
    def adapter_parameters(self) -> int:
        model = self.base.skeleton
        shapes = (adapter.shapes(layer_at(model, path)) for path, adapter in self.adapters.items())
        return (
            sum(math.prod(shape) for layer in shapes for shape in layer.values())
            + sum(self.whole.values())
            + self.token_parameters
        )

    @property
    def token_parameters(self) -> int:
        """Of the rows that are known before any weights or data are: a saved adapter's, and those asked for."""
        model, saved = self.base.skeleton, self.config.saved
        layers = (1 if is_tied(model) else 2) - len(vocabulary_layers(model).keys() & self.whole.keys())
        asked = len({*self.token_config.new, *self.token_config.named}) * embedding_weight(model).shape[1]
        held = 0 if saved is None else sum(rows.values.numel() for rows in tokens_for(saved, model).values())
        return max(held, asked * layers)

    @property
    def vocab_size(self) -> int:
        """Before the model is built. A saved adapter may bring more rows than the base has."""
        model, saved = self.base.skeleton, self.config.saved
        return embedding_rows(model) if saved is None else vocabulary_size(saved, model)

    @property
    def is_nf4(self) -> bool:
        return self.quantize is not None or self.base.is_nf4

    @property
    def has_dropout(self) -> bool:
        return self.config.lora.dropout > 0 or has_dropout(self.base.skeleton)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        given, start = self.given_tokenizer, self.config.start
        if given is None and start is not None and start.source.has("tokenizer_config.json"):
            given = start.own_tokenizer()  # it has the chat template that the adapter was trained with
        elif given is None and self.config.record.rebuilt_tokenizer:
            given = as_rebuilt(self.base.tokenizer)
        if not isinstance(given, str | os.PathLike):
            return self.token_config.extended(self.base.tokenizer if given is None else given)
        if (tokenizer := ModelSource(os.fspath(given), None, self.base.source.trust_remote_code).tokenizer()) is None:
            raise UserError(f"{given} holds no tokenizer.")
        return self.token_config.extended(tokenizer)

    def check(self, dtype: torch.dtype) -> None:
        """A wrong target or module fails here, before any weights load."""
        if self.runner is None:
            self.summary(self.base.skeleton, dtype, trainable=0)

    def build(
        self,
        device: torch.device,
        dtype: torch.dtype,
        seed: int,
        tokenizer: PreTrainedTokenizerBase | None,
        *,
        on_host: bool,
    ) -> PreTrainedModel:
        """With `on_host`, the model stays in host memory and `device` only quantizes it."""
        with torch.device("cpu"):  # in `configure_model`, Lightning has made its own device torch's default
            whole, adapters = list(self.whole), self.adapters  # a wrong target fails here, before any weights load
            self.tokens.check(tokenizer, self.vocab_size)
            self._check_base()
            model = self.base.load(self.quantize, dtype, device, on_host=on_host, float_experts=self.float_experts)
            self.identity = {"weights": fingerprint(model, quantized_on=device), **self.base.identity()}
            inject(model.requires_grad_(False), adapters, torch.Generator().manual_seed(seed), whole=whole)
            if (saved := self.config.saved) is not None:
                install(saved, model)
            self.tokens.start(model, tokenizer, has_saved_adapter=saved is not None)
            self.runner = select_path(model, device if on_host else None)
        if self.base.files is not None and not self.base.is_nf4:
            held = "NF4" if self.quantize else dtype_name(dtype)
            notice(f"The base is stored with {self.base.files.method}. It is dequantized, and held in {held}.")
        if why := self.runner.slower_because:
            notice(f"{type(model).__name__} takes a fallback path, exact but slower, because {why}.")
        if others := other_experts(model):
            notice(f"Fused expert weights such as {others[0]} are of a kind that gets neither LoRA nor NF4.")
        if self.quantize and self.float_experts and expert_layers(model):
            notice("The experts stay unquantized, as they were when this adapter was trained.")
        if self.config.saved is not None and is_tied(model) and vocabulary_layers(model).keys() <= set(whole):
            notice("The embeddings and the head are each trained on their own, even if they were tied before.")
        return model

    def _check_base(self) -> None:
        """Another base than the adapter's is the user's choice. Other weights under its name are not."""
        if (start := self.config.start) is None or self.base.given is not None:
            return
        self.base.source.fetch_weights()
        if start.was_trained_on(self.base.source):
            return
        name, revision = start.named_base
        if name == self.base.reloadable and self.base.source.revision in (None, revision):
            raise UserError(
                f"{name} no longer holds the weights that the adapter was trained on. Give the base of training as "
                f"{setting('model.base')}. To go on with these weights, give them under another folder name."
            )
        notice(f"{self.base.source.name} has other weights than the base that the adapter was trained on.")

    def keep_float_experts(self, model: nn.Module | None) -> None:
        """For a checkpoint of a QLoRA run whose experts were not quantized. `model` is None if it is yet to load."""
        self.float_experts = True
        if model is None or not nf4_experts(model):
            return
        if is_sharded(model) or not (weights := self.base.float_experts(base_dtype(model))):
            raise UserError(
                "This checkpoint was trained with unquantized experts, and the model has run with its experts in NF4. "
                "Load the checkpoint into a new module, on one device or with `fit`."
            )
        notice("The experts stay unquantized, as they were in this checkpoint's run.")
        unquantize_experts(model, weights)
        self.identity["weights"]["digest"] = fingerprint(model)["digest"]

    def add_layers_of(self, saved: Mapping[str, Sequence[float]], model: nn.Module) -> None:
        """A checkpoint keeps its layers, including any that its preset would now leave out."""
        extra = {
            path: replace(self.config.lora, rank=int(rank), alpha=alpha)
            for path, (rank, alpha) in saved.items()
            if path not in self.adapters
        }
        if extra and has_preset(self.config.targets) and extra.keys() == left_out_of_presets(model, extra):
            self.adapters |= extra
            inject(model, extra)

    def base_size(self, model: nn.Module, dtype: torch.dtype) -> tuple[int, int]:
        stored = self.base.nf4_sizes
        return base_size(model, dtype, to_quantize=self.is_nf4, float_experts=self.float_experts, stored_nf4=stored)

    def summary(self, model: nn.Module, dtype: torch.dtype, trainable: int) -> Json:
        parameters, size = self.base_size(model, dtype)
        return {
            "base": self.base.path,
            "adapted_layers": len(self.adapters),
            "rank": self.config.lora.rank,
            "alpha": self.config.lora.alpha,
            "nf4": self.is_nf4,
            "dtype": dtype_name(dtype),
            "trainable_parameters": trainable,
            "total_parameters": parameters + self.adapter_parameters,
            "memory_bytes": size + 4 * self.adapter_parameters,
        }

    def checkpoint_entry(self, model: nn.Module) -> Json:
        kinds: dict[type, str] = {kind: name for name, kind in PARAMETER_KINDS.items()}
        return {
            "base": self.base.path,
            "revision": self.base.revision,
            **self.identity,
            "layers": {path: list(adapter.rank_and_alpha) for path, adapter in self.adapters.items()},
            "parameter_kinds": {path: kinds[type(one)] for path, one in self.adapters.items() if type(one) in kinds},
            "nf4_experts": nf4_experts(model),
            "trains_added_rows": bool(self.base.added_rows and (token_rows(model) or self.whole)),
            "stored_weights": list(stored_weights(model)),
        }

    def hyperparameters(self) -> Json:
        """The arguments that a checkpoint stores otherwise than they were given, so that it finds the same base."""
        base = {"base": self.base.reloadable, "revision": self.base.revision, "base_path": self.base.path}
        return (
            base
            | {"trust_remote_code": False, "allow_pickle": False, "quantize": self.quantize}
            | {"load_vision": self.base.source.with_vision}
            | self.config.hyperparameters(self.adapters, list(self.whole))
        )
