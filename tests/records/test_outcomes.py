"""A failure is not called a success, and no score counts a prompt that was trained on."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from lightning_lora import InstructionDataModule, LoRAModule, commands
from lightning_lora.callbacks import AdapterExport, TaskMetrics
from lightning_lora.commands._run_export import failure_of, is_clearly_worse
from lightning_lora.errors import DivergedError, UserError
from tests import exports, runs, tiny
from tests.data.samples import turns, write_jsonl
from tests.exports import cli

NAN = float("nan")
QUICK = {"max_new_tokens": 1, "compare": False}


def rows_of(prompts, answer="Yes"):
    return [{"prompt": prompt, "completion": answer} for prompt in prompts]


def step_of(adapter):
    return json.loads((adapter / "lightning_lora.json").read_text())["step"]


def test_a_run_that_diverges_in_fp16_fails_and_leaves_no_adapter(fit, tmp_path, capsys):
    flags = ["--model.dtype", "float16", "--model.lr", 100, "--trainer.max_steps", 12]
    for more in ([], ["--resume"]):
        with pytest.raises(SystemExit) as stop:
            fit("run", *flags, *more)
        printed = capsys.readouterr()
        assert stop.value.code == 1 and "Lower " in printed.err and "Raise" not in printed.out
        summary = json.loads((tmp_path / "run/summary.json").read_text())
        assert summary["failure"] and not summary["finished"] and not (tmp_path / "run/adapter").exists()


def test_from_python_a_loss_that_stays_nan_fails_too(base, chats_file):
    module = LoRAModule(base, dtype="float16", lr=100)
    with pytest.raises(DivergedError, match="infinite or NaN at the end"):
        runs.trainer(AdapterExport("adapter"), max_steps=12).fit(module, InstructionDataModule(chats_file))
    assert not Path("adapter").exists()


@pytest.mark.parametrize(
    ("losses", "skipped", "expected"),
    [
        ([2, 1, 0.9], 1, None),
        ([2, 1, 5], 0, None),
        ([0.1, 0.3, 0.3], 0, None),
        ([2, 1, 0.9], 2, "2 of the 2 steps were skipped"),
        ([2, 1, NAN], 0, "the validation loss is nan at step 2"),
        ([2, 7, 6], 0, "rose from 2.0000 to 6.0000"),
    ],
)
def test_what_counts_as_a_failure(losses, skipped, expected):
    failure = failure_of({step: {"val/loss": loss} for step, loss in enumerate(losses)}, 2, skipped)
    assert expected in failure if expected else failure is None


@pytest.mark.parametrize(
    ("before", "best", "last", "expected"),
    [
        (1.21, 0.97, 1.03, True),  # a quarter of the gain is lost
        (5.0, 1.0, 1.15, True),
        (5.0, 1.0, 1.05, False),
        (3.8, 0.022, 0.036, False),
        (NAN, 1.0, 1.15, True),
        (2.0, NAN, 1.0, False),
    ],
)
def test_what_counts_as_clearly_worse(before, best, last, expected):
    assert is_clearly_worse(before, best, last) == expected


@pytest.fixture
def overfit(fit):
    """Its validation rows contradict the training rows, so their loss first falls and then rises."""
    train = write_jsonl(Path("train.jsonl"), rows_of("abcd", "It is one"))
    val = write_jsonl(Path("val.jsonl"), rows_of("ef", "It is two"))
    flags = ["--data.val", val, "--model.targets", "all-linear,lm_head", "--trainer.val_check_interval", 1]
    return lambda *more: fit("run", *flags, "--trainer.max_steps", 24, *more, train=train)


def test_where_the_last_step_is_clearly_worse_the_best_is_exported_and_both_are_kept(overfit, capsys):
    run = overfit()
    summary = json.loads((run / "summary.json").read_text())
    assert "(the best, from step" in capsys.readouterr().out and summary["val_loss_last"] > 1.1 * summary["val_loss"]
    assert step_of(run / "adapter") == summary["best_step"] < step_of(run / "last") == 24
    for folder, key in (("adapter", "val_loss"), ("last", "val_loss_last")):
        flags = ["--model.adapter", run / folder, "--model.dtype", "float32", "--data.val", "val.jsonl", "--json"]
        assert json.loads(cli(capsys, "validate", *flags).out)["val/loss"] == pytest.approx(summary[key], abs=1e-4)
        assert commands.verify(run / folder)["passed"]
    overfit("--resume")
    assert "has finished already" in capsys.readouterr().out
    overfit("--resume", "--trainer.max_steps", 26)
    assert (step_of(run / "adapter"), step_of(run / "last")) == (summary["best_step"], 26)


def test_otherwise_the_last_step_is_exported(fit):
    run = fit("run")
    summary = json.loads((run / "summary.json").read_text())
    assert step_of(run / "adapter") == 2 and summary["best_step"] is None and not (run / "last").exists()


def test_prompts_of_an_earlier_stage_are_left_out_even_once_its_files_are_gone(fit, tmp_path):
    first = fit(
        "first", "--data.val_fraction", 0, train=write_jsonl(Path("one.jsonl"), rows_of(["Old one", "Old two"]))
    )
    second = fit("second", "--model.adapter", first, train=write_jsonl(Path("two.jsonl"), rows_of(["Later"])))
    commands.merge(second, "merged")
    first.rename(tmp_path / "moved")
    Path("one.jsonl").unlink()
    for model in (second, second / "checkpoints/last.ckpt", "merged"):
        result = commands.evaluate(model, data=rows_of(["old  ONE", "Later", "New"]), **QUICK)
        assert (result["rows"], result["in_training"]) == (1, 2)


def test_rows_in_memory_are_remembered_as_well(base):
    runs.trainer(AdapterExport("adapter"), max_steps=1).fit(LoRAModule(base), InstructionDataModule(rows_of("ab")))
    assert commands.evaluate("adapter", data=rows_of("abc"), **QUICK)["rows"] == 1
    with pytest.raises(UserError, match="All 2 prompts of test were trained on"):
        commands.evaluate("adapter", data=rows_of("ab"), **QUICK)


def test_what_an_earlier_stage_held_out_stays_held_out(fit):
    first = fit("first", "--data.val_fraction", 0.2, "--data.seed", 5)
    pairs = write_jsonl(Path("pairs.jsonl"), tiny.preferences(24))
    second = fit(
        "second", "--model.adapter", first, "--model.objective", "dpo", "--data.val_fraction", 0.1, train=pairs
    )
    result = commands.evaluate(second, first, **QUICK)
    assert (result["rows"], result["in_training"]) == (2, 0)


def test_one_question_about_other_documents_is_a_new_prompt(fit):
    def about(numbers):
        return [{"messages": turns("Sum it up.", "Done", system=f"Document {number}")} for number in numbers]

    run = fit("run", train=write_jsonl(Path("rows.jsonl"), about(range(25))))
    result = commands.evaluate(run, data=about(range(23, 28)), **QUICK)
    assert (result["rows"], result["in_training"]) == (3, 2)


def test_scores_in_training_and_the_card_have_only_new_prompts(base):
    task, data = TaskMetrics(max_new_tokens=1), InstructionDataModule(rows_of("abc"), val=rows_of("bcde"))
    trainer = runs.trainer(task, AdapterExport("adapter"))
    trainer.fit(module := LoRAModule(base, dtype="float32"), data)
    [new] = runs.trainer().validate(module, InstructionDataModule(val=rows_of("de")), verbose=False)
    results = {
        (one.dataset_name, one.metric_type): one.metric_value
        for one in ModelCard.load("adapter/README.md").data.eval_results
    }
    assert results["Validation data", "loss"] == pytest.approx(new["val/loss"], abs=1e-4)
    assert ("Validation sample in training (2)", "exact_match") in results


def test_verify_fails_where_it_could_not_compare_the_outputs(base, capsys):
    exports.by_peft("stock", base, target_modules=["q_proj"])
    assert "is NOT VERIFIED" in cli(capsys, "verify", "stock", status=1).out


def test_merge_keeps_an_update_that_its_dtype_would_round_away(fit):
    run = fit("run", "--model.dtype", "bfloat16", "--model.lr", 1e-6)
    assert commands.merge(run, "asked", dtype="bfloat16")["rounding"] > 0.5
    assert commands.merge(run, "merged", shard_mb=0.1)["dtype"] == "float32"
    assert {tensor.dtype for file in Path("merged").glob("*.safetensors") for tensor in load_file(file).values()} == {
        torch.float32
    }
    assert exports.load("merged").dtype == torch.float32


def test_a_loss_that_explodes_and_comes_back_only_to_its_start_is_a_failure():
    def failure(*losses):
        return failure_of({step: {"val/loss": loss} for step, loss in enumerate(losses)}, len(losses) - 1, 0)

    assert "wrecked" in failure(6.31, 17.06, 9.78, 6.08, 5.27)
    assert failure(6.31, 17.06, 2.0, 0.1) is None


def test_a_run_that_failed_is_not_exported_as_if_it_had_not(fit, monkeypatch):
    monkeypatch.setattr("lightning_lora.commands._run_export.failure_of", lambda *_: "It has diverged.")
    with pytest.raises(SystemExit):
        fit("run")
    for use in (lambda: commands.export("run", "out"), lambda: commands.generate("run", "Hi")):
        with pytest.raises(UserError, match=r"its run failed\. It has diverged"):
            use()


def test_a_run_does_not_move_into_a_models_folder(fit, tmp_path):
    commands.merge(fit("run"), "merged")
    before = sorted((tmp_path / "merged").iterdir())
    with pytest.raises(SystemExit):
        fit("merged")
    assert sorted((tmp_path / "merged").iterdir()) == before


def test_one_doubtful_row_among_few_does_not_undo_the_later_steps():
    assert not is_clearly_worse(3.84, 0.029, 0.093, rows=6) and is_clearly_worse(3.84, 0.029, 0.093, rows=50)
