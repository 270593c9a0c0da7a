"""How a model's parameters are stored in its files, by the renamings and conversions that transformers applies."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel, WeightConverter
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, dot_natural_key, rename_source_key, revert_weight_conversion


@dataclass
class Conversion:
    """Stored tensors that transformers splits, joins or permutes into one or more parameters."""

    converter: WeightConverter
    skeleton: PreTrainedModel
    name: str  # of the first parameter
    patterns: dict[str, str] = field(default_factory=dict)  # for each stored key, the converter's pattern for it

    def parameters(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.name, key, pattern, read(key))  # type: ignore[arg-type]
        converted = converter.convert(self.name, model=self.skeleton, config=self.skeleton.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def names(self, shapes: Mapping[str, Sequence[int]]) -> list[str]:
        """Of its parameters, found without reading any weights."""
        return list(self.parameters(lambda key: torch.empty(shapes[key], device="meta")))

    def stored(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """The parameters as `save_pretrained` would write them."""
        return revert_weight_conversion(self.skeleton, parameters)


def stored_forms(keys: Sequence[str], skeleton: PreTrainedModel) -> tuple[dict[str, str], list[Conversion]]:
    """The key of each parameter that is stored as it is, and the conversions that make the others."""
    transforms = get_model_conversion_mapping(skeleton)
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    parameters, key_of, conversions = skeleton.state_dict(), {}, dict[str, Conversion]()
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, parameters)
        if name not in parameters and key in parameters:
            key_of[key] = key
        elif pattern is None:
            key_of[name] = key
        elif name in parameters:
            conversions.setdefault(name, Conversion(by_pattern[pattern], skeleton, name)).patterns[key] = pattern
    return key_of, list(conversions.values())
