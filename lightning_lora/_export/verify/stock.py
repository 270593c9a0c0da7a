"""Loading an export as its users will: with stock transformers and PEFT, and none of our training layers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from transformers.pytorch_utils import Conv1D

from lightning_lora._export.nf4_rounding import Packed
from lightning_lora._export.peft_config import WEIGHTS_FILE
from lightning_lora._hub.source import ModelSource
from lightning_lora._models.wrappers import is_wrapped, paths_in, published_class_name
from lightning_lora._system.logging import quietly


def load_model(
    source: ModelSource, dtype: Any, *, allow_pickle: bool, text_only: bool = False
) -> tuple[Any, list[str]]:
    """The model on the CPU, and what transformers found wrong with its keys.

    With `text_only`, it comes without its multimodal wrapper where transformers has such a class.
    """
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


def load_adapter(model: Any, folder: Path) -> Any:
    import peft  # slow to import

    with quietly():
        return peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")


def keys_in_use(model: Any) -> tuple[set[str], set[str]]:
    """The keys that PEFT needs, and those that it would take."""
    import peft

    with quietly():
        needed, taken = (set(peft.get_peft_model_state_dict(model, save_embedding_layers=b)) for b in (False, True))
    return needed, taken


def hold_in_nf4(model: Any, paths: Sequence[str], dtype: torch.dtype, *, double_quant: bool) -> None:
    """The layers stay torch's own, and their weights are dequantized for each use.

    bitsandbytes' layer cannot be the judge on a CPU: it is wrong for some widths, and on some chips computes in bf16.
    """
    wanted = set(paths_in(model, paths).values())
    for path, layer in list(model.named_modules()):
        if hasattr(layer, "quant_state"):  # the base is stored in NF4
            packed, bias = Packed(layer.weight.data, layer.weight.quant_state), layer.bias
            model.set_submodule(path, layer := nn.Linear(layer.in_features, layer.out_features, device="meta"))
            layer.bias = bias
        elif path in wanted:
            weight = layer.weight.data
            packed = Packed.quantize(weight.T if isinstance(layer, Conv1D) else weight, double_quant=double_quant)
        else:
            continue
        layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)
        register_parametrization(layer, "weight", _Dequantized(packed, dtype, isinstance(layer, Conv1D)), unsafe=True)


class _Dequantized(nn.Module):
    def __init__(self, packed: Packed, dtype: torch.dtype, transposed: bool) -> None:
        super().__init__()
        self._packed, self._dtype, self._transposed = packed, dtype, transposed

    def forward(self, _: Tensor) -> Tensor:
        weight = self._packed.values().to(self._dtype)
        return weight.T if self._transposed else weight
