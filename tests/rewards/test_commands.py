"""A run with rewards, from the command line to its report, its scores and its export."""

import json
import sys
from pathlib import Path

import pytest
import yaml

import lightning_lora
from lightning_lora import LoRAModule, commands
from lightning_lora._runs.folder import RunFolder, series
from lightning_lora.cli import main
from lightning_lora.errors import UserError
from tests.rewards import common

pytestmark = pytest.mark.slow

CHECKS = """
def letters(completions, log_extra, **_):
    log_extra("note", ["<b>bold</b>"] * len(completions))
    return [sum("a" <= char <= "z" for char in completion[0]["content"].lower()) for completion in completions]
"""


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewards")
    (folder / "letter_checks.py").write_text(CHECKS)
    common.write(folder / "prompts.jsonl", common.prompts(40))
    flags = f"--model.base {base} --model.objective grpo --model.rewards letter_checks.letters,stopped --model.lr 1e-2"
    flags += " --model.max_new_tokens 6 --model.dtype float32 --samples.max_new_tokens 2 --data.batch_size 4"
    flags += " --trainer.max_epochs 1"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        main(f"fit {flags} --data.train {folder}/prompts.jsonl --data.val_fraction 0.2 --out {folder}/run".split())
        yield RunFolder(folder / "run")


def test_the_reward_rises_and_leads_the_report(run):
    metrics, summary = run.logged_metrics(), run.read_summary()
    rewards = series(metrics, "val/reward")[1]
    assert rewards[-1] > rewards[0] + 1 and summary["val_loss_before"] == pytest.approx(-rewards[0])
    assert series(metrics, "val/kl")[1][0] == pytest.approx(0, abs=1e-6) and series(metrics, "val/kl")[1][-1] > 0.01
    assert all(summary["profile"]["phases"][name]["count"] == 8 for name in ("sampling", "rewards"))
    report = run.report.read_text()
    assert report.split('<figure id="chart-')[1].startswith('reward"') and 'chart-loss"' not in report
    for words in ("Reward (letters)", "Tokens in an answer", "Entropy", "KL divergence", "Step 8", "&lt;b&gt;bold"):
        assert words in report
    contrasts = json.loads(run.contrasts.read_text())["steps"]
    assert len(contrasts) == 8 and all(one["best"]["reward"] >= one["worst"]["reward"] for one in contrasts)
    assert commands.verify(str(run.adapter))["passed"]


def test_evaluate_gives_the_validations_reward_beside_the_bases(run, capsys):
    main(f"evaluate {run.path} --rewards letter_checks.letters stopped --no-general --min reward=1".split())
    assert "Difference (95% interval)" in capsys.readouterr().out
    result = commands.evaluate(str(run.path), rewards="letter_checks.letters,stopped", general=False)  # kept answers
    metrics, summary = run.logged_metrics(), run.read_summary()
    assert result["base"]["reward"] == pytest.approx(metrics[0]["val/reward"])
    assert result["tuned"]["reward"] == pytest.approx(-summary["val_loss"])
    rows = [json.loads(line) for line in Path(result["answers"]).read_text().splitlines()]
    best = max(row[side]["reward"] for row in rows for side in ("scores", "base_scores"))
    below = sorted(row["scores"]["reward"] for row in rows if row["scores"]["reward"] < best)
    assert result["wrong"] == len(below) and {row["judged_by"] for row in rows} == {"reward"}
    assert sorted(row["scores"]["reward"] for row in result["wrong_answers"]) == below
    low, high = result["intervals"]["reward"]
    assert result["lead"] == "reward" and low <= result["tuned"]["reward"] - result["base"]["reward"] <= high


def test_only_running_the_config_imports_its_rewards(run, base, monkeypatch):
    monkeypatch.delitem(sys.modules, "letter_checks")
    with pytest.raises(UserError, match=r'pass rewards="letter_checks\.letters,stopped"'):
        commands.evaluate(str(run.path))
    config = yaml.safe_load(run.config.read_text())
    planned = commands.plan(**config["model"], train=config["data"]["train"])
    assert planned["parts"]["sampling"] > 0 and planned["fits"]
    assert LoRAModule.load_from_checkpoint(run.last_checkpoint).summary()["rewards"] == []
    assert len(commands.generate(str(run.path), prompts=config["data"]["train"], max_new_tokens=1)) == 40
    assert "letter_checks" not in sys.modules


def test_rows_with_answers_need_no_code_and_a_repair_shows_the_earlier_task(run, base, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_lora._runs.report.write.charts", lambda *_: [])
    rows = [{"question": f"Say {word} {index}.", "answer": word} for index, word in enumerate("abcdefgh" * 2)]
    short = {"max_new_tokens": 6, "samples": {"count": 0}, "trainer": {"max_steps": 2}, "val_fraction": 0.25}
    short["sanity_check"] = False
    rewards = ["rouge_l", "stopped"]
    first = lightning_lora.fit(base, rows, out=tmp_path / "first", objective="grpo", rewards=rewards, lr=0.02, **short)
    scores = commands.evaluate(first, general=False)["tuned"]
    assert scores["reward"] == pytest.approx(scores["rewards/rouge_l"] + scores["stopped"])
    assert not RunFolder(first).contrasts.exists()

    repair = {"adapter": first, "teacher": base, "on_policy": True, "lr": 0.003}
    repaired = lightning_lora.fit(train=common.prompts(16), out=tmp_path / "repaired", **repair, **short)
    assert repaired.summary()["val_loss"] < repaired.summary()["val_loss_before"]
    monkeypatch.setattr("lightning_lora.commands._evaluating.GeneralCheck", lambda *_: None)
    assert [task["rows"] for task in repaired.evaluate(max_new_tokens=2)["earlier_tasks"]] == [4]
