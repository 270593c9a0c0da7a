"""What a release stored opens in every later one. Each fixture is a run of two steps, and never changes."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file

from lightning_lora import InstructionDataModule, LoRAModule, PeftAdapterBundle
from lightning_lora._export.saved import SavedModel
from lightning_lora._inference.model import InferenceModel, Loading
from lightning_lora._system.checkpoint_io import FORMAT_VERSION
from lightning_lora.callbacks import WarmupCosine
from lightning_lora.cli import main
from lightning_lora.commands import evaluate, export, generate, inspect, merge, verify
from lightning_lora.errors import UserError
from tests import judge, runs, tiny
from tests.exports import edit_tensors, load, logits

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    folder = shutil.copytree(FIXTURES / f"format-{request.param}", tmp_path / "stored")
    assert torch.load(folder / "run/checkpoints/last.ckpt")["lightning_lora"]["format_version"] == request.param
    return folder


def test_its_checkpoint_and_its_adapter_hold_the_same_model(stored):
    module = LoRAModule.load_from_checkpoint(stored / "run/checkpoints/last.ckpt", base=stored / "base")
    exported = LoRAModule(stored / "base", adapter=stored / "run/adapter")
    exported.model  # noqa: B018
    assert len(PeftAdapterBundle.load(stored / "run/adapter")) == 2
    torch.testing.assert_close(module.state_dict(), exported.state_dict(), rtol=0, atol=0)
    assert verify(stored / "run/adapter", base=str(stored / "base"))["passed"]


def test_its_checkpoint_is_exported_as_the_adapter_that_was_written_then(stored):
    base, then, now = stored / "base", stored / "run/adapter", stored / "exported"
    export(stored / "run/checkpoints/last.ckpt", now, base=base)
    torch.testing.assert_close(*(load_file(one / "adapter_model.safetensors") for one in (now, then)), rtol=0, atol=0)
    assert verify(now)["passed"]
    answers = [generate(one, "Hi", base=base, max_new_tokens=4) for one in (now, then)]
    assert answers[0] == answers[1]
    assert inspect(stored / "run")["parameters"] == inspect(now)["parameters"] > 0


def test_it_is_evaluated_on_the_rows_that_it_held_out(stored):
    config = stored / "run/config.yaml"
    config.write_text(re.sub(r"train: .*chats", f"train: {stored}/chats", config.read_text()))
    result = evaluate(stored / "run", base=stored / "base", max_new_tokens=2)
    held_out = json.loads((stored / "run/summary.json").read_text())["data"]["val_examples"]
    assert (result["rows"], result["in_training"]) == (held_out, 0)
    assert "validation prompts, at step 2" in (stored / "run/report.html").read_text()


def test_it_resumes_from_its_config_as_it_did_then(stored):
    resumes_as_it_did_then(stored)


def resumes_as_it_did_then(stored, *flags):
    moved = ["--model.base", str(stored / "base"), "--data.train", str(stored / "chats.jsonl"), *flags]
    main(["fit", "--out", str(stored / "run"), "--resume", *moved, "--trainer.max_steps", "4"])
    summary, expected = (json.loads((stored / name).read_text()) for name in ("run/summary.json", "expected.json"))
    assert (summary["steps"], summary["val_loss"]) == (4, pytest.approx(expected["val_loss_at_step_4"], abs=1e-4))


@pytest.fixture
def mamba(tmp_path):
    """Its all-linear took dt_proj, which never trains, and out_proj, which PEFT refuses there."""
    return shutil.copytree(FIXTURES / "format-1-mamba", tmp_path / "stored")


def test_layers_that_a_preset_now_leaves_out_still_load_merge_and_answer(mamba):
    base, adapter = mamba / "base", mamba / "run/adapter"
    module = LoRAModule.load_from_checkpoint(mamba / "run/checkpoints/last.ckpt", base=base)
    exported = LoRAModule(base, adapter=adapter, base_path=module.base_path, dtype="float32")
    assert module.summary() == exported.summary() and module.summary()["adapted_layers"] == 4
    assert module.generate("Hi", max_new_tokens=4) == generate(adapter, "Hi", base=base, max_new_tokens=4)[0]["answer"]
    merge(adapter, mamba / "merged", base=base)
    assert verify(mamba / "merged")["passed"]


def test_such_a_run_resumes_with_its_layers_and_is_told_that_peft_refuses_them(mamba, caplog):
    resumes_as_it_did_then(mamba)
    assert len(PeftAdapterBundle.load(mamba / "run/adapter")) == 4
    assert "PEFT could not load this adapter" in caplog.text


@pytest.fixture
def mixtral(tmp_path):
    """QLoRA with unquantized experts, on a base that has never learned its chat markers, and with no rows for them."""
    return shutil.copytree(FIXTURES / "format-1-experts", tmp_path / "stored")


def test_a_run_keeps_its_unquantized_experts_and_stays_plain_lora(mixtral):
    resumes_as_it_did_then(mixtral)
    assert all("lora_" in key for key in load_file(mixtral / "run/adapter/adapter_model.safetensors"))
    assert not json.loads((mixtral / "run/adapter/lightning_lora.json").read_text())["nf4_experts"]


def test_every_way_to_open_it_has_the_unquantized_experts(mixtral):
    base, adapter, checkpoint = mixtral / "base", mixtral / "run/adapter", mixtral / "run/checkpoints/last.ckpt"
    expected = logits(peft.PeftModel.from_pretrained(judge.round_to_nf4(load(base)), adapter))
    merge(checkpoint, mixtral / "merged", base=base)
    models = [
        LoRAModule.load_from_checkpoint(checkpoint, base=base),
        LoRAModule.load_from_checkpoint(checkpoint, base=load(base)),
        LoRAModule(base, adapter=adapter, quantize="nf4", dtype="float32"),
        InferenceModel(SavedModel(adapter, base, None, False), Loading(device="cpu"), compare=True).model,
        load(mixtral / "merged"),
    ]
    for model in models:
        torch.testing.assert_close(logits(model.eval()), expected, atol=1e-5, rtol=1e-5)
    assert [check["name"] for check in verify(adapter, base=base)["checks"] if not check["passed"]] == ["stop token"]


@pytest.fixture(params=["dpo", "dora", "token-rows", "nf4-experts"])
def variant(request, tmp_path):
    """DPO began from `first`, whose system prompt it did not take over."""
    folder = shutil.copytree(FIXTURES / f"format-1-{request.param}", tmp_path / "stored")
    shutil.copytree(
        FIXTURES / ("format-1-experts" if "experts" in request.param else "format-1") / "base", folder / "base"
    )
    for file in (*folder.rglob("*.json"), folder / "run/config.yaml"):
        file.write_text(file.read_text(encoding="utf-8").replace("/tmp/stored", folder.as_posix()), encoding="utf-8")
    return folder


def test_each_kind_of_adapter_opens_as_the_model_that_it_was(variant):
    base, run, checkpoint = variant / "base", variant / "run", variant / "run/checkpoints/last.ckpt"
    merge(run, variant / "merged")
    export(checkpoint, variant / "exported", base=base)
    models = [
        LoRAModule.load_from_checkpoint(checkpoint, base=base),
        LoRAModule(adapter=run, dtype="float32"),
        LoRAModule(adapter=variant / "exported", dtype="float32"),
        load(variant / "merged"),
    ]
    expected = torch.tensor(json.loads((variant / "expected.json").read_text())["last_logits"])
    for model in models:
        torch.testing.assert_close(logits(model.eval())[0, -1, :8], expected, atol=1e-4, rtol=0)
    for folder in (run, variant / "merged"):
        assert {check["name"] for check in verify(folder)["checks"] if check["passed"] is False} <= {"stop token"}
    assert evaluate(run, max_new_tokens=1, include_seen=True)["rows"] == 2


def test_each_kind_of_run_resumes_as_it_did_then(variant, caplog):
    resumes_as_it_did_then(variant)
    assert "reads the data differently" not in caplog.text and not list(variant.glob("run/*previous*"))


@pytest.mark.parametrize("variant", ["dpo"], indirect=True)
def test_the_prompts_of_its_earlier_stage_are_found(variant):
    rows = [{"prompt": f"Count to {number}.", "completion": "0"} for number in (*range(8), 99)]
    result = evaluate(variant / "run", data=rows, max_new_tokens=1, compare=False)
    assert result["in_training"] >= 6 and result["rows"] == 9 - result["in_training"]


@pytest.mark.parametrize("variant", ["dora"], indirect=True)
def test_its_checkpoint_tells_that_the_base_has_changed(variant):
    saved = torch.load(checkpoint := variant / "run/checkpoints/last.ckpt")
    saved["lightning_lora"]["base"] = (variant / "base").as_posix()
    torch.save(saved, checkpoint)
    edit_tensors(variant / "base/model.safetensors", lambda tensors: tensors["model.norm.weight"].mul_(2))
    with pytest.raises(UserError, match="no longer holds the weights"):
        generate(variant / "run", "Hi")


def resume_on_todays_rows(name, tmp_path, **options):
    """The run took all five rows of its folder, and stopped after two of an epoch's three batches."""
    stored = shutil.copytree(FIXTURES / "format-1-data", tmp_path / "stored", dirs_exist_ok=True)
    module = LoRAModule(FIXTURES / "format-1/base", rank=2, targets="qv", lr=0.01, dtype="float32")
    data = InstructionDataModule(stored / name, batch_size=2, val_fraction=0, **options)
    trainer = runs.trainer(runs.at_train_start(lambda: started.update(runs.weights(module))), max_epochs=2)
    started = {}
    trainer.fit(module, data, ckpt_path=stored / f"{name}.ckpt")
    torch.testing.assert_close(started, dict(torch.load(stored / f"{name}.ckpt")["state_dict"]), rtol=0, atol=0)
    assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {trainer.global_step}
    return trainer, data.describe()


def test_a_run_that_learned_its_test_file_goes_on_without_it(tmp_path, caplog):
    trainer, data = resume_on_todays_rows("splits", tmp_path)
    assert (data["train_examples"], data["test_examples"], trainer.global_step) == (1, 3, 4)
    assert "goes on with the rows as they are read now" in caplog.text


def test_a_run_on_rows_that_are_now_refused_goes_on_once_it_is_told_how_to_read_them(tmp_path):
    with pytest.raises(UserError, match='the row comes with "image"'):
        resume_on_todays_rows("media", tmp_path)
    trainer, _ = resume_on_todays_rows("media", tmp_path, columns={"prompt": "question", "response": "answer"})
    assert trainer.global_step == 6


@pytest.mark.parametrize("batch_size", [2, 4])
def test_with_half_of_the_rows_it_keeps_its_share_of_the_epoch_and_of_the_schedule(batch_size, tmp_path, monkeypatch):
    def fit(*callbacks, batch_size=2, **options):
        module = LoRAModule(FIXTURES / "format-1/base", lr=0.01, dtype="float32")
        data = InstructionDataModule(tmp_path / "rows", batch_size=batch_size, val_fraction=0)
        runs.trainer(watch := runs.Watch(), WarmupCosine(0), *callbacks, max_epochs=2).fit(module, data, **options)
        return watch.rates

    (tmp_path / "rows").mkdir()
    tiny.write_chats(tmp_path / "rows/kept.jsonl", 16)
    left_out = tiny.write_chats(tmp_path / "rows/left_out.jsonl", 16)
    fit(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=8, save_top_k=-1))
    left_out.unlink()
    with pytest.raises(UserError, match="the content of train"):
        fit(ckpt_path=tmp_path / "step=8.ckpt")
    monkeypatch.setattr("lightning_lora.data._module.reader_digest", lambda: "a later release")
    always_so = fit(batch_size=batch_size)
    assert fit(batch_size=batch_size, ckpt_path=tmp_path / "step=8.ckpt") == always_so[len(always_so) // 4 :]
