"""Loading a frozen base model from a folder or the hub."""

import copy
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules import module as torch_hooks
from torch.overrides import TorchFunctionMode

from lightning_lora._hub.source import ModelSource
from lightning_lora._models.experts.forward import set_projection
from lightning_lora._models.experts.storage import accept_unquantized_experts, expert_layers, quantizing_experts
from lightning_lora._models.hybrid_kernels import choose_kernels_for
from lightning_lora._models.nf4.quantize import adopt_nf4, base_dtype, cast_base, is_plain_subclass, refuse_unquantized
from lightning_lora._models.quantized.config import stored_as_nf4
from lightning_lora._models.quantized.files import quantized_files, refuse_undeclared
from lightning_lora._models.quantized.load import load_quantized
from lightning_lora._models.structure import is_hybrid, leaf, linear_layers, output_head
from lightning_lora._models.weight_reads import weight_reads
from lightning_lora._system.activity import activity
from lightning_lora._system.devices import best_dtype, choose_device, parse_dtype
from lightning_lora._system.heap import READ_AHEAD, MappedFiles
from lightning_lora._system.logging import quietly
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError, check_choice


def load_base(
    base: str | os.PathLike[str],
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    quantize: str | None = None,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    allow_pickle: bool = False,
) -> nn.Module:
    """A frozen causal language model in training mode, ready for `apply_lora`."""
    check_choice("quantize", quantize, (None, "nf4"))
    place = choose_device(device)
    source = ModelSource(os.fspath(base), revision, trust_remote_code, allow_pickle)
    model = load_weights(source, quantize, parse_dtype(dtype) or best_dtype(place), place)
    accept_unquantized_experts(model)
    return model


@activity("Loading the weights")
def load_weights(
    source: ModelSource,
    quantize: str | None,
    dtype: torch.dtype,
    device: torch.device,
    *,
    on_host: bool = False,
    float_experts: bool = False,
) -> transformers.PreTrainedModel:
    """With `on_host`, the model is left in host memory, and `device` only quantizes it, one tensor at a time.

    With `float_experts`, fused experts are not quantized.
    """
    config = source.config()
    quantizing = not stored_as_nf4(config) and bool(quantize)
    auto_class = _auto_class(config, source)
    skeleton = bare_skeleton(source, config, auto_class)
    refuse_undeclared(source, config, skeleton)
    files = quantized_files(source, config, skeleton)
    wants_nf4_experts = quantize or (files is not None and files.has_nf4_experts)
    packs_experts = bool(wants_nf4_experts and not float_experts and expert_layers(skeleton))
    final = torch.device("cpu") if on_host else device
    home = torch.device("cpu") if packs_experts else final  # transformers would reserve room for them as floats
    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": home}}
    if quantizing:  # transformers quantizes each tensor as it reads it
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=modules_to_skip(skeleton, weight_reads(skeleton).never_called),
        )
    if not is_hybrid(skeleton):  # on a GPU, transformers would fetch kernels from the hub for what we fuse ourselves
        options["use_kernels"] = False
    with quietly(), ExitStack() as hooks:
        if sum(weight.nbytes for weight in skeleton.parameters()) > READ_AHEAD:
            hooks.enter_context(releasing_pages())
        if quantizing:
            hooks.enter_context(torch_hooks.register_module_module_registration_hook(_as_plain_linear))  # type: ignore[arg-type]
        if (quantizing or packs_experts) and device != home:
            hooks.enter_context(_QuantizingOn(device))
        experts = hooks.enter_context(quantizing_experts(final)) if packs_experts else {}
        if files is None:
            model, missing = source.model(auto_class, **options)
        else:
            model, missing = load_quantized(files, config, auto_class, **options)
    if missing:
        raise UserError(
            f"{source.name} lacks {len(missing)} weights of a {type(model).__name__}, such as {missing[0]}, "
            "which would be left random. Is it a complete causal language model?"
        )
    if home != device:
        choose_kernels_for(model, device)
    adopt_nf4(model)
    for (module, name), layer in experts.items():
        set_projection(module, name, layer)
    if home != final:
        nn.Module.to(model, final)  # transformers' own `to` refuses some quantized models
    cast_base(model, base_dtype(model))  # a checkpoint in NF4 remembers the dtype that it was quantized from
    if quantize:
        refuse_unquantized(model)
    return model.requires_grad_(False).train()


def modules_to_skip(model: nn.Module, names: Collection[str]) -> list[str] | None:
    """The layers of these names, for `BitsAndBytesConfig`. There a list replaces the default, which is the head."""
    kept, head = [path for path in linear_layers(model) if leaf(path) in names], output_head(model)
    return [*kept, *(path for path, layer in model.named_modules() if layer is head)] if kept else None


def _as_plain_linear(_: nn.Module, __: str, layer: nn.Module) -> nn.Linear | None:
    """transformers quantizes no subclass of Linear."""
    if not isinstance(layer, nn.Linear) or not is_plain_subclass(layer):
        return None
    return nn.Linear(layer.in_features, layer.out_features, layer.bias is not None, layer.weight.device)


class _QuantizingOn(TorchFunctionMode):
    """Runs bitsandbytes' quantizing on a device, for tensors that stay on the host. A CPU needs an hour for a 70B."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[object] = (), kwargs: Json | None = None
    ) -> object:
        if not str(func).startswith("bitsandbytes.quantize_"):
            return func(*args, **kwargs or {})
        moved = [value.to(self._device) if isinstance(value, torch.Tensor) else value for value in args]
        return tuple(result.cpu() for result in func(*moved, **kwargs or {}))


def load_skeleton(source: ModelSource, config: transformers.PreTrainedConfig) -> transformers.PreTrainedModel:
    """The model's modules and shapes, with no weights. A quantization that cannot be read is refused here."""
    skeleton = bare_skeleton(source, config, _auto_class(config, source))
    quantized_files(source, config, skeleton)
    return skeleton


def bare_skeleton(
    source: ModelSource, config: transformers.PreTrainedConfig, auto_class: Any
) -> transformers.PreTrainedModel:
    """Whatever its weights' files hold."""
    config = copy.deepcopy(config)
    config.name_or_path = source.folder()  # where any code of the model's own is, as of its commit
    with source.loading("architecture"), quietly(), torch.device("meta"), torch.random.fork_rng(devices=[]):
        return auto_class.from_config(config, trust_remote_code=source.trust_remote_code)


def _auto_class(config: transformers.PreTrainedConfig, source: ModelSource) -> Any:
    """The auto classes have no public base class."""
    if not getattr(config, "is_encoder_decoder", False):
        if source.with_vision and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        remote = getattr(config, "auto_map", {})
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote:
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    raise UserError(f"{source.name} is a {config.model_type} model, not a causal language model.")


@contextmanager
def releasing_pages() -> Iterator[None]:
    """transformers keeps whole files mapped. On Linux, this frees their pages as they are read."""
    files = MappedFiles()

    def after_each_weight(_: nn.Module, __: str, weight: nn.Parameter) -> None:
        if not weight.is_meta:
            files.release_if_grown()

    with torch_hooks.register_module_parameter_registration_hook(after_each_weight):
        yield
    files.release()
