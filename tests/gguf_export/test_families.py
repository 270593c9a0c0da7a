"""Hybrids, mixtures of experts and the other families whose tensors llama.cpp lays out in its own way."""

import shutil

import peft
import pytest
import transformers

from lightning_lora import commands
from lightning_lora.errors import UserError
from tests import exports, tiny
from tests.gguf_export import models
from tests.gguf_export.models import error_against, failures, needs_llama_cpp, train

pytestmark = pytest.mark.slow

GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.6, "logits_scaling": 2, "attention_multiplier": 0.1}
GRANITE4_DENSE = {"num_local_experts": 0, "position_embedding_type": "rope", "layer_types": ["full_attention"] * 2}
GEMMA4_E = {"use_double_wide_mlp": True, "final_logit_softcapping": 2.0}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
LINEAR, EXPERTS = "all-linear", "all-linear,experts"
FAMILIES = {  # the architecture, its config, its tokenizer and the targets
    "smollm3": ("smollm3", {}, "smollm3", LINEAR),
    "qwen3_5": ("qwen3_5", {"head_dim": 32}, "qwen3_5", LINEAR),
    "qwen3_5_moe": ("qwen3_5_moe", {}, None, EXPERTS),
    "gemma4": ("gemma4", GEMMA4_E, "gemma4", LINEAR),
    "gemma4_moe": ("gemma4", GEMMA4_MOE, None, EXPERTS),
    "gpt_oss": ("gpt_oss", {"head_dim": 64, "max_position_embeddings": 131072}, "gpt_oss", EXPERTS),
    "granite": ("granite", GRANITE, None, LINEAR),
    "granitemoe": ("granitemoe", GRANITE, None, EXPERTS),
    "granite4_hybrid": ("granitemoehybrid", GRANITE, None, EXPERTS),
    "granite4_dense": ("granitemoehybrid", GRANITE | GRANITE4_DENSE, None, LINEAR),
    "lfm2": ("lfm2", {}, "lfm2", LINEAR),
    "lfm2_moe": ("lfm2_moe", {}, None, EXPERTS),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    runs = {}

    def adapter_of(family):
        if family not in runs:
            name, config, kind, targets = FAMILIES[family]
            tokens = kind and models.tokenizer(kind)
            runs[family] = train(tmp_path_factory.mktemp(family), name, config, tokens, targets=targets)
        return runs[family]

    return adapter_of


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_answers_as_stock_peft_does(family, trained, tmp_path):
    result = commands.export(trained(family), tmp_path / "out", format="gguf", quantize="f32")
    assert error_against(models.by_peft(trained(family)), "--model", result["file"]) < 2e-3
    assert bool(result["modelfile"]) == (not family.startswith(("gemma4", "gpt_oss")))
    if FAMILIES[family][2]:  # it has its real template
        checks = commands.verify(result["file"])["checks"]
        assert [check["passed"] for check in checks] == [True] * 6, checks


@needs_llama_cpp
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss", "granite4_hybrid"])
def test_an_adapter_follows_the_inputs_and_outputs_that_were_moved(family, trained, tmp_path):
    base = commands.export(trained(family).parent / "base", tmp_path / "base", format="gguf", quantize="f32")
    alone = commands.export(trained(family), tmp_path / "lora", format="gguf-adapter")
    assert error_against(models.by_peft(trained(family)), "--model", base["file"], "--lora", alone["file"]) < 2e-3


@needs_llama_cpp
@pytest.mark.parametrize(("family", "quantize"), [("qwen3_5_moe", "q6_k"), ("granite4_hybrid", "q8_0")])
def test_quantization_spares_the_tensors_that_llama_cpp_needs_in_f32(family, quantize, trained, tmp_path):
    commands.export(trained(family), tmp_path / "out", format="gguf", quantize=quantize)
    result = commands.verify(tmp_path / "out")
    assert result["passed"], failures(result)


@needs_llama_cpp
def test_gpt_oss_differs_only_by_its_yarn_which_limits_the_context(trained, tmp_path):
    adapter = shutil.copytree(trained("gpt_oss"), tmp_path / "adapter")

    def export(longest):
        exports.edit_json(adapter / "lightning_lora.json", data={"longest": longest})
        return commands.export(adapter, tmp_path / str(longest), format="gguf", quantize="f32")

    with pytest.raises(UserError, match="only up to 4,096 tokens, and training had rows of 5,000"):
        export(5000)
    result = export(3000)
    assert result["serve"][0].endswith("--ctx-size 4096")
    base = trained("gpt_oss").parent / "base"
    rounded = transformers.AutoConfig.from_pretrained(base).rope_parameters | {"truncate": True}
    stock = peft.PeftModel.from_pretrained(exports.load(base, rope_parameters=rounded), adapter)
    assert error_against(stock.eval(), "--model", result["file"]) < 1e-4


def test_lora_that_llama_cpp_would_ignore_is_refused_in_an_adapter(trained, tmp_path):
    with pytest.raises(UserError, match="cannot take LoRA on per_layer_model_projection"):
        commands.export(trained("gemma4"), tmp_path / "out", format="gguf-adapter")


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "not every fourth"),
        ("qwen3_5", {"linear_value_head_dim": 16}, "differ in size"),
        ("qwen3_5", {"layer_types": ["full_attention", "linear_attention"]}, "not evenly spaced"),
        ("gemma4", {"num_kv_shared_layers": 1}, "share their keys"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "its swiglu_limit is 3"),
        ("lfm2_moe", {"routed_scaling_factor": 2.0}, "its routed_scaling_factor is 2"),
    ],
)
def test_a_config_that_llama_cpp_cannot_be_told_is_refused(name, config, message, tmp_path):
    with pytest.raises(UserError, match=message):
        commands.export(tiny.save_base(tmp_path / "base", name, **config), tmp_path / "out", format="gguf")
