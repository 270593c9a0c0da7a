"""The adapter interface. Export, merge, verify, checkpoints and the memory plan know an adapter by this alone."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from lightning_lora._system.types import Json


class TrainedPart(ABC):
    """A part of an adapter in a model: an adapted layer, a whole module, token rows or stored weights."""

    @abstractmethod
    def tensors(self) -> Mapping[str, Tensor]:
        """All that a checkpoint keeps of it."""

    @abstractmethod
    def disabled(self) -> AbstractContextManager[None]:
        """Inside, the model computes what it would without this part."""

    def decoding(self) -> AbstractContextManager[None]:
        """Inside, the weights do not change, so what follows from them may be kept."""
        return nullcontext()

    @abstractmethod
    def beyond_lora(self, path: str) -> str | None:
        """In words, what it holds that a server of plain LoRA adapters cannot load."""


class Adapter(ABC):
    """One layer's adapter without its weights: a frozen dataclass of settings.

    Tensors go by PEFT's key below the layer's path, such as `lora_A.weight`.
    A new kind is a subclass of LoRA in the table of `kinds.py`.
    """

    tensor_names: ClassVar[tuple[str, ...]]
    lora_plus_names: ClassVar[tuple[str, ...]] = ()  # those whose learning rate `lora_plus_ratio` multiplies
    peft_flags: ClassVar[tuple[str, ...]] = ()  # the config entries that ask for this kind, such as `use_dora`
    beyond_lora: ClassVar[str | None] = None  # what it holds that a server of plain LoRA adapters cannot load

    @classmethod
    @abstractmethod
    def from_peft(cls, config: Json) -> Self:
        """The inverse of `peft_config`, but without dropout, which each run sets anew."""

    @abstractmethod
    def peft_config(self) -> Json:
        """This layer's entries in `adapter_config.json`: those of LoRA, and its `peft_flags`."""

    def with_dropout(self, dropout: float) -> Self:
        return replace(self, dropout=dropout)  # type: ignore[type-var]

    def parameter_name(self, path: str) -> str | None:
        """Where PEFT adapts a parameter and not a module: its name, for `target_parameters` and the patterns."""
        return None

    @property
    def rank_and_alpha(self) -> tuple[int, float]:
        config = self.peft_config()
        return config["r"], config["lora_alpha"]

    @abstractmethod
    def shapes(self, base_layer: nn.Module) -> dict[str, tuple[int, ...]]:
        """The shape of each trained tensor. The layer may be on the meta device."""

    @abstractmethod
    def build(self, base_layer: nn.Module, generator: torch.Generator | None = None) -> "AdapterLayer":
        """A layer that starts out computing what `base_layer` does."""

    @abstractmethod
    def shape_error(self, tensors: Mapping[str, Tensor]) -> str | None:
        """Why the tensors do not fit these settings, whatever the base layer."""

    @abstractmethod
    def weight_update(self, weight: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """What a merge adds to the base's (d_out, d_in) weight, or to a stack of those, as a new fp32 tensor."""

    @abstractmethod
    def factors(self, tensors: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Pairs of thin matrices whose products decide what the adapter does. `verify` compares these."""

    @abstractmethod
    def activation_bytes(self, base_layer: nn.Module, itemsize: int) -> int:
        """What the layer saves for the backward pass besides its input, per token."""


class AdapterLayer(nn.Module, TrainedPart):
    """Takes the place of `base_layer` in the model, and holds the trained tensors in fp32."""

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer

    @property
    @abstractmethod
    def adapter(self) -> Adapter:
        """The settings that build this layer again."""

    def beyond_lora(self, path: str) -> str | None:
        return self.adapter.beyond_lora

    def tensors(self) -> dict[str, nn.Parameter]:
        return {name: self.get_parameter(name) for name in self.adapter.tensor_names}
