"""`sweep` stops poor trials early, and leaves the best as an ordinary run."""

import json
import re
import subprocess
import sys

import optuna
import pytest
from lightning.pytorch.callbacks import LambdaCallback
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

import lightning_lora
from lightning_lora import commands
from lightning_lora.commands._sweep.halving import Progress, due_trials
from lightning_lora.errors import DivergedError, UserError
from tests import exports, tiny

SETTINGS = {"dtype": "float32", "dropout": 0.1, "batch_size": 4, "samples": {"count": 1, "max_new_tokens": 2}}
STEPS = {"max_steps": 20}


def weights_of(run):
    return (run / "adapter" / exports.WEIGHTS).read_bytes()


def trials_of(out):
    return json.loads((out / "sweep.json").read_text())["trials"]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tiny.write_chats(tmp_path_factory.mktemp("rows") / "chats.jsonl", 60)


@pytest.fixture(scope="module")
def swept(base_folder, file, tmp_path_factory):
    return lightning_lora.sweep(base_folder, file, out=tmp_path_factory.mktemp("sweep"), trainer=STEPS, **SETTINGS).path


def test_five_rates_take_the_steps_of_two_runs_and_the_best_is_that_of_a_plain_fit(swept, base_folder, file, tmp_path):
    trials = trials_of(swept)
    assert sorted(trial["settings"]["model.lr"] for trial in trials) == [2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3]
    assert [trial["steps"] for trial in trials] == [20, 8, 4, 4, 4]
    rate = trials[0]["settings"]["model.lr"]
    plain = lightning_lora.fit(base_folder, file, out=tmp_path, lr=rate, trainer=STEPS, **SETTINGS)
    assert weights_of(swept) == weights_of(plain.path) and trials[0]["score"] == pytest.approx(
        plain.summary()["val_loss"]
    )

    storage = JournalStorage(JournalFileBackend(str(swept / "trials" / "optuna.log")))
    study = optuna.load_study(study_name=None, storage=storage)
    assert study.best_params == {"model.lr": rate}
    assert sorted(trial.state.name for trial in study.trials) == ["COMPLETE", *["PRUNED"] * 4]


def test_the_folder_is_an_ordinary_run_and_its_trials_are_one_ranked_table(swept, capsys):
    assert commands.verify(swept)["passed"] and commands.evaluate(swept, general=False, max_new_tokens=2)["rows"]
    assert "finished already" in exports.cli(capsys, "fit", "--out", swept, "--resume").out
    assert "is the best" in exports.cli(capsys, "sweep", "--out", swept, "--resume").out
    table = re.search(r'<table id="ranking".*?</table>', (swept / "comparison.html").read_text(), re.DOTALL)[0]
    names = re.findall(r"</span>(\d)</th>", table)
    assert names[0] == str(trials_of(swept)[0]["trial"]) and len(names) == 5 and "model.lr" in table


def test_an_interrupted_sweep_goes_on_to_the_same_result_and_refuses_other_settings(swept, base_folder, file, tmp_path):
    steps = []

    def count(*_):
        steps.append(1)
        if len(steps) == 22:
            raise RuntimeError("The power is gone")

    def sweep(**changes):
        trainer = STEPS | {"callbacks": [LambdaCallback(on_train_batch_end=count)]}
        return lightning_lora.sweep(base_folder, file, out=tmp_path, trainer=trainer, **SETTINGS | changes)

    with pytest.raises(RuntimeError, match="power"):
        sweep()
    with pytest.raises(UserError, match=r"another model\.rank: 16"):
        sweep(rank=4)
    with pytest.raises(UserError, match=r"holds sweep\.json"):
        lightning_lora.fit(base_folder, file, out=tmp_path)
    assert weights_of(sweep().path) == weights_of(swept) and len(steps) == 42


def test_a_grid_over_the_rows_keeps_the_validation_rows_and_stops_no_trial(base_folder, file, tmp_path, capsys):
    flags = "--model.base", base_folder, "--data.train", file, "--trainer.max_epochs", 1, "--samples.count", 0
    exports.cli(capsys, "sweep", "--grid", "data.max_rows=8,40", "lr=1e-2", *flags, "--out", tmp_path)
    assert [(one["settings"], one["steps"], one["state"]) for one in trials_of(tmp_path)] == [
        ({"data.max_train_rows": rows, "model.lr": 0.01}, rows // 8, "finished") for rows in (40, 8)
    ]
    few, many = (json.loads((tmp_path / f"trials/{n}/summary.json").read_text()) for n in (0, 1))
    assert few["validation_digest"] == many["validation_digest"] and few["val_loss_before"] == many["val_loss_before"]
    assert commands.evaluate(tmp_path, general=False, max_new_tokens=2)["rows"] == many["data"]["val_examples"]


def test_a_trial_that_diverges_is_passed_over(base_folder, file, tmp_path):
    options = {"trainer": {"max_steps": 5}, **SETTINGS}
    lightning_lora.sweep(base_folder, file, out=tmp_path / "a", grid={"lr": [1e30, 1e-3]}, **options)
    assert trials_of(tmp_path / "a")[0]["settings"] == {"model.lr": 1e-3}
    with pytest.raises(DivergedError, match="Every trial has failed"):
        lightning_lora.sweep(base_folder, file, out=tmp_path / "b", grid={"lr": [1e30]}, **options)


def test_the_next_best_takes_the_place_of_one_that_fails_later():
    trials = [Progress({1: 0.1}, has_failed=True), Progress({1: 0.3}), Progress({1: 0.2})]
    assert due_trials([[0, 1, 2]], trials) == {2: 5}


def test_a_monitored_metric_ranks_the_trials(base_folder, file, tmp_path):
    options = {"trainer": {"max_steps": 5}, "export": {"monitor": "val/accuracy"}, **SETTINGS}
    lightning_lora.sweep(base_folder, file, out=tmp_path, grid={"lr": [1e-6, 2e-2]}, **options)
    best, other = trials_of(tmp_path)
    assert best["settings"] == {"model.lr": 2e-2} and best["score"] > other["score"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"model.rnak": [1]}}, "Did you mean rank"),
        ({"grid": {"lr": 0.1}}, "a list of values"),
        ({"grid": {"rank": [4, 0]}}, "rank must be"),
        ({"grid": {"rank": range(1, 999)}}, "the limit is 200"),
        ({"grid": {"data.seed": [1, 2]}}, "would hold out other rows"),
        ({"grid": {"train_on": ["all", "last"]}}, "changes what the loss measures"),
        ({"trainer": {"devices": 2}}, "once for each"),
        ({"export": {"dirpath": "elsewhere"}}, "keeps its own files"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(options, message, base_folder, file, tmp_path):
    with pytest.raises(UserError, match=message):
        lightning_lora.sweep(base_folder, file, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_sweep_that_could_not_begin_takes_other_settings(base_folder, file, tmp_path):
    options = {"out": tmp_path, "grid": {"rank": [2]}, "trainer": {"max_steps": 1}, **SETTINGS}
    with pytest.raises(UserError, match="ranks its trials on validation rows"):
        lightning_lora.sweep(base_folder, file, val_fraction=0, **options)
    assert lightning_lora.sweep(base_folder, file, **options).summary()["finished"]


@pytest.mark.slow
@pytest.mark.extra
def test_two_workers_share_the_trials(swept, base_folder, file, tmp_path):
    flags = ["--model.base", base_folder, "--data.train", file, "--out", tmp_path, "--trainer.max_steps", "20"]
    flags += ["--model.dtype", "float32", "--model.dropout", "0.1", "--data.batch_size", "4", "--samples.count", "0"]
    command = [sys.executable, "-m", "lightning_lora", "sweep", *flags]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = [worker.communicate()[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0]
    assert sum(output.count("of its steps") for output in outputs) == 8
    assert [(one["trial"], one["steps"]) for one in trials_of(tmp_path)] == [
        (one["trial"], one["steps"]) for one in trials_of(swept)
    ]
