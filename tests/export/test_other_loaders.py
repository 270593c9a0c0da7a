"""What PEFT, servers and converters make of an export."""

import json
import math
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from lightning import LightningModule
from safetensors.torch import load_file

from benchmarks.architectures.small import save_small, small_model
from lightning_lora import LoRAModule, PeftAdapterBundle, SafeTensorsTeacher
from lightning_lora.callbacks import AdapterExport
from lightning_lora.commands import generate, merge, verify
from lightning_lora.errors import UserError
from tests import exports, runs, tiny
from tests.exports import WEIGHTS, logits, trained

pytestmark = pytest.mark.slow

BATCHES = runs.loader(tiny.padded(tiny.rows()))


def export(base, folder, **options):
    module = LoRAModule(base, **{"lr": 1e-2, "dtype": "float32"} | options)
    runs.trainer(AdapterExport(folder)).fit(module, BATCHES)
    return module.eval()


def config_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def assert_same_logits(found, expected):
    torch.testing.assert_close(logits(found), logits(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("rank", "alpha"), [(16, 32), (8, 0.7)])
def test_with_rslora_alpha_over_r_is_the_trained_scale_and_the_settings_come_back(rank, alpha, base_folder, tmp_path):
    options = {"rank": rank, "alpha": alpha, "rslora": True}
    module, config = export(base_folder, tmp_path, **options), config_of(tmp_path)
    assert not config["use_rslora"] and not config["alpha_pattern"]
    assert config["lora_alpha"] / config["r"] == pytest.approx(alpha / math.sqrt(rank), rel=1e-12)
    assert_same_logits(peft.PeftModel.from_pretrained(tiny.model(), tmp_path), module)
    assert "| rsLoRA | Yes" in (tmp_path / "README.md").read_text()
    bundle = PeftAdapterBundle.load(tmp_path)
    assert (bundle.rank, bundle.alpha, bundle.rslora) == (rank, alpha, True)
    assert torch.equal(logits(LoRAModule(base_folder, adapter=tmp_path, dtype="float32", **options)), logits(module))


def test_rslora_with_other_ranks_keeps_each_scale_and_is_warned_of(base_folder, tmp_path, caplog):
    options = {"rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 5}}
    module = export(base_folder, tmp_path, **options)
    assert not config_of(tmp_path)["use_rslora"] and "differ in rank or scale" in caplog.text
    assert_same_logits(peft.PeftModel.from_pretrained(tiny.model(), tmp_path), module)
    assert_same_logits(LoRAModule(base_folder, adapter=tmp_path, dtype="float32", **options), module)


def test_the_rslora_of_a_peft_model_is_exported_in_the_same_way(tmp_path):
    class Own(LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-2)

    module, settings = Own(), {"r": 4, "lora_alpha": 6, "use_rslora": True, "rank_pattern": {"v_proj": 9}}
    module.model = peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules=["q_proj", "v_proj"], **settings))
    runs.trainer(AdapterExport(tmp_path)).fit(module.train(), BATCHES)
    assert (config_of(tmp_path)["use_rslora"], config_of(tmp_path)["lora_alpha"]) == (False, 12)
    assert_same_logits(peft.PeftModel.from_pretrained(tiny.model(), tmp_path), module.model)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for name in ("qwen3_5", "llama4", "mistral3"):
        save_small(name, folder / name)
    return folder


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("as_object", [False, True])
def test_a_wrapped_decoder_has_the_keys_of_its_checkpoint(as_object, bases, tmp_path):
    base = bases / "qwen3_5"
    module = export(transformers.AutoModelForCausalLM.from_pretrained(base) if as_object else base, tmp_path)
    adapted = {re.sub(r"^base_model\.model\.|\.lora_[AB]", "", key) for key in load_file(tmp_path / WEIGHTS)}
    assert adapted <= load_file(base / "model.safetensors").keys() and all("language_model" in key for key in adapted)
    wrapper = transformers.AutoModelForImageTextToText.from_pretrained(base)
    assert_same_logits(peft.PeftModel.from_pretrained(wrapper, tmp_path), module)
    assert_same_logits(LoRAModule(base, adapter=tmp_path, dtype="float32"), module)


@pytest.mark.parametrize("name", ["qwen3_5", "llama4"])
def test_on_the_bare_text_model_peft_fails_and_does_not_load_nothing(name, bases, tmp_path):
    export(bases / name, tmp_path, targets=["gate_proj", "up_proj"])
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(bases / name), tmp_path)


def test_an_adapter_of_the_bare_text_model_still_merges_and_verifies(bases, tmp_path):
    stock = exports.by_peft(tmp_path / "adapter", bases / "qwen3_5", target_modules=["q_proj", "up_proj"])
    assert not any(check["passed"] is False for check in verify(tmp_path / "adapter")["checks"])
    merge(tmp_path / "adapter", tmp_path / "merged")
    assert_same_logits(transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "merged"), stock)


@pytest.mark.parametrize(("name", "quantize"), [("mistral3", None), ("llama4", None), (None, None), (None, "nf4")])
def test_the_manuals_loading_lines_give_the_trained_model(name, quantize, bases, base_folder, tmp_path, monkeypatch):
    module = export(bases / name if name else base_folder, tmp_path / "runs/mine/adapter", quantize=quantize)
    manual = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(manual.split("```python\n")[1].split("```")[0], names := {})
    assert_same_logits(names["model"], module)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mamba", {"targets": ["in_proj", "out_proj"]}, "PEFT could not load.*out_proj"),
        ("laguna", {"targets": ["shared_experts.up_proj"]}, "PEFT could not load.*misreads a key"),
        ("jamba", {"targets": ["dt_proj"], "quantize": "nf4"}, "PEFT would ignore an adapter on .*dt_proj"),
    ],
)
def test_targets_that_peft_cannot_serve_are_refused_before_training(name, options, message, tmp_path):
    module = LoRAModule(small_model(name), **options)
    with pytest.raises(UserError, match=message):
        runs.trainer(AdapterExport(tmp_path / "adapter")).fit(module, BATCHES)
    assert module.tokens_trained == 0 and not (tmp_path / "adapter").exists()


def test_a_named_layer_that_the_model_never_calls_is_pointed_out(tmp_path, caplog):
    export(small_model("mamba"), tmp_path, targets=["in_proj", "dt_proj"])
    assert caplog.text.count("4 adapted layers get no gradient, such as backbone.layers.0.mixer.dt_proj") == 1


@pytest.mark.parametrize("rows", [260, 300])
def test_resized_embeddings_without_trained_rows_are_refused_before_training(rows, base_folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(base_folder)
    model.resize_token_embeddings(rows, mean_resizing=False)
    with pytest.raises(UserError, match=f"embeddings have {rows} rows.* have 272.*save_pretrained"):
        export(model, tmp_path / "lost", train_tokens="auto" if rows < 272 else None)
    model = transformers.AutoModelForCausalLM.from_pretrained(base_folder)
    model.resize_token_embeddings(rows, mean_resizing=False)
    model.save_pretrained(tmp_path / "resized")
    export(model, tmp_path / "kept", base_path=str(tmp_path / "resized"))
    assert verify(tmp_path / "kept")["passed"] and not config_of(tmp_path / "kept").get("trainable_token_indices")


def test_a_resized_base_may_be_named_after_the_module_is_made(base_folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(base_folder)
    model.resize_token_embeddings(300, mean_resizing=False)
    model.save_pretrained(tmp_path / "resized")
    module = LoRAModule(model, lr=1e-2)
    module.base_path = tmp_path / "resized"
    runs.trainer(AdapterExport(tmp_path / "adapter")).fit(module, BATCHES)
    assert verify(tmp_path / "adapter")["passed"]


def test_verify_and_merge_notice_a_base_with_other_embeddings(base_folder, tmp_path):
    model = tiny.model()
    model.resize_token_embeddings(273, mean_resizing=False)
    export(model, tmp_path / "adapter")
    found = verify(tmp_path / "adapter", base=base_folder, tolerance=10)
    details = {check["name"]: check["detail"] for check in found["checks"] if check["passed"] is False}
    assert details["base"].startswith("training had embeddings of 273 rows, and this model has 272")
    with pytest.raises(UserError, match="273 rows"):
        merge(tmp_path / "adapter", tmp_path / "merged", base=base_folder)


def test_an_export_that_does_not_record_them_fails_by_its_added_tokens(tmp_path):
    folder, tokenizer = shutil.copytree(trained().adapter, tmp_path / "adapter"), tiny.tokenizer()
    exports.edit_json(folder / "lightning_lora.json", vocab_size=None)
    tokenizer.add_tokens([f"<new{number}>" for number in range(13)])
    tokenizer.save_pretrained(folder)
    details = {check["name"]: check["detail"] for check in verify(folder)["checks"] if check["passed"] is False}
    assert details["base"] == "the model has no embedding for the added token '<new12>'"


@pytest.mark.parametrize("setting", ["output_router_logits", "output_hidden_states"])
def test_a_config_that_asks_for_more_outputs_still_generates(setting, tmp_path):
    plain, asking = tiny.save_base(tmp_path / "plain", "qwen3_moe"), tmp_path / "asking"
    tiny.save_base(asking, "qwen3_moe", **{setting: True})
    assert generate(asking, "Hi", max_new_tokens=4) == generate(plain, "Hi", max_new_tokens=4)


def test_a_teacher_whose_head_size_differs_by_layer_has_an_estimate():
    teacher = SafeTensorsTeacher(small_model("gemma4_text"))
    assert teacher.estimate_memory(2, 64) > teacher.estimate_memory(1, 64) > teacher.weight_bytes()
