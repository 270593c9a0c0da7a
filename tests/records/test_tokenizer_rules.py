"""A model is trained on the rules of its own tokenizer.json, and a stored run on those that it began with."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer

from lightning_lora import InstructionDataModule, LoRAModule, commands
from lightning_lora._export.saved import SavedModel
from lightning_lora._hub import source
from lightning_lora.data._module import corpus_of
from tests import runs, tiny
from tests.data.samples import write_jsonl
from tests.exports import edit_json
from tests.gguf_export.models import byte_level

TEXT = "Steps:\n\n1. In 1999, 1234567 of 20000"


def make_base(folder, name="llama"):
    """As SmolLM2: the file splits digits, and the class that it names does not."""
    tokenizer = byte_level(
        "smollm", ["<|user|>", "<|assistant|>"], eos="<|end|>", chat_template=tiny.tokenizer().chat_template
    )
    tiny.model(name, vocab_size=len(tokenizer) + 1, eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    edit_json(
        folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", unk_token="<|end|>", bos_token="<|end|>"
    )
    return folder


def by_file(folder):
    return Tokenizer.from_file(str(Path(folder, "tokenizer.json"))).encode(TEXT, add_special_tokens=False).ids


def ids(tokenizer):
    return tokenizer.encode(TEXT, add_special_tokens=False)


def by_transformers(folder):
    return ids(transformers.AutoTokenizer.from_pretrained(folder))


@pytest.fixture
def train():
    return write_jsonl(Path("rows.jsonl"), [{"prompt": f"Q{index}", "completion": TEXT} for index in range(3)])


def test_training_and_every_export_have_the_files_rules(fit, train, tmp_path):
    base = make_base(tmp_path / "digits")
    assert by_transformers(base) != by_file(base) == LoRAModule(base).tokenize(TEXT)
    run = fit("run", base=base, train=train)
    commands.merge(run, "merged")
    for folder in (run / "adapter", "merged"):
        assert by_transformers(folder) == by_file(folder) == by_file(base)
        assert commands.verify(folder)["passed"]


def test_where_transformers_insists_on_its_class_all_exports_agree_with_that(fit, train, tmp_path):
    base = make_base(tmp_path / "digits", "qwen2")
    commands.merge(fit("run", base=base, train=train), "merged")
    assert LoRAModule(base).tokenize(TEXT) == by_transformers("merged") == by_file("merged")


def as_version_1(checkpoint):
    """The tokenizer's files were left out of it, as they were the base's."""
    saved = torch.load(checkpoint)
    saved["lightning_lora"] |= {"format_version": 1, "prompting": {"data": {"format": "x"}, "tokenizer_files": {}}}
    state = saved["InstructionDataModule"]
    saved["InstructionDataModule"] = {name: state[name] for name in ("date", "settings", "tokens")}
    torch.save(saved, checkpoint)


def test_a_stored_run_keeps_the_rules_that_it_was_trained_on(fit, train, tmp_path, monkeypatch, caplog):
    base = make_base(tmp_path / "digits")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(source, "use_rules_of_file", lambda *_: None)
        run = fit("run", base=base, train=train)
    as_version_1(checkpoint := run / "checkpoints/last.ckpt")
    rebuilt = by_transformers(base)
    for stored in (run, checkpoint):
        assert ids(SavedModel(stored, None, None, False).tokenizer) == rebuilt
        assert LoRAModule(adapter=stored).tokenize(TEXT) == rebuilt
    assert LoRAModule.load_from_checkpoint(checkpoint).tokenize(TEXT) == rebuilt

    for steps in (3, 4):
        fit("run", "--resume", "--trainer.max_steps", steps, base=base, train=train)
        assert by_transformers(run / "adapter") == ids(SavedModel(checkpoint, None, None, False).tokenizer) == rebuilt
    data = InstructionDataModule(train, tokenizer=str(base))
    runs.trainer(max_steps=5).fit(LoRAModule(base, lr=0.01, dtype="float32"), data, ckpt_path=checkpoint)
    assert (
        ids(corpus_of(data).renderer.encoder.tokenizer) == rebuilt and "reads the data differently" not in caplog.text
    )
    assert json.loads((run / "summary.json").read_text())["steps"] == 4
