import re
import shutil

import peft
import pytest
import torch
from huggingface_hub import ModelCard
from lightning import LightningModule
from safetensors.torch import load_file

from lightning_lora import LoRAModule
from lightning_lora.callbacks import AdapterExport
from lightning_lora.commands import generate, merge, verify
from lightning_lora.errors import UserError
from tests import exports, runs, tiny
from tests.exports import logits, trained

BATCHES = runs.loader(tiny.padded(tiny.rows()))


@pytest.mark.parametrize("options", [{}, {"quantize": "nf4"}, {"targets": ("lm_head", "up_proj")}], ids=str)
def test_an_export_holds_only_a_and_b_even_for_the_head(options):
    adapter = trained("qwen2" if "targets" in options else "llama", **options).adapter
    keys = load_file(adapter / exports.WEIGHTS)
    assert keys and all(re.fullmatch(r"base_model\.model\..+\.lora_[AB]\.weight", key) for key in keys)
    assert [file.name for file in adapter.glob("*.safetensors")] == [exports.WEIGHTS]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({}, None),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        ({"target_modules": ["lm_head"]}, "the head's whole weight"),
    ],
    ids=str,
)
def test_anything_else_in_a_peft_model_is_warned_of_before_training(options, named, tmp_path, caplog):
    class Own(LightningModule):
        def training_step(self, batch):
            self.warnings = [message for message in caplog.messages if "vLLM" in message]
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-2)

    module = Own()
    module.model = peft.get_peft_model(tiny.model(), peft.LoraConfig(**{"target_modules": ["q_proj"]} | options))
    runs.trainer(AdapterExport(tmp_path)).fit(module.train(), BATCHES)
    assert [named in message for message in module.warnings] == [True] * bool(named)
    assert verify(tmp_path, base=trained().base)["drift"] < 1e-4


def test_the_cards_lines_load_the_model_and_answer(tmp_path, monkeypatch, capsys):
    adapter = trained(steps=60, chat_template="plain").adapter
    merge(adapter, tmp_path)
    for folder in (adapter, tmp_path):
        code = (folder / "README.md").read_text().split("```python\n")[1].split("```")[0]
        monkeypatch.chdir(folder)
        exec(code.replace("'Hello'", "'France?'"), {})
        assert capsys.readouterr().out == "Paris\n"


def test_the_card_has_hub_metadata_and_keeps_a_users_edits(tmp_path):
    def export():
        module = LoRAModule(tiny.model(), base_path="some/base", quantize="nf4")
        runs.trainer(AdapterExport(tmp_path)).fit(module, BATCHES)

    export()
    data = ModelCard.load(card := tmp_path / "README.md").data
    assert (data.base_model, data.library_name, data.base_model_relation) == ("some/base", "peft", "adapter")
    assert "qlora" in data.tags and "bnb_4bit_quant_type='nf4'" in card.read_text()
    card.write_text("Mine.")
    export()
    assert card.read_text() == "Mine."


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "qwen3_next", "falcon"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
def test_the_cards_lines_give_the_trained_model_of_qlora(name, dtype, tolerance, monkeypatch):
    run = trained(name, quantize="nf4", dtype=dtype)
    code = (run.adapter / "README.md").read_text().split("```python\n")[1].split("```")[0]
    monkeypatch.chdir(run.adapter)
    exec(code.replace("max_new_tokens=64", "max_new_tokens=2"), names := {})
    is_close = torch.isclose(logits(names["model"]), logits(run.module), atol=tolerance, rtol=tolerance).all(-1)
    may_differ = (name, dtype) == ("qwen3_next", "bfloat16")  # rounding can send one token to another expert
    assert (~is_close).sum() <= may_differ


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 99}, "Upgrade"), ({"data": []}, "not as lightning-lora wrote it"), ({"dtype": "x"}, "dtype")],
)
def test_a_record_that_cannot_be_read_is_refused(change, message, tmp_path):
    folder = shutil.copytree(trained().adapter, tmp_path / "adapter")
    exports.edit_json(folder / "lightning_lora.json", **change)
    with pytest.raises(UserError, match=message):
        generate(folder, "Hi")


def test_a_new_export_drops_an_old_probe_and_keeps_a_tokenizer_that_the_user_saved(tmp_path, monkeypatch):
    tiny.tokenizer().save_pretrained(tmp_path)
    runs.trainer(AdapterExport(tmp_path, every_n_train_steps=1)).fit(LoRAModule(tiny.model()), BATCHES)
    monkeypatch.setattr("lightning_lora._export.writer.Export._take_probe", lambda _: None)
    runs.trainer(AdapterExport(tmp_path)).fit(LoRAModule(tiny.model()), BATCHES)
    assert not (tmp_path / "probe.json").exists()
    assert (tmp_path / "step-1/probe.json").exists() and (tmp_path / "tokenizer.json").exists()
