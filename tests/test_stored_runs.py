"""What a release stored opens in every later one. Each fixture is a run of two steps, and never changes."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from lightning_lora import LoRAModule, PeftAdapterBundle
from lightning_lora._export.saved import SavedModel
from lightning_lora._generation.generate import InferenceModel
from lightning_lora._system.checkpoint_io import FORMAT_VERSION
from lightning_lora.cli import main
from lightning_lora.commands import evaluate, export, generate, inspect, merge, verify
from tests import judge
from tests.exports import load, logits

AS_TRAINED = {"compare": False, "raw": None, "quantize": "auto", "dtype": "auto", "device": "cpu"}


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "fixtures" / f"format-{request.param}", tmp_path / "stored")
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


def resumes_as_it_did_then(stored):
    moved = ["--model.base", str(stored / "base"), "--data.train", str(stored / "chats.jsonl")]
    main(["fit", "--out", str(stored / "run"), "--resume", *moved, "--trainer.max_steps", "4"])
    summary, expected = (json.loads((stored / name).read_text()) for name in ("run/summary.json", "expected.json"))
    assert (summary["steps"], summary["val_loss"]) == (4, pytest.approx(expected["val_loss_at_step_4"], abs=1e-4))


@pytest.fixture
def mamba(tmp_path):
    """Its all-linear took dt_proj, which never trains, and out_proj, which PEFT refuses there."""
    return shutil.copytree(Path(__file__).parent / "fixtures" / "format-1-mamba", tmp_path / "stored")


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
    return shutil.copytree(Path(__file__).parent / "fixtures" / "format-1-experts", tmp_path / "stored")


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
        InferenceModel(SavedModel(adapter, base, None, False), **AS_TRAINED).model,
        load(mixtral / "merged"),
    ]
    for model in models:
        torch.testing.assert_close(logits(model.eval()), expected, atol=1e-5, rtol=1e-5)
    assert [check["name"] for check in verify(adapter, base=base)["checks"] if not check["passed"]] == ["stop token"]
