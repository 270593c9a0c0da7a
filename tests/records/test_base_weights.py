"""An adapter knows every weight of its base."""

import os
import shutil
import time

import pytest
import torch

from lightning_lora import InstructionDataModule, LoRAModule, commands
from lightning_lora._hub.source import ModelSource
from lightning_lora._models import identity
from lightning_lora.errors import UserError
from tests import exports, runs, tiny
from tests.exports import cli

QUICK = {"max_new_tokens": 2}
USES = {
    "merge": lambda run, **options: commands.merge(run, "out", **options),
    "export": lambda run, **options: commands.export(run, "out", format="gguf", **options),
    "generate": lambda run, **options: commands.generate(run, "Hi", **QUICK, **options),
    "evaluate": lambda run, **options: commands.evaluate(run, **QUICK, **options),
    "train": lambda run, **options: LoRAModule(adapter=run, **options).model,
}


def change_one_value(folder):
    """It lies between those that a sample of the tensor would take."""
    exports.edit_tensors(folder / "model.safetensors", lambda tensors: tensors["lm_head.weight"][0, 1:2].add_(1e-6))
    return folder


@pytest.mark.parametrize("use", USES)
def test_changed_weights_are_refused_unless_they_are_named_on_purpose(use, fit, base, tmp_path, caplog):
    run = fit("run")
    twin = shutil.copytree(change_one_value(base), tmp_path / "twin")
    with pytest.raises(UserError, match="no longer holds the weights"):
        USES[use](run)
    assert not (tmp_path / "out").exists()
    USES[use](run, base=twin)
    assert "twin has other weights" in caplog.text


def test_a_checkpoint_and_a_resume_refuse_them_too(fit, base, capsys):
    run = fit("run")
    change_one_value(base)
    with pytest.raises(UserError, match="no longer holds the weights"):
        commands.generate(run / "checkpoints/last.ckpt", "Hi")
    assert "base was" in cli(capsys, "fit", "--out", run, "--resume", "--trainer.max_steps", 3, status=2).err


def test_a_model_object_with_one_other_value_is_another_base(chats_file, tmp_path):
    trainer = runs.trainer(max_steps=1)
    trainer.fit(LoRAModule(tiny.model()), InstructionDataModule(chats_file, tokenizer=tiny.tokenizer()))
    trainer.save_checkpoint(tmp_path / "one.ckpt")
    other = tiny.model()
    other.lm_head.weight.data[0, 1] += 1
    with pytest.raises(UserError, match="base was"):
        LoRAModule.load_from_checkpoint(tmp_path / "one.ckpt", base=other)


def test_the_same_values_in_other_shards_or_a_wider_dtype_are_the_same_base(tmp_path):
    model = tiny.model().bfloat16()
    model.save_pretrained(tmp_path / "narrow")
    model.float().save_pretrained(tmp_path / "wide", max_shard_size="100KB")
    assert len(list((tmp_path / "wide").glob("*.safetensors"))) > 1
    first, second = (identity.weights_digest(ModelSource(str(tmp_path / name))) for name in ("narrow", "wide"))
    assert first == second


def test_two_tensors_that_change_places_are_another_base(base):
    def swap(tensors):
        gate, up = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up"))
        tensors[gate], tensors[up] = tensors[up], tensors[gate]

    before = identity.weights_digest(ModelSource(str(base)))
    exports.edit_tensors(base / "model.safetensors", swap)
    assert identity.weights_digest(ModelSource(str(base))) != before


def test_a_file_is_read_once_until_it_changes_even_with_its_old_time(base, monkeypatch):
    reads, read, now = [], identity._read_sum, time.time
    monkeypatch.setattr(identity, "_read_sum", lambda file: reads.append(file) or read(file))
    monkeypatch.setattr(identity.time, "time", lambda: now() + 60)
    source, file = ModelSource(str(base)), base / "model.safetensors"
    first = identity.weights_digest(source)
    assert identity.weights_digest(source) == first and len(reads) == 1
    status = file.stat()
    time.sleep(0.02)
    change_one_value(base)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert identity.weights_digest(source) != first


def test_a_model_never_gets_the_answers_of_its_twin(base, chats_file, tmp_path, caplog):
    twin = change_one_value(shutil.copytree(base, tmp_path / "twin"))
    for model in (base, twin):
        commands.evaluate(model, data=chats_file, max_rows=2, out="answers.jsonl", **QUICK)
    assert "taken from an earlier evaluation" not in caplog.text


def test_an_adapter_brings_its_base_and_nf4_unless_they_are_given(fit, base):
    first = fit("first", "--model.quantize", "nf4")
    trained = exports.logits(LoRAModule.load_from_checkpoint(first / "checkpoints/last.ckpt").eval())
    torch.testing.assert_close(exports.logits(LoRAModule(adapter=first, dtype="float32").eval()), trained)
    assert not LoRAModule(adapter=first, quantize="none").summary()["nf4"]
    second = fit("second", "--model.adapter", first, base=None)
    fit("second", "--model.adapter", first, "--resume", "--trainer.max_steps", 3, base=None)
    shutil.rmtree(first)
    assert LoRAModule.load_from_checkpoint(second / "checkpoints/last.ckpt").summary()["nf4"]
    with pytest.raises(UserError, match="Give a base model"):
        LoRAModule()


def test_a_merge_into_other_weights_is_not_passed_as_the_trained_model(fit, base, tmp_path):
    run = fit("run")
    commands.merge(run, "out", base=change_one_value(base))
    assert not commands.verify("out")["passed"]
    assert "other weights than those of training" in (tmp_path / "out/README.md").read_text()
