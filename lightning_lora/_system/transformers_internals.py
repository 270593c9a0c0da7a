"""Every use of transformers' non-public names. tests/test_transformers_internals.py fails when one changes."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import CellType, FunctionType

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, WeightConverter
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, dot_natural_key, rename_source_key, revert_weight_conversion
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

_ROTARY = "apply_rotary_pos_emb"


def is_remote_code(cls: type) -> bool:
    """Whether the class comes from a model's own files, which `trust_remote_code` has let run."""
    return cls.__module__.startswith(f"{TRANSFORMERS_DYNAMIC_MODULE_NAME}.")


def expert_activation(experts: nn.Module, up: Tensor) -> Tensor:
    """What fused experts do between their two projections. Each class brings its own gate."""
    return (experts._apply_gate if experts.has_gate else experts.act_fn)(up)  # type: ignore[operator]


@dataclass
class Conversion:
    """Stored tensors that transformers splits, joins or permutes into one or more parameters."""

    converter: WeightConverter
    skeleton: PreTrainedModel
    name: str  # of the first parameter
    patterns: dict[str, str] = field(default_factory=dict)  # for each stored key, the converter's pattern for it

    @property
    def targets(self) -> list[str]:
        """The names of its parameters, as far as the converter's patterns give them."""
        patterns = self.converter.target_patterns
        return [self.name.replace(patterns[0], pattern) for pattern in patterns]

    def parameters(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.name, key, pattern, read(key))  # type: ignore[arg-type]
        converted = converter.convert(self.name, model=self.skeleton, config=self.skeleton.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def names(self, shapes: Mapping[str, Sequence[int]]) -> list[str]:
        """The names of its parameters, found without reading any weights."""
        return list(self.parameters(lambda key: torch.empty(shapes[key], device="meta")))

    def stored(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """The parameters as `save_pretrained` would write them."""
        return revert_weight_conversion(self.skeleton, parameters)


@dataclass
class LazyTensor:
    """For `from_pretrained`'s `state_dict`. It stands for a slice of safetensors, which is read when it is needed."""

    read: Callable[[], Tensor]
    stored_dtype: str  # as safetensors names it. transformers casts only floats

    def __getitem__(self, _: object) -> Tensor:
        return self.read()

    def get_dtype(self) -> str:
        return self.stored_dtype


def stored_forms(keys: Sequence[str], skeleton: PreTrainedModel) -> tuple[dict[str, str], list[Conversion]]:
    """The key of each parameter that is stored as it is, and the conversions that make the others."""
    transforms = get_model_conversion_mapping(skeleton)
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    parameters = skeleton.state_dict()
    key_of: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, parameters)
        if name not in parameters and key in parameters:
            key_of[key] = key
        elif pattern is None:
            key_of[name] = key
        elif name in parameters:
            conversions.setdefault(name, Conversion(by_pattern[pattern], skeleton, name)).patterns[key] = pattern
    return key_of, list(conversions.values())


def mxfp4_values(blocks: Tensor, scales: Tensor) -> Tensor:
    """From (experts, d_out, blocks, bytes) to (experts, d_in, d_out) in bf16, which holds every value."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks, scales)


def is_skipped(path: str, skip_modules: list[str]) -> bool:
    """Whether transformers would leave this layer out of NF4, given that `llm_int8_skip_modules`."""
    return not should_convert_module(path, skip_modules)


def attention_implementations(config: PreTrainedConfig) -> dict[str, str]:
    """In the form that `set_attn_implementation` takes. It has no public counterpart for reading."""
    parts = {"": config} | {key: getattr(config, key, None) for key in config.sub_configs}
    return {key: part._attn_implementation for key, part in parts.items() if part is not None}


def eager_attention(attention: type[nn.Module]) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """The function that an attention class falls back on. Each model has its own, in no registry."""
    return inspect.unwrap(attention.forward).__globals__["eager_attention_forward"]


def stock_rotary(attention: type[nn.Module]) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """The function by which an attention class rotates, where `with_rotary` can replace it."""
    if _with_global(attention.forward, _ROTARY, None) is None:
        return None
    return inspect.unwrap(attention.forward).__globals__.get(_ROTARY)


@cache
def with_rotary(attention: type[nn.Module], rotary: Callable[..., object]) -> Callable[..., object]:
    """A copy of the class's `forward` that calls `rotary(stock, ...)`. transformers has no registry for rotations."""
    return _with_global(attention.forward, _ROTARY, partial(rotary, stock_rotary(attention))) or attention.forward


def _with_global(function: object, name: str, value: object) -> FunctionType | None:
    """A copy of a function and its decorators in which one global differs. None where it uses no such global."""
    if not isinstance(function, FunctionType):
        return None
    namespace, closure = function.__globals__, function.__closure__ or ()
    if inner := getattr(function, "__wrapped__", None):
        inner_copy = _with_global(inner, name, value)
        if inner_copy is None or CellType(inner) not in closure:
            return None
        closure = tuple(CellType(inner_copy) if cell == CellType(inner) else cell for cell in closure)
    elif name in function.__code__.co_names:
        namespace = namespace | {name: value}
        del namespace["__name__"]  # or torch.compile would look for the global in the module of that name
    else:
        return None
    code = function.__code__.replace()  # torch.compile takes one code object to have one namespace
    duplicate = FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
    duplicate.__kwdefaults__ = function.__kwdefaults__
    return duplicate
