"""Bases, adapters and tokens that are not quite what their configs say."""

import gguf
import pytest
import torch
import transformers

from lightning_lora import InstructionDataModule, LoRAModule, commands
from lightning_lora.callbacks import AdapterExport
from lightning_lora.errors import UserError
from tests import exports, runs, tiny


def fit(base, out, rows, **options):
    module = LoRAModule(base, dtype="float32", lr=1e-2, **options)
    runs.trainer(AdapterExport(out), max_steps=2).fit(module, InstructionDataModule(rows, val_fraction=0))
    return out


def test_a_note_in_an_adapters_config_is_ignored_unless_a_later_peft_wrote_it(base_folder, tmp_path):
    exports.by_peft(tmp_path / "adapter", base_folder)
    exports.edit_json(tmp_path / "adapter/adapter_config.json", unsloth_training_method="lora")
    assert commands.merge(tmp_path / "adapter", tmp_path / "merged")["layers"]
    exports.edit_json(tmp_path / "adapter/adapter_config.json", peft_version="99.0")
    with pytest.raises(UserError, match="unsloth_training_method"):
        commands.merge(tmp_path / "adapter", tmp_path / "other")


def test_a_head_that_the_config_calls_tied_is_exported(chats_file, tmp_path):
    tiny.save_base(tmp_path / "base")
    exports.edit_json(tmp_path / "base/config.json", tie_word_embeddings=True)
    adapter = fit(tmp_path / "base", tmp_path / "adapter", chats_file)
    file = commands.export(adapter, tmp_path / "out", format="gguf", quantize="f32")["file"]
    [head] = [tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == "output.weight"]
    assert torch.equal(torch.tensor(head.data), tiny.model().lm_head.weight)
    with pytest.raises(UserError, match=r"config\.json has tie_word_embeddings"):
        fit(tmp_path / "base", tmp_path / "other", chats_file, new_tokens=["<berth>"])


def test_a_new_token_that_would_be_written_back_garbled_is_refused(base_folder, chats_file, tmp_path):
    with pytest.raises(UserError, match="would write the new token 'Südkai' as"):
        fit(base_folder, tmp_path / "adapter", chats_file, new_tokens=["北码头", "Südkai"])


def test_token_rows_on_a_base_that_is_stored_in_nf4_are_verified_in_the_dtype_of_training(
    base_folder, chats_file, tmp_path
):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"quantization_config": config, "device_map": "cpu", "dtype": torch.bfloat16}
    transformers.AutoModelForCausalLM.from_pretrained(base_folder, **options).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    adapter = fit(tmp_path / "base", tmp_path / "adapter", chats_file, train_tokens=[tiny.tokenizer().eos_token_id])
    assert commands.verify(adapter)["drift"] < 1e-4
