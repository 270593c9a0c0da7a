"""Finding the parts of a model: its text decoder, its blocks and its kinds of linear layer."""

from collections.abc import Iterable

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from lightning_lora._adapters.base import AdapterLayer
from lightning_lora._models.experts.weights import is_fused_experts
from lightning_lora._models.nf4.linear import NF4Linear
from lightning_lora._system.devices import in_dtype
from lightning_lora.errors import UserError

LINEAR_TYPES = (nn.Linear, Conv1D, NF4Linear)
_PLAIN_FORWARDS = tuple(kind.forward for kind in LINEAR_TYPES)
# Some text models, such as Qwen3.5, are published inside a multimodal wrapper. We train them without it where
# transformers can, but servers load the wrapper, in which the same layer has another path.
_WRAPPERS = ("model", "language_model", "text_model")
# A module that is trained whole has these two attributes.
FROZEN_WEIGHTS = "frozen_weights"  # its state dict before training
DTYPE_MARKER = "base_dtype_marker"  # a buffer in the base's dtype, which follows the model's casts
TOKEN_ROWS = (
    "token_adapter.trainable_tokens_delta"  # the parameter of the embeddings or the head that holds trained rows
)


def plain_path(path: str) -> str:
    """A module or parameter path without what torch.compile and checkpoint wrappers put into it."""
    return ".".join(part for part in path.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def leaf(path: str) -> str:
    return path.rpartition(".")[2]


def text_decoder(model: nn.Module) -> nn.Module:
    """The model itself, unless it holds its decoder beside a vision or audio tower."""
    config = getattr(model, "config", None)
    if isinstance(config, PreTrainedConfig) and config.get_text_config() is not config:
        return model.get_decoder()  # type: ignore[operator]
    return model


def output_head(model: nn.Module) -> nn.Module | None:
    get_head = getattr(model, "get_output_embeddings", None)
    return get_head() if get_head else None


def weight_of(layer: nn.Module) -> Tensor:
    return layer.weight  # type: ignore[return-value]


def embedding_weight(model: nn.Module) -> Tensor:
    return model.get_input_embeddings().weight  # type: ignore[operator]


def device_of(model: nn.Module) -> torch.device:
    return embedding_weight(model).device


def embedding_rows(model: nn.Module) -> int:
    return len(embedding_weight(model))


def layer_settings(config: PreTrainedConfig, name: str) -> list[int]:
    """One value for each layer, as in Gemma 4, or one for all. Empty where the setting is absent."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    found = [getattr(layer, name, None) for layer in layers]
    return [value for some in found for value in (some if isinstance(some, list | tuple) else [some]) if value]


def stop_ids(generation_config: GenerationConfig) -> list[int]:
    ids = generation_config.eos_token_id
    return [token for token in (ids if isinstance(ids, list) else [ids]) if token is not None]


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The text decoder's linear layers by their full path, without the output head."""
    inside, head = set(text_decoder(model).modules()), output_head(model)
    return {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, LINEAR_TYPES) and layer in inside and layer is not head and _acts_linear(layer)
    }


def _acts_linear(layer: nn.Module) -> bool:
    """Some subclasses of Linear return a router's choices, or take other shapes."""
    if not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward or hasattr(layer, "quant_state"):
        return True
    try:
        with torch.no_grad():
            return layer(layer.weight.new_zeros(1, layer.in_features)).shape == (1, layer.out_features)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False


def trained_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def adapter_layers(model: nn.Module) -> dict[str, AdapterLayer]:
    return {plain_path(path): layer for path, layer in model.named_modules() if isinstance(layer, AdapterLayer)}


def saved_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Those that are trained whole."""
    return {plain_path(path): module for path, module in model.named_modules() if FROZEN_WEIGHTS in vars(module)}


def refuse_adapted(model: nn.Module) -> None:
    """Whether the adapters are ours or PEFT's."""
    if saved_modules(model) or any(
        isinstance(layer, AdapterLayer) or hasattr(layer, "lora_A") for layer in model.modules()
    ):
        raise UserError("This model already has LoRA layers. Give a fresh base, and any saved adapter as `adapter`.")


def blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The stack of layers that holds most of what is trained, or else most of the weights."""

    def size(stack: nn.Module) -> tuple[int, int]:
        parameters = list(stack.parameters())
        return sum(p.numel() for p in parameters if p.requires_grad), sum(p.numel() for p in parameters)

    stacks = {path: m for path, m in model.named_modules() if isinstance(m, nn.ModuleList | nn.Sequential)}
    path = max(stacks, key=lambda path: size(stacks[path]), default="")
    children = stacks.get(path, model).named_children()
    return {plain_path(f"{path}.{name}").lstrip("."): child for name, child in children if size(child)[1]}


def is_hybrid(model: nn.Module) -> bool:
    """Whether it has state-space, linear-attention or convolution layers. Each of those has a convolution in it."""
    return any(isinstance(module, nn.Conv1d) for module in text_decoder(model).modules())


def has_fused_experts(model: nn.Module) -> bool:
    has_stack = any("expert" in name and p.ndim == 3 for name, p in model.named_parameters())
    return has_stack or any(map(is_fused_experts, model.modules()))


def has_dropout(model: nn.Module) -> bool:
    """Whether training draws random numbers, for dropout or a router's jitter."""

    def rates(module: nn.Module) -> list[object]:
        named = [value for name, value in vars(module).items() if "drop" in name or "jitter" in name]
        return [module.p] if isinstance(module, nn.Dropout) else named

    return any(isinstance(rate, float) and rate > 0 for part in text_decoder(model).modules() for rate in rates(part))


def features(layer: nn.Module) -> tuple[int, int]:
    """(d_in, d_out)"""
    d_in, d_out = ("nx", "nf") if isinstance(layer, Conv1D) else ("in_features", "out_features")
    return getattr(layer, d_in), getattr(layer, d_out)


def is_conv1d(layer: nn.Module) -> bool:
    """Whether the checkpoint stores the weight transposed, as GPT-2 does."""
    return isinstance(layer, Conv1D) or getattr(layer, "from_conv1d", False)


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether the layer is only a matmul with a frozen weight and bias, so that we may compute it in its place."""
    if not isinstance(layer, LINEAR_TYPES) or type(layer).forward not in _PLAIN_FORWARDS or "forward" in vars(layer):
        return False
    weight_is_frozen = isinstance(layer, NF4Linear) or not layer.weight.requires_grad
    return weight_is_frozen and (layer.bias is None or not layer.bias.requires_grad)


def base_weight(layer: nn.Module, dtype: torch.dtype) -> Tensor:
    """(d_out, d_in)"""
    if isinstance(layer, NF4Linear):
        return layer.dequantize(dtype)
    weight: Tensor = layer.weight  # type: ignore[assignment]
    return in_dtype(weight, dtype).T if isinstance(layer, Conv1D) else in_dtype(weight, dtype)


def published_class_name(config: PreTrainedConfig) -> str:
    """The auto class that loads the whole of the checkpoint, as servers do."""
    wrapper = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    text_model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    saved_bare = getattr(text_model, "__name__", None) in (config.architectures or ())
    if wrapper is None or wrapper is text_model or saved_bare:
        return "AutoModelForCausalLM"
    return "AutoModelForImageTextToText"


def unwrapped(path: str) -> str:
    """A layer's path from the decoder on, which is the same with and without a wrapper."""
    first, _, rest = path.partition(".")
    return unwrapped(rest) if rest and first in _WRAPPERS else path


def is_wrapped(path: str) -> bool:
    return any(part in _WRAPPERS[1:] for part in path.split("."))


def paths_in(model: nn.Module, paths: Iterable[str]) -> dict[str, str]:
    """What `model` calls each of the layers. One that it does not have keeps its path."""
    present = [path for path, _ in model.named_modules()]
    present += [name for name, parameter in model.named_parameters() if parameter.ndim == 3]  # of fused experts
    own = {unwrapped(path): path for path in present} | {path: path for path in present}
    return {path: own.get(path) or own.get(unwrapped(path), path) for path in paths}
