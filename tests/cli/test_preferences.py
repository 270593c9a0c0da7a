"""From supervised training to DPO on the command line."""

import json
import math

import peft
import pytest
import torch
import yaml

from lightning_lora import commands
from lightning_lora._runs.advice import next_command
from lightning_lora._runs.folder import RunFolder, series
from lightning_lora.cli import main
from lightning_lora.errors import UserError
from tests import tiny
from tests.exports import cli
from tests.objectives.test_preference import log_probs

pytestmark = pytest.mark.slow

ROWS = tiny.preferences(24)


@pytest.fixture(scope="module")
def folder(base_folder, chats_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("preferences")
    for name, rows in {"pairs": ROWS[:16], "held": ROWS[16:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = f"fit --model.base {base_folder} --model.dtype float32 --task.max_rows 0 --samples.max_new_tokens 2"
    main(f"{common} --data.train {chats_file} --model.lr 1e-2 --trainer.max_steps 2 --out {folder}/sft".split())
    dpo = f"--model.adapter {folder}/sft --model.objective dpo --data.train {folder}/pairs.jsonl --model.lr 1e-2"
    main(f"{common} {dpo} --data.val_fraction 0.25 --trainer.max_epochs 3 --out {folder}/dpo".split())
    return folder


def test_a_run_logs_draws_and_exports_its_preferences(folder):
    run = RunFolder(folder / "dpo")
    metrics = run.logged_metrics()
    assert metrics[0]["val/loss"] == metrics[1]["train/loss"] == pytest.approx(math.log(2))
    assert series(metrics, "val/reward_accuracy")[1][-1] == 1
    assert json.loads(run.summary.read_text())["val_loss"] == pytest.approx(series(metrics, "val/loss")[1][-1])
    report = run.report.read_text()
    for title in ("Reward margin", "Chosen reward", "Rejected log-probability", "Reward accuracy", "dpo, beta 0.1"):
        assert title in report
    card = (run.adapter / "README.md").read_text()
    for line in ("| Objective | dpo |", "- dpo", "after 2 steps of supervised training", "| Training pairs | 12 |"):
        assert line in card
    assert next_command(run, json.loads(run.summary.read_text())).endswith(f'dpo").evaluate("{folder}/sft")')
    assert commands.verify(str(run.adapter))["passed"]


def test_evaluate_ranks_held_out_pairs_as_stock_peft_does(folder):
    found = commands.evaluate(
        folder / "dpo", folder / "sft", data=folder / "held.jsonl", include_seen=True, max_new_tokens=2
    )
    models = [peft.PeftModel.from_pretrained(tiny.model(), folder / name / "adapter") for name in ("dpo", "sft")]
    scores = [found["tuned"], found["runs"][1]["tuned"], found["base"]]
    for model, score in zip([*models, tiny.model()], scores, strict=True):
        with torch.no_grad():
            chosen, rejected = (log_probs(model, ROWS[16:], side) for side in ("chosen", "rejected"))
        assert score["preference_accuracy"] == (chosen[0] > rejected[0]).float().mean()
        assert score["preference_accuracy_per_token"] == (torch.div(*chosen) > torch.div(*rejected)).float().mean()
    assert found["metric_rows"]["preference_accuracy"] == 8
    assert "preference_accuracy" in found["runs"][1]["against_first"]


def test_evaluate_finds_the_validation_pairs_and_takes_plain_rows_too(folder, chats_file, capsys):
    flags = ["--include_seen", "--max_new_tokens", "2", "--min", "preference_accuracy=0.5"]
    printed = cli(capsys, "evaluate", folder / "dpo", *flags)
    assert "4 validation prompts" in str(printed) and "preference_accuracy" in str(printed)
    options = {"data": chats_file, "max_new_tokens": 2, "max_rows": 3}
    assert "preference_accuracy" not in commands.evaluate(folder / "dpo", **options)["tuned"]
    with pytest.raises(UserError, match="needs rows with a chosen and a rejected answer"):
        commands.evaluate(folder / "dpo", metrics="preference_accuracy", **options)


def test_a_kto_run_names_its_rate_and_is_evaluated_on_the_pairs_among_its_rows(base_folder, tmp_path, capsys):
    rows = [
        {"prompt": row["prompt"], "completion": row[side], "label": int(side == "chosen")}
        for side in ("chosen", "rejected")
        for row in ROWS[:8]
    ]
    (file := tmp_path / "labels.json").write_text(json.dumps(rows))
    flags = f"--model.base {base_folder} --model.objective kto --data.train {file} --data.val_fraction 0.25"
    printed = cli(capsys, "fit", *flags.split(), "--samples.count", "0", "--out", tmp_path / "run")
    assert "learning rate 2e-05 (change it with --model.lr)" in str(printed)
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["model"]["lr"] is None
    found = commands.evaluate(tmp_path / "run", max_new_tokens=2)
    assert (found["rows"], found["references"], found["metric_rows"]["preference_accuracy"]) == (2, 2, 2)


def test_preview_shows_both_answers_and_plan_counts_the_reference(folder, base_folder, capsys):
    flags = f"--model.base {base_folder} --model.objective dpo --data.train {folder}/pairs.jsonl".split()
    printed = str(cli(capsys, "preview", *flags))
    assert "line 1, chosen" in printed and "line 1, rejected" in printed and "[[0, no<|end|>]]" in printed
    parts = commands.plan(str(base_folder), folder / "pairs.jsonl", objective="dpo")["parts"]
    assert parts["reference"] == parts["adapters"]


@pytest.mark.parametrize("order", [("sft", "dpo"), ("dpo", "sft")])
def test_runs_are_scored_against_the_chosen_answer_in_any_order(folder, tmp_path, order):
    rows, out = [row | {"output": "another answer"} for row in ROWS[16:18]], tmp_path / "answers.jsonl"
    commands.evaluate(
        *(folder / name for name in order), data=rows, include_seen=True, max_new_tokens=1, compare=False, out=out
    )
    assert "another answer" not in out.read_text() and ROWS[16]["chosen"] in out.read_text()


def test_a_supervised_runs_rate_is_pointed_out_and_null_gives_the_default(folder, tmp_path, capsys, caplog):
    flags = f"fit --config {folder}/dpo/config.yaml --trainer.max_steps 1 --samples.count 0 --model.lr".split()
    cli(capsys, *flags, "2e-4", "--out", tmp_path / "stale")
    assert "The default for dpo is 2e-05" in caplog.text
    assert "learning rate 2e-05 (change" in str(cli(capsys, *flags, "null", "--out", tmp_path / "default"))


def test_plan_refuses_the_batch_size_that_kto_would(folder, base_folder):
    with pytest.raises(UserError, match="at least 2"):
        commands.plan(str(base_folder), folder / "pairs.jsonl", objective="kto", batch_size=1)
