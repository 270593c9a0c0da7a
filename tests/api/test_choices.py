"""What a fit chooses where the user gave no learning rate and no length."""

import csv

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file

import lightning_lora
from lightning_lora.commands._choices import epochs_for, rate_for
from tests import judge

TEXTS = [{"prompt": f"Say {n}", "completion": f"It is {n}"} for n in range(9)]
LABELS = [{"prompt": f"Say {n}", "completion": "ab"[n % 2]} for n in range(9)]
PAIRS = [{"prompt": f"Say {n}", "chosen": "yes", "rejected": "no"} for n in range(9)]


class StopError(Exception):
    pass


def stop_at_step_1(trainer, *_):
    if trainer.global_step == 1:
        raise StopError


@pytest.fixture
def fit(base_folder, tmp_path):
    """An epoch is one step."""

    def run(rows, name="run", trainer=None, **options):
        quick = {"samples": {"count": 0}, "task": {"max_rows": 0}, "batch_size": 9, "dtype": "float32"}
        trainer = {"accelerator": "cpu"} | (trainer or {})
        return lightning_lora.fit(base_folder, rows, out=tmp_path / name, trainer=trainer, **quick | options)

    return run


def peak_rate(run):
    with (run.path / "metrics.csv").open() as lines:
        return max(float(row["lr"] or 0) for row in csv.DictReader(lines))


@pytest.mark.parametrize(
    ("hidden_size", "alpha", "rate"),
    [
        (64, 32, 1e-3),
        (576, 32, 1e-3),
        (2048, 32, 5.5e-4),
        (4096, 32, 3.9e-4),
        (4096, 8, 3.9e-4),
        (576, 64, 5e-4),
        (4096, 512, 2e-4),
    ],
)
def test_the_rate_falls_with_the_models_width_and_with_alpha(hidden_size, alpha, rate):
    assert rate_for(hidden_size, alpha) == rate


@pytest.mark.parametrize(
    ("examples", "for_text", "for_labels"), [(50, 6, 10), (216, 2, 7), (800, 2, 2), (1100, 1, 1), (10**6, 1, 1)]
)
def test_a_small_file_gets_several_epochs_and_a_large_one_a_single(examples, for_text, for_labels):
    assert (epochs_for(examples, labels=0), epochs_for(examples, labels=2)) == (for_text, for_labels)


def test_many_labels_get_more_epochs():
    assert [epochs_for(examples, labels=77) for examples in (450, 1900, 9503)] == [10, 3, 1]


def test_the_choice_is_said_logged_and_trains_as_the_same_flags_would(fit, tmp_path, capfd):
    epochs, logger = epochs_for(8, labels=2), CSVLogger(tmp_path / "logs")
    chosen = fit(LABELS, trainer={"logger": logger})
    assert f"{epochs} epochs (change that with" in capfd.readouterr().out and chosen.summary()["steps"] == epochs
    assert yaml.safe_load(next(tmp_path.glob("logs/**/hparams.yaml")).read_text())["lr"] == 1e-3
    given = fit(LABELS, "given", {"max_epochs": epochs}, lr=1e-3)
    judge.assert_identical(*(load_file(run.path / "adapter/adapter_model.safetensors") for run in (chosen, given)))


@pytest.mark.parametrize(
    ("rows", "options", "rate", "steps"),
    [
        (TEXTS, {}, 1e-3, None),
        (TEXTS, {"lr": 2e-4, "trainer": {"max_epochs": 1}}, 2e-4, 1),
        (TEXTS, {"trainer": {"max_steps": 5}, "rslora": True}, 2.5e-4, 5),
        (TEXTS, {"trainer": {"limit_train_batches": 1}, "modules_to_save": "lm_head"}, 2e-4, 1),
        (TEXTS, {"optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1}}}, 0.1, None),
        (PAIRS, {"objective": "dpo"}, 2e-5, 1),
    ],
)
def test_what_the_user_gave_stays(fit, rows, options, rate, steps):
    run = fit(rows, **options)
    assert peak_rate(run) == pytest.approx(rate)
    assert run.summary()["steps"] == (steps or epochs_for(8, labels=0))


def test_a_resume_keeps_the_choice_when_the_rule_has_changed(fit, tmp_path, monkeypatch):
    whole = fit(TEXTS, "whole")
    with pytest.raises(StopError):
        fit(TEXTS, trainer={"callbacks": [LambdaCallback(on_train_batch_start=stop_at_step_1)]})
    monkeypatch.setattr("lightning_lora.commands._choices.epochs_for", lambda *_, **__: 7)
    monkeypatch.setattr("lightning_lora.commands._choices.rate_for", lambda *_: 0.5)
    resumed = lightning_lora.fit(out=tmp_path / "run", resume=True)
    assert resumed.summary()["steps"] == whole.summary()["steps"]
    judge.assert_identical(*(load_file(run.path / "adapter/adapter_model.safetensors") for run in (whole, resumed)))


def test_a_stored_run_that_names_no_length_has_one_epoch(fit, tmp_path):
    often = {"batch_size": 4, "checkpoint": {"every_minutes": 0}}
    with pytest.raises(StopError):
        fit(TEXTS, trainer={"callbacks": [LambdaCallback(on_train_batch_start=stop_at_step_1)]}, **often)
    checkpoint = torch.load(file := tmp_path / "run/checkpoints/last.ckpt")
    del checkpoint["callbacks"]["ChosenEpochs"]
    torch.save(checkpoint, file)
    assert lightning_lora.fit(out=tmp_path / "run", resume=True).summary()["steps"] == 2
