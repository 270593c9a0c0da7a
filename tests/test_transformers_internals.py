"""transformers' non-public names that `_system/transformers_internals.py` relies on. An upgrade may change them."""

import inspect
import pkgutil

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny

CHANGED = "has changed in this version of transformers. Adapt lightning_lora/_system/transformers_internals.py."
# Each name, and the leading parameters that we pass.
NAMES = {
    "models.mixtral.modeling_mixtral:MixtralExperts._apply_gate": ["self", "gate_up_out"],
    "conversion_mapping:get_model_conversion_mapping": ["model"],
    "core_model_loading:WeightRenaming": [],
    "core_model_loading:WeightConverter.add_tensor": ["self", "target_key", "source_key", "source_pattern", "future"],
    "core_model_loading:WeightConverter.convert": ["self", "layer_name", "model", "config"],
    "core_model_loading:dot_natural_key": ["s"],
    "core_model_loading:rename_source_key": [
        "source_key",
        "weight_renamings",
        "weight_converters",
        "base_model_prefix",
        "meta_state_dict",
    ],
    "core_model_loading:revert_weight_conversion": ["model", "state_dict"],
    "core_model_loading:_materialize_copy": ["tensor"],  # which reads a LazyTensor
    "integrations.mxfp4:convert_moe_packed_tensors": ["blocks", "scales"],
    "quantizers.quantizers_utils:should_convert_module": ["full_name", "patterns"],
    "utils:TRANSFORMERS_DYNAMIC_MODULE_NAME": [],
}


@pytest.mark.parametrize("name", NAMES)
def test_a_name_exists_and_takes_our_arguments(name):
    try:
        found = pkgutil.resolve_name(f"transformers.{name}")
    except (ImportError, AttributeError):
        pytest.fail(f"transformers.{name} is gone: it {CHANGED}")
    if expected := NAMES[name]:
        assert list(inspect.signature(found).parameters)[: len(expected)] == expected, f"{name} {CHANGED}"


@pytest.mark.parametrize(("name", "converts"), [("gpt_neox", False), ("qwen3_moe", True)])
def test_stored_keys_map_to_the_models_parameters_and_back(name, converts, tmp_path):
    from lightning_lora._system.transformers_internals import stored_forms  # here, so that the test above can run

    def check(found, expected):
        torch.testing.assert_close(found, expected, msg=lambda detail: f"The key conversion {CHANGED}\n{detail}")

    model = tiny.model(name)
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    key_of, conversions = stored_forms(list(stored), model)
    assert bool(conversions) == converts, f"The way that {name} is stored {CHANGED}"
    parameters = {parameter: stored[key] for parameter, key in key_of.items()}
    for conversion in conversions:
        converted = conversion.parameters(stored.__getitem__)
        parameters |= converted
        check(conversion.stored(converted), {key: stored[key] for key in conversion.patterns})
    check(parameters, dict(model.state_dict()))


def test_an_attention_class_has_its_own_eager_function():
    from lightning_lora._system.transformers_internals import eager_attention

    layer = tiny.model("gpt_oss").model.layers[0].self_attn
    query, key = torch.zeros(1, 4, 1, 16), torch.zeros(1, 2, 1, 16)
    _, weights = eager_attention(type(layer))(layer, query, key, key, None, scaling=1.0)
    torch.testing.assert_close(weights.flatten(), torch.sigmoid(-layer.sinks), msg=f"Eager attention {CHANGED}")
