"""Loading an export as its users will: with stock transformers and PEFT, and none of our training layers."""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lightning_lora._export.nf4_rounding import NF4Weight
from lightning_lora._export.peft_config import WEIGHTS_FILE
from lightning_lora._hub.source import ModelSource
from lightning_lora._models.wrappers import is_wrapped, paths_in, published_class_name
from lightning_lora._system.logging import quietly


def load_model(
    source: ModelSource, dtype: torch.dtype, *, allow_pickle: bool, text_only: bool = False
) -> tuple[PreTrainedModel, list[str]]:
    """The model on the CPU, and what is wrong with its keys. `text_only` leaves out a multimodal wrapper."""
    config = source.config()
    bare = text_only and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto_class = getattr(transformers, "AutoModelForCausalLM" if bare else published_class_name(config))
    with quietly():
        model, missing = source.model(auto_class, allow_pickle=allow_pickle, dtype=dtype, device_map={"": "cpu"})
    return model, [f"{key} is missing" for key in missing]


def has_wrapper_paths(folder: Path) -> bool:
    """Whether an adapter's keys are those of a text model inside a multimodal wrapper."""
    try:
        with safe_open(folder / WEIGHTS_FILE, "pt") as file:
            return any(is_wrapped(key) for key in file.offset_keys())
    except SafetensorError:  # PEFT will say what is wrong with it
        return False


def hold_in_nf4(model: nn.Module, paths: Sequence[str], dtype: torch.dtype, *, double_quant: bool) -> None:
    """The layers stay torch's own, and their weights are dequantized for each use.

    bitsandbytes' layer is no reference on a CPU: it is wrong for some widths, and on some chips computes in bf16.
    """
    wanted = set(paths_in(model, paths).values())
    for path, layer in list(model.named_modules()):
        if hasattr(layer, "quant_state"):  # the base is stored in NF4
            nf4, bias = NF4Weight(layer.weight.data, layer.weight.quant_state), layer.bias
            layer = nn.Linear(layer.in_features, layer.out_features, device="meta")
            layer.bias = bias
            model.set_submodule(path, layer)
        elif path in wanted:
            weight = layer.weight.data
            nf4 = NF4Weight.quantize(weight.T if isinstance(layer, Conv1D) else weight, double_quant=double_quant)
        else:
            continue
        layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)
        register_parametrization(layer, "weight", _Dequantize(nf4, dtype, isinstance(layer, Conv1D)), unsafe=True)


class _Dequantize(nn.Module):
    def __init__(self, nf4: NF4Weight, dtype: torch.dtype, transposed: bool) -> None:
        super().__init__()
        self._nf4, self._dtype, self._transposed = nf4, dtype, transposed

    def forward(self, _: Tensor) -> Tensor:
        weight = self._nf4.dequantize().to(self._dtype)
        return weight.T if self._transposed else weight
