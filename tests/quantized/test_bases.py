"""Bases that are published quantized: each loads as its own library reads it, and trains, merges and verifies."""

import functools
import json
import os
import re
import shutil
import sys
import weakref
from functools import partial

import gguf
import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file

from lightning_lora import LoRAModule, commands, load_base
from lightning_lora._models.quantized.files import WeightFiles
from lightning_lora.callbacks import AdapterExport
from lightning_lora.errors import UserError
from tests import exports, judge, runs, tiny
from tests.exports import load, logits
from tests.gguf_export.models import error_against, needs_llama_cpp
from tests.quantized import checkpoints
from tests.quantized.checkpoints import LAYER

OVERLAPPING = {"FP8_DYNAMIC": ["Linear"], "W8A16": ["re:.*[pv]_proj"], "W4A16_ASYM": ["re:.*?mlp"]}
WRITERS = {
    "fp8": checkpoints.fp8,
    "fp8-bf16": partial(checkpoints.fp8, dtype=torch.bfloat16),
    "fp8-experts": partial(checkpoints.fp8, name="qwen3_moe", changes=checkpoints.FOR_GGUF, scale_fmt="ue8m0"),
    "fp8-vision": partial(checkpoints.fp8, name="gemma3_vision", weight_block_size=None),
    "mxfp4": checkpoints.mxfp4,
    "compressed-fp8": partial(checkpoints.compressed, groups={"FP8": ["Linear"]}),
    "compressed-block": partial(checkpoints.compressed, groups={"FP8_BLOCK": ["Linear"]}),
    "compressed-mixed": partial(checkpoints.compressed, groups=OVERLAPPING),
    "fp4": checkpoints.fp4,
    "fp4-conv1d": partial(checkpoints.fp4, name="gpt2"),
    **{name: partial(checkpoints.packed, name=name) for name in ("gptq2", "gptq4", "gptq8", "awq")},
    "nf4-single": partial(checkpoints.nf4, bnb_4bit_quant_storage="bfloat16"),
    "nf4-skips": checkpoints.nf4_with_skips,
    "nf4-vision": partial(checkpoints.nf4_with_skips, name="gemma3_vision"),
    "nf4-experts": checkpoints.nf4_by_expert,
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Gives a format's folder, and the model that its library reads there."""

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        expected = WRITERS[name](folder)
        shutil.rmtree(folder / "plain", ignore_errors=True)
        return folder, expected

    return write


def fit(base, out, **options):
    module = LoRAModule(base, **{"lr": 1e-2, "dtype": "float32"} | options)
    runs.trainer(AdapterExport(out)).fit(module, runs.loader(tiny.padded(tiny.rows())))
    return module.eval()


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def stored_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def run_card(adapter):
    found = {}
    code = re.search("```python\n(.*?)tokenizer = ", (adapter / "README.md").read_text(), re.DOTALL)[1]
    exec(
        code.replace("folder = '.'", f"folder = {str(adapter)!r}").replace("mkdtemp()", repr(f"{adapter}-card")), found
    )
    return found["model"]


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.startswith("nf4")])
def test_the_weights_are_those_that_the_formats_library_reads(name, stored):
    folder, expected = stored(name)
    model = load_base(folder, dtype=expected.dtype)
    in_fp16 = name.startswith(("gptq", "awq"))  # their layers compute in it
    assert_close(model.state_dict(), expected.state_dict(), 3e-4 if in_fp16 else 1e-7)
    assert not hasattr(model.config, "quantization_config") and model.name_or_path == str(folder)


def test_transformers_reads_the_mxfp4_checkpoint_as_we_do(stored):
    folder, _ = stored("mxfp4")
    stock = load(folder, quantization_config=transformers.Mxfp4Config(dequantize=True), dtype="bfloat16")
    judge.assert_identical(load_base(folder, dtype="bfloat16").state_dict(), stock.state_dict())


@pytest.mark.parametrize("name", [name for name in WRITERS if name.startswith("nf4")])
def test_a_repository_in_nf4_answers_as_its_dequantized_weights_do(name, stored):
    folder, expected = stored(name)
    model = load_base(folder, dtype="float32")
    assert_close(
        logits(model), logits(expected), 0.03 if name == "nf4-experts" else 1e-4
    )  # their scales are rounded anew
    assert stored_bytes(model) < 0.75 * stored_bytes(expected)


def test_fp8_blocks_that_do_not_divide_a_layer_keep_their_size(stored, tmp_path):
    """As in DeepSeek-V3, under its names. 64 rows in blocks of 48 could be taken for two blocks of 32."""
    folder, expected = stored("compressed-block")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    exports.edit_json(
        tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [48, 48]}
    )
    exports.edit_tensors(
        tmp_path / "model.safetensors", lambda t: t.update({f"{k}_inv": t.pop(k) for k in list(t) if "_scale" in k})
    )
    assert_close(load_base(tmp_path, dtype="float32").state_dict(), expected.state_dict(), 1e-7)


def test_an_fp8_checkpoint_may_hold_mxfp4_matrices(stored, tmp_path):
    shutil.copytree(stored("fp8")[0], tmp_path, dirs_exist_ok=True)
    codes, scales, values = checkpoints.ggml_mxfp4(torch.randn(32, 64))

    def replace(tensors):
        del tensors[f"{LAYER}.weight_scale_inv"]
        tensors[f"{LAYER}.weight"] = codes.flatten(1).view(torch.int8)
        tensors[f"{LAYER}.scale"] = scales.view(torch.float8_e8m0fnu)

    exports.edit_tensors(tmp_path / "model.safetensors", replace)
    assert torch.equal(load_base(tmp_path, dtype="float32").get_submodule(LAYER).weight, values)


def test_of_two_patterns_that_match_a_layer_the_first_in_the_alphabet_counts(stored, tmp_path):
    folder, expected = stored("compressed-mixed")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    groups = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]
    for group, targets in zip(groups.values(), OVERLAPPING.values(), strict=True):  # the library wrote them apart
        group["targets"] = targets
    with_settings(config_groups=groups)(tmp_path)
    assert_close(load_base(tmp_path, dtype="float32").state_dict(), expected.state_dict(), 1e-7)


def test_gptq_v2_stores_its_zeros_as_they_are(tmp_path):
    expected = checkpoints.packed(tmp_path, "gptq8", checkpoint_format="gptq_v2")

    def convert(tensors):
        tensors[f"{LAYER}.qzeros"].view(torch.uint8).add_(1)
        del tensors[f"{LAYER}.g_idx"]

    exports.edit_tensors(tmp_path / "model.safetensors", convert)
    assert_close(load_base(tmp_path, dtype="float32").state_dict(), expected.state_dict(), 3e-4)


@pytest.mark.parametrize(
    ("sym", "layout", "stored_zeros", "zeros"),
    [
        (True, "gptq", [127] * 4, [128] * 4),
        (True, "gptq", [128] * 4, [128] * 4),
        (True, "gptq_v2", [127] * 4, [128] * 4),
        (False, "gptq", [255, 5, 255, 9], [0, 6, 0, 10]),  # nothing carries over into the next zero
    ],
)
def test_gptqs_zeros_are_read_as_its_servers_do(sym, layout, stored_zeros, zeros, tmp_path):
    checkpoints.packed(tmp_path, "gptq8", sym=sym, checkpoint_format=layout)

    def replace(tensors):
        tensors[f"{LAYER}.qzeros"].view(torch.uint8).view(-1, 4).copy_(torch.tensor(stored_zeros))
        tensors[f"{LAYER}.qweight"].zero_()
        tensors[f"{LAYER}.scales"].fill_(1)

    exports.edit_tensors(tmp_path / "model.safetensors", replace)
    assert (-load_base(tmp_path, dtype="float32").get_submodule(LAYER).weight[:4, 0]).tolist() == zeros


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fp8", {"quantize": "nf4"}),
        ("fp8-vision", {}),
        ("fp8-experts", {"targets": ["all-linear", "experts"], "rank": 2}),
        ("mxfp4", {"quantize": "nf4"}),
        ("compressed-fp8", {}),
        ("fp4-conv1d", {}),
        ("gptq4", {"targets": ["q_proj"]}),
        ("nf4-single", {}),
        ("nf4-skips", {"targets": "attention", "modules_to_save": ["layers.1.mlp.down_proj"]}),
        ("nf4-vision", {}),
        ("nf4-experts", {}),
    ],
)
def test_plan_merge_and_verify_see_the_weights_of_training(name, options, stored, tmp_path):
    folder, _ = stored(name)
    planned = commands.plan(str(folder), dtype="float32", **options)
    base = load_base(folder, dtype="float32", quantize=options.get("quantize"))
    assert planned["parts"]["base"] == stored_bytes(base)
    if name != "nf4-vision":  # only the loaded model shows that transformers would misread its list of skipped layers
        assert (planned["serving"]["peft"] is None) == (name in ("nf4-single", "nf4-skips"))

    module = fit(folder, tmp_path / "adapter", **options)
    verified = commands.verify(tmp_path / "adapter")
    assert verified["passed"] and ("serve a merged model" in str(verified)) != name.startswith("nf4")
    assert "must be merged" in planned["serving"]["vllm-adapter"]
    assert commands.merge(tmp_path / "adapter", tmp_path / "merged")["weights"] == "dequantized"
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    assert_close(logits(load(tmp_path / "merged")), logits(module))
    if name in ("compressed-fp8", "nf4-vision"):
        assert commands.verify(tmp_path / "merged")["passed"]
        assert_close(logits(run_card(tmp_path / "adapter")), logits(module))


def test_a_merge_has_the_rounding_of_the_runs_dtype(stored, tmp_path):
    module = fit(stored("fp8-bf16")[0], tmp_path / "adapter", dtype="bfloat16", targets=["q_proj"])
    for dtype in (torch.float32, torch.float16):
        commands.merge(tmp_path / "adapter", out := tmp_path / str(dtype), dtype=dtype)
        merged = load_file(out / "model.safetensors")
        assert {tensor.dtype for tensor in merged.values()} == {dtype}
        assert torch.equal(merged[f"{LAYER}.weight"], module.model.get_submodule(LAYER).weight.to(dtype))


def test_another_tools_adapter_leaves_the_skipped_layers_unrounded(stored, tmp_path):
    folder, expected = stored("nf4-skips")
    exports.by_peft(tmp_path / "adapter", folder, target_modules=["q_proj"])
    commands.merge(tmp_path / "adapter", tmp_path / "merged", into="dequantized")
    key = "model.layers.1.mlp.up_proj.weight"
    assert torch.equal(load_file(tmp_path / "merged/model.safetensors")[key], expected.get_parameter(key))


@needs_llama_cpp
@pytest.mark.parametrize(("name", "options"), [("fp8-experts", {}), ("mxfp4", {"quantize": "nf4"})])
def test_llama_cpp_answers_as_a_run_on_a_quantized_base_does(name, options, stored, tmp_path):
    module = fit(stored(name)[0], tmp_path / "adapter", targets=["all-linear", "experts"], rank=2, **options)
    file = commands.export(tmp_path / "adapter", tmp_path / "out", format="gguf", quantize="f32")["file"]
    assert error_against(module, "--model", file) < 1e-4


def test_a_gguf_file_has_the_experts_as_training_rounded_them(stored, tmp_path):
    fit(stored("nf4-experts")[0], tmp_path / "adapter")
    with pytest.raises(UserError, match="cannot be served as a GGUF adapter"):
        commands.export(tmp_path / "adapter", tmp_path / "alone", format="gguf-adapter")
    commands.merge(tmp_path / "adapter", tmp_path / "merged")
    merged = load(tmp_path / "merged").model.layers[0]
    file = commands.export(tmp_path / "adapter", tmp_path / "out", format="gguf", quantize="f32")["file"]
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(file).tensors}
    assert torch.equal(tensors["blk.0.attn_v.weight"], merged.self_attn.v_proj.weight)
    assert torch.equal(tensors["blk.0.ffn_down_exps.weight"], merged.mlp.experts.down_proj)


@pytest.mark.parametrize(("name", "at_once"), [("fp8", 1), ("mxfp4", 1), ("nf4-experts", 8)])
def test_on_the_way_into_nf4_few_weights_are_floats_at_once(name, at_once, stored, monkeypatch):
    """One, or those of a layer's experts that transformers fuses. A router stays in floats."""
    alive, counts, values = weakref.WeakSet(), [], WeightFiles.values

    def watched(self, key, dtype):
        found = values(self, key, dtype)
        if "_proj" in key:
            alive.add(found.untyped_storage())
            counts.append(len(alive))
        return found

    monkeypatch.setattr(WeightFiles, "values", watched)
    load_base(stored(name)[0], quantize="nf4", dtype="float32")
    assert len(counts) > 2 * at_once and max(counts) <= at_once
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ


def test_the_generation_config_is_kept(stored, tmp_path):
    shutil.copytree(stored("fp8")[0], tmp_path, dirs_exist_ok=True)
    exports.edit_json(tmp_path / "generation_config.json", eos_token_id=[256, 257])
    assert load_base(tmp_path).generation_config.eos_token_id == [256, 257]


@pytest.mark.parametrize("name", ["fp8", "mxfp4", "compressed-fp8"])
def test_inspect_counts_no_scales(name, stored):
    folder, expected = stored(name)
    assert commands.inspect(folder)["parameters"] == expected.num_parameters()


def is_downloaded(name, file, commit):
    return isinstance(try_to_load_from_cache(name, file, revision=commit), str)


def with_settings(**changes):
    def edit(folder):
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        exports.edit_json(folder / "config.json", quantization_config=settings | changes)

    return edit


def with_tensors(change):
    return lambda folder: exports.edit_tensors(folder / "model.safetensors", change)


def with_tensor(name, tensor):
    return with_tensors(lambda tensors: tensors.update({f"{LAYER}.{name}": tensor}))


def in_eight_bits(folder):
    groups = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]
    for group in groups.values():
        group["weights"]["num_bits"] = 8
    with_settings(config_groups=groups)(folder)


def as_modelopt(folder):
    exports.edit_json(folder / "config.json", quantization_config=None)
    (folder / "hf_quant_config.json").write_text("{}")


def rename_experts(tensors):
    """As Unsloth's gpt-oss in NF4, whose experts only Unsloth's own layers know."""
    for key in list(tensors):
        tensors[re.sub(r"experts\.(\d)\.(\w+)", r"experts.\2s.\1", key)] = tensors.pop(key)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("fp8", with_settings(quant_method="hqq"), "quantized with hqq"),
        ("fp8", as_modelopt, "quantized with modelopt"),
        ("fp8", with_tensors(lambda t: t.pop(f"{LAYER}.weight_scale_inv")), "k_proj.weight in no form of fp8"),
        ("fp8", with_tensor("weight_scale_inv", torch.ones(3, 5)), "fit neither"),
        ("fp8", with_tensor("weight_scale_inv", torch.ones(4, 2)), "fit neither"),  # as MiMo-V2's keys, by head
        ("fp8", with_tensor("weight", torch.ones(32, 64)), "holds .*k_proj.weight_scale_inv, and it is not known"),
        ("fp8", with_tensor("weight_offset", torch.ones(2, 2)), "holds .*k_proj.weight_offset, and it is not known"),
        ("compressed-mixed", in_eight_bits, "other bits or groups"),
        ("fp4", with_settings(load_in_4bit=False, load_in_8bit=True), "quantized with int8"),
        ("gptq4", with_settings(checkpoint_format="marlin"), "'marlin' layout"),
        ("gptq4", with_settings(rotation="hadamard"), "rotates"),
        ("gptq4", with_tensor("qzeros", torch.zeros(2, 3).int()), "3 bits"),
        ("awq", with_settings(version="gemv"), "'gemv' layout"),
        ("awq", with_tensors(lambda t: t.update({"model.layers.0.mlp.act.scales": torch.ones(96)})), "an activation"),
        ("compressed-fp8", with_settings(transform_config={"config_groups": {}}), "rotates"),
        ("compressed-fp8", with_settings(config_groups={"group": {"weights": 3}}), "does not understand"),
        ("compressed-mixed", with_tensor("weight_g_idx", torch.ones(2)), "out of order"),
        ("nf4-experts", with_tensors(rename_experts), "has no model.layers.0.mlp.experts.gate_up_proj"),
    ],
)
def test_what_cannot_be_read_is_refused_before_any_download(name, change, cause, stored, hub, tmp_path):
    change(folder := shutil.copytree(stored(name)[0], tmp_path / "base"))
    (folder / "README.md").write_text("---\nbase_model:\n- owner/original\n---\n")
    commit = hub.publish("owner/quantized", folder)
    exports.by_peft(tmp_path / "adapter", exports.trained().base)
    for command in (
        lambda: LoRAModule("owner/quantized").configure_model(),
        lambda: commands.plan("owner/quantized"),
        lambda: commands.merge(tmp_path / "adapter", tmp_path / "merged", base="owner/quantized"),
        lambda: commands.verify(tmp_path / "adapter", base="owner/quantized"),
    ):
        with pytest.raises(UserError, match=f"{cause}.*made from owner/original"):
            command()
    assert is_downloaded("owner/quantized", "config.json", commit)
    assert not is_downloaded("owner/quantized", "model.safetensors", commit)


@pytest.mark.parametrize("name", ["fp8", "gptq4"])
def test_quantized_weights_that_the_config_does_not_declare_are_refused(name, stored, hub, tmp_path):
    folder = shutil.copytree(stored(name)[0], tmp_path / "base")
    exports.edit_json(folder / "config.json", quantization_config=None)
    commit = hub.publish("owner/bare", folder)
    with pytest.raises(UserError, match="has no quantization_config"):
        load_base("owner/bare")
    with pytest.raises(UserError, match="has no quantization_config"):
        commands.export("owner/bare", tmp_path / "out", format="gguf")
    assert not is_downloaded("owner/bare", "model.safetensors", commit)


def test_a_wrong_width_that_no_header_shows_stops_the_loading(tmp_path):
    checkpoints.compressed(tmp_path, {"W8A16": ["Linear"]})
    exports.edit_tensors(
        tmp_path / "model.safetensors", lambda t: t.update({f"{LAYER}.weight_shape": torch.tensor([32, 32])})
    )
    with pytest.raises(UserError, match="not in the 8 bits"):
        load_base(tmp_path)


def test_a_checkpoint_with_only_its_cache_quantized_loads(tmp_path):
    settings = {"quant_method": "compressed-tensors", "config_groups": None, "kv_cache_scheme": {"num_bits": 8}}
    exports.edit_json(tiny.save_base(tmp_path) / "config.json", quantization_config=settings)
    judge.assert_identical(load_base(tmp_path, dtype="float32").state_dict(), tiny.model().state_dict())


def test_a_quantized_base_on_the_hub_is_planned_from_its_headers_and_loads(stored, hub):
    folder, expected = stored("fp8")
    commit = hub.publish("owner/fp8", folder)
    assert commands.plan("owner/fp8", dtype="float32")["parts"]["base"] == stored_bytes(expected)
    assert not is_downloaded("owner/fp8", "model.safetensors", commit)
    assert_close(logits(load_base("owner/fp8", dtype="float32")), logits(expected))
    assert is_downloaded("owner/fp8", "model.safetensors", commit)


@pytest.mark.parametrize("is_old", [False, True])
def test_without_a_recent_compressed_tensors_the_error_says_what_to_install(is_old, stored, monkeypatch):
    folder, _ = stored("compressed-fp8")
    if is_old:
        monkeypatch.setattr("lightning_lora._models.quantized.compressed.version", lambda _: "0.18.0")
    else:
        monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    with pytest.raises(UserError, match="pip install -U compressed-tensors"):
        commands.plan(str(folder))


def test_a_loaded_model_that_is_still_quantized_is_refused(stored):
    with pytest.raises(UserError, match=r"quantized with fp4\. Give its hub id or its folder"):
        LoRAModule(load(stored("fp4")[0])).configure_model()
