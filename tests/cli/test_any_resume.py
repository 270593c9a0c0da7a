"""A run is killed at any point, and resumed with any one setting changed."""

import csv
import json
import math
import shutil
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import Callback

from lightning_lora.cli import main
from lightning_lora.commands import verify
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_reports")]

HOOKS = "on_fit_start on_train_batch_start on_train_batch_end on_validation_end on_train_epoch_end on_train_end"
# Each change, with the word that a refusal must hold; None where the run must go on.
CHANGES = {
    "": None,
    "--data.batch_size 1": None,
    "--data.batch_size 5": None,
    "--data.batch_size 16": None,
    "--trainer.accumulate_grad_batches 1": None,
    "--trainer.accumulate_grad_batches 3": None,
    "--trainer.max_epochs 3": None,
    "--trainer.val_check_interval 2": None,
    "--trainer.val_check_interval 00:00:10:00": None,
    "--model.lr 1e-3": None,
    "--model.dtype bfloat16": None,
    "--model.micro_batch_tokens 30": None,
    "--export.monitor val/loss": None,
    "--model.rank 4": "rank",
    "--model.quantize nf4": "quantize",
    "--data.seed 1": "seed",
    "--data.max_length 30": "max_length",
}


class Witness(Callback):
    """Notes the rows that are trained and, if told where, copies the run's folder as a kill would leave it."""

    rows, copies, keep_in = [], [], None

    def __init__(self):
        for hook in HOOKS.split():
            setattr(self, hook, lambda trainer, _, *rest, hook=hook: self.note(trainer, hook, *rest))

    def note(self, trainer, hook, batch=None, *_):
        if hook == "on_train_batch_start":
            rows = batch["input_ids"].split(batch["lengths"])
            Witness.rows += [(trainer.global_step, tuple(row.tolist())) for row in rows]
        if Witness.keep_in:
            copy = Witness.keep_in / f"{len(Witness.copies)}-{hook}"
            Witness.copies.append(shutil.copytree(trainer.default_root_dir, copy))


def fit(flags, out, change=""):
    Witness.rows = []
    main(["fit", *flags, "--out", str(out), "--trainer.default_root_dir", str(out), "--resume", *change.split()])
    return list(Witness.rows)


@pytest.fixture(scope="module")
def unbroken(base_folder, tmp_path_factory):
    """Two epochs of 13 rows, in batches of 2 and steps of 4."""
    folder = tmp_path_factory.mktemp("any-resume")
    flags = f"""--model.base {base_folder} --model.rank 2 --model.targets qv --model.dtype float32 --model.lr 1e-2
        --data.train {tiny.write_chats(folder / "rows.jsonl", 15)} --data.val_fraction 0.15 --data.batch_size 2
        --trainer.accumulate_grad_batches 2 --trainer.max_epochs 2 --trainer.accelerator cpu --samples.max_new_tokens 2
        --checkpoint.every_minutes 0 --trainer.callbacks+ {__name__}.Witness""".split()
    Witness.keep_in, Witness.copies = folder, []
    try:
        rows = fit(flags, folder / "run")
    finally:
        Witness.keep_in = None
    assert len(rows) == 26
    return flags, rows, [*Witness.copies, folder / "run"]


def saved_step(folder):
    checkpoint = folder / "checkpoints/last.ckpt"
    return torch.load(checkpoint)["global_step"] if checkpoint.exists() else None


def assert_whole(folder, rows):
    """The records of a finished run that has trained on `rows`."""
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["finished"] and summary["tokens"] == sum(len(row) for _, row in rows)
    assert summary["steps"] == rows[-1][0] + 1 == saved_step(folder)
    with (folder / "metrics.csv").open() as file:
        lines = list(csv.DictReader(file))
    assert [int(line["step"]) for line in lines] == list(range(summary["steps"] + 1))
    assert all(math.isfinite(float(line["train/loss"])) for line in lines[1:])
    assert float(lines[-1]["val/loss"]) == pytest.approx(summary["val_loss"]) and lines[0]["val/loss"]
    answered = {sample["step"] for sample in json.loads((folder / "samples.json").read_text())["samples"]}
    assert answered >= {0, summary["steps"]} and (folder / "report.html").exists()
    exported = json.loads((Path(summary["adapter"]) / "lightning_lora.json").read_text())["step"]
    assert exported == (summary["best_step"] or summary["steps"])
    return lines


def check_resume(unbroken, folder, point, change):
    flags, planned, copies = unbroken
    run = shutil.copytree(copies[point], folder / "run")
    step, config = saved_step(run), (run / "config.yaml").exists() and (run / "config.yaml").read_text()
    if CHANGES[change] and step is not None:
        with redirect_stderr(StringIO()) as message, pytest.raises(SystemExit, match="2"):
            fit(flags, run, change)
        assert f"{CHANGES[change]} was" in message.getvalue() and (run / "config.yaml").read_text() == config
        return
    rows = [row for row in planned if row[0] < (step or 0)] + fit(flags, run, change)
    assert_whole(run, rows)
    if not CHANGES[change]:  # the same rows in the same order, each once an epoch
        assert [row for _, row in rows[:26]] == [row for _, row in planned]
        assert len(rows) == 13 * yaml.safe_load((run / "config.yaml").read_text())["trainer"]["max_epochs"]


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_the_result_is_a_refusal_by_name_or_a_whole_run(unbroken, tmp_path_factory, data):
    point, change = data.draw(st.sampled_from(range(len(unbroken[2])))), data.draw(st.sampled_from(list(CHANGES)))
    check_resume(unbroken, tmp_path_factory.mktemp("resumed"), point, change)


@pytest.mark.parametrize("point", [0, -4, -3, -2, -1])
def test_a_kill_at_either_end_loses_nothing(point, unbroken, tmp_path):
    check_resume(unbroken, tmp_path, point, "")
    weights = [(run / "adapter/adapter_model.safetensors").read_bytes() for run in (tmp_path / "run", unbroken[2][-1])]
    assert weights[0] == weights[1]


def test_a_finished_run_goes_on_for_more_epochs_with_larger_batches(unbroken, tmp_path):
    flags, planned, copies = unbroken
    run = shutil.copytree(copies[-1], tmp_path / "run")
    rows = fit(flags, run, "--trainer.max_epochs 4 --data.batch_size 4")
    assert sorted(row for _, row in rows) == sorted(row for _, row in planned)
    rates = [float(line["lr"]) for line in assert_whole(run, planned + rows)[9:]]
    fit(flags, tmp_path / "all along", "--trainer.max_epochs 4 --data.batch_size 4")
    with (tmp_path / "all along/metrics.csv").open() as file:
        assert rates == [float(line["lr"]) for line in list(csv.DictReader(file))[5:]]
    assert verify(run)["passed"]


def test_the_same_command_leaves_a_finished_run_alone(unbroken, capsys):
    flags, _, copies = unbroken

    def files():
        return {file: file.stat().st_mtime_ns for file in copies[-1].rglob("*")}

    before = files()
    assert fit(flags, copies[-1]) == [] and files() == before
    assert "has finished already" in capsys.readouterr().out
