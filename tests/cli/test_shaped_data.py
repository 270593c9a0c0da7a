"""Shaped and mixed data from a config to `generate`, and runs that began under the first reading rules."""

import csv
import json
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from lightning_lora import commands
from lightning_lora.cli import main
from lightning_lora.errors import UserError
from tests import judge
from tests.data.samples import pairs, write_jsonl

pytestmark = pytest.mark.slow

COLUMNS = {"prompt": "Subject: {subject}\n{body}", "response": {"team": "team", "by": "{body}"}}
TICKETS = [{"id": n, "subject": f"No. {n}", "body": "Late.", "team": "shipping"} for n in range(8)]


def test_a_mix_resumes_exactly_is_validated_by_source_and_generate_prompts_alike(base_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("tickets.jsonl"), TICKETS)
    write_jsonl(Path("pairs.jsonl"), pairs(8))
    train = [{"path": "tickets.jsonl", "columns": COLUMNS, "weight": 1.5}, "pairs.jsonl"]
    data = {"train": train, "system": "Route: it", "val_fraction": 0.25, "batch_size": 4}
    Path("run.yaml").write_text(yaml.safe_dump({"model": {"base": str(base_folder)}, "data": data}, sort_keys=False))
    flags = [
        "fit",
        "--config",
        "run.yaml",
        "--samples.count",
        "0",
        "--schedule.decay_steps",
        "6",
        "--schedule.warmup_steps",
        "1",
    ]
    main([*flags, "--out", "whole", "--trainer.max_steps", "6"])
    main([*flags, "--out", "run", "--trainer.max_steps", "3"])
    monkeypatch.chdir("whole")
    main(["fit", "--out", str(run := tmp_path / "run"), "--resume", "--trainer.max_steps", "6"])
    judge.assert_identical(*(load_file(one / "adapter/adapter_model.safetensors") for one in (run, tmp_path / "whole")))

    with (run / "metrics.csv").open() as file:
        last = [row for row in csv.DictReader(file) if row["val/loss"]][-1]
    losses = sorted(float(last[name]) for name in ("val/loss/tickets", "val/loss/pairs"))
    assert losses[0] < float(last["val/loss"]) < losses[1]

    Path("new.csv").write_text("Subject,body\nLost,Gone.\n")
    (row,) = commands.generate(run, prompts="new.csv", max_new_tokens=6)
    chat = [{"role": "system", "content": "Route: it"}, {"role": "user", "content": "Subject: Lost\nGone."}]
    assert row["prompt"] == chat[1]["content"]
    for prompt in (chat, chat[1]["content"]):
        assert commands.generate(run, prompt, max_new_tokens=6)[0]["answer"] == row["answer"]
    found = commands.generate(run, prompts=tmp_path / "tickets.jsonl", max_new_tokens=1)[0]
    assert (json.loads(found["reference"]), found["id"]) == ({"team": "shipping", "by": "Late."}, 0)
    with pytest.raises(UserError, match='built its prompts from "body", "subject"'):
        commands.generate(run, prompts=write_jsonl(Path("other.jsonl"), [{"body": "Late."}]))


def test_text_in_flags_stays_text(base_folder, tmp_path, capsys):
    entry = {"path": str(write_jsonl(tmp_path / "t.jsonl", TICKETS[:1] * 3)), "max_rows": 1}
    columns = json.dumps({"prompt": "{subject}", "response": {"team": "{team}"}})
    flags = ["--data.train", json.dumps([entry]), "--data.columns", columns, "--data.system", "{a: 1e3}"]
    main(["preview", "--model.base", str(base_folder), *flags])
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("{a: 1e3}", "No. 0", '{"team": "shipping"}', "1 read"))


SHAPE = {"prompt": "Subject: {subject}", "response": {"team": "2024", "by": "{body}"}}
BLOCK = """data:
  columns: &shape
    prompt: |-
      Subject: {subject}
    response: {team: "2024", by: "{body}"}
  train: rows.jsonl
  val: [{path: rows.jsonl, columns: *shape}]
"""


@pytest.mark.parametrize(
    "flags",
    [
        ["--data.train", "rows.jsonl", "--data.columns", json.dumps(SHAPE)],
        ["--data.train", "rows.jsonl", "--data.columns", yaml.safe_dump(SHAPE, sort_keys=False)],
        [
            "--data.train=rows.jsonl",
            "--data.columns.prompt",
            SHAPE["prompt"],
            "--data.columns.response",
            json.dumps(SHAPE["response"]),
        ],
        ["--data.train", json.dumps([{"path": "rows.jsonl", "columns": SHAPE, "system": "Be: brief", "weight": 2}])],
        ["--data", json.dumps({"train": "rows.jsonl", "columns": SHAPE})],
        ["--config", "block.yaml"],
    ],
)
def test_a_template_that_looks_like_yaml_stays_text_in_a_run_and_in_its_config(
    flags, base_folder, tmp_path, monkeypatch, quick_reports
):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("rows.jsonl"), [row | {"2024": row["team"]} for row in TICKETS[:2]])
    Path("block.yaml").write_text(BLOCK)
    quick = ["--samples.count", "0", "--task.max_rows", "0", "--trainer.max_steps", "1"]
    main(["fit", "--model.base", str(base_folder), *flags, *quick, "--out", "run"])
    main(["fit", "--out", "run", "--resume", "--trainer.max_steps", "2"])
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["steps"], summary["data"]["sources"][0]["columns"]) == (2, SHAPE)
    assert summary["data"]["sources"][0]["system"] in (None, "Be: brief")
