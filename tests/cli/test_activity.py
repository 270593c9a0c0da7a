"""Slow work is named, and the untrained model is scored after training has begun."""

import json
import threading
import time
from types import SimpleNamespace

import pytest
from lightning import Callback

import lightning_lora
from lightning_lora._runs.advice import advice
from lightning_lora._runs.folder import RunFolder
from lightning_lora._system import activity as activities
from lightning_lora._system.activity import activity, showing_activities

ROWS = [{"prompt": f"{word} {number}", "completion": word} for number in range(20) for word in ("up", "down")]


def test_only_slow_work_is_named_and_only_if_asked(monkeypatch):
    lines, written = [], threading.Event()
    monkeypatch.setattr(activities, "_write", lambda line: (lines.append(line), written.set()))
    monkeypatch.setattr(activities, "_SECONDS_UNNAMED", 600)
    with showing_activities(), activity("Quick"):
        pass
    monkeypatch.setattr(activities, "_SECONDS_UNNAMED", 0)
    with activity("Unasked"):
        written.wait(0.05)
    with showing_activities(), activity("Slow"):
        written.wait(60)
    assert lines == ["Slow..."]


def test_long_work_shows_the_time_left_now_and_then(monkeypatch, capsys):
    clock = [0]
    monkeypatch.setattr(activities, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(activities, "_SECONDS_TO_FIRST_LINE", 5)
    with showing_activities(), activity("Answering") as advance:
        for done in range(1, 21):
            clock[0] = 2 * done
            advance(done, 20)
    assert capsys.readouterr().err.splitlines() == [
        "Answering: 15%, 00:34 left",
        "Answering: 55%, 00:18 left",
        "Answering: 95%, 00:02 left",
    ]


class Watch(Callback):
    def __init__(self, stop_at=None):
        self.validated, self.stop_at = [], stop_at

    def on_validation_start(self, trainer, _):
        self.validated.append(trainer.global_step)

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.stop_at:
            raise TimeoutError


def fit(base, out, watch, sanity=None, **options):
    trainer = {"max_steps": 6, "val_check_interval": 2, "num_sanity_val_steps": sanity, "callbacks": [watch]}
    lightning_lora.fit(base, ROWS, out=out, trainer=trainer, lr=0.01, checkpoint={"every_minutes": 0}, **options)
    samples = json.loads((out / "samples.json").read_text())["samples"]
    folder = RunFolder(out)
    return folder.logged_metrics()[0], folder.read_summary()["val_loss_before"], samples


@pytest.mark.parametrize(
    "options",
    [{}, {"dora": True, "dropout": 0.1}, {"quantize": "nf4"}, {"modules_to_save": ["lm_head"]}],
    ids=lambda options: next(iter(options), "plain"),
)
def test_step_0_is_what_a_validation_before_training_finds(options, base_folder, tmp_path):
    early, late = Watch(), Watch()
    scores, loss, samples = fit(base_folder, tmp_path / "early", early, -1, dtype="float32", **options)
    found = fit(base_folder, tmp_path / "late", late, dtype="float32", **options)
    assert early.validated == [0, *late.validated] and "val/exact_match" in scores
    assert found == (pytest.approx(scores, rel=1e-4), pytest.approx(loss, rel=1e-4), samples)
    weights = [(tmp_path / name / "adapter/adapter_model.safetensors").read_bytes() for name in ("early", "late")]
    assert weights[0] == weights[1]


@pytest.mark.parametrize("stop_at", [1, 3])
def test_a_resumed_run_has_its_step_0_too(stop_at, base_folder, tmp_path):
    expected = fit(base_folder, tmp_path / "whole", Watch())
    with pytest.raises(TimeoutError):
        fit(base_folder, tmp_path / "cut", Watch(stop_at))
    assert fit(base_folder, tmp_path / "cut", Watch(), resume=True) == expected


def test_a_run_from_an_adapter_validates_that_first(base_folder, tmp_path):
    fit(base_folder, tmp_path / "first", Watch())
    watch = Watch()
    fit(base_folder, tmp_path / "second", watch, adapter=tmp_path / "first")
    assert watch.validated[0] == 0


def test_what_follows_a_validation_is_no_training_time(base_folder, tmp_path, monkeypatch):
    class Slow(Callback):
        def on_validation_end(self, *_):
            lost.append(1e6)

    lost, now = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: now() + sum(lost))
    fit(base_folder, tmp_path, Slow())
    summary = RunFolder(tmp_path).read_summary()
    assert lost and summary["tokens"] / summary["tokens_per_second"] < 1e6


@pytest.mark.parametrize(("last", "is_advised"), [(0.0358, False), (0.02, True)])
def test_a_loss_that_has_turned_is_not_said_to_be_falling(last, is_advised, tmp_path):
    metrics = {step: {"val/loss": loss} for step, loss in {0: 3.83, 30: 0.09, 54: 0.0225, 60: last}.items()}
    summary = {"steps": 60, "skipped_steps": 0, "best_step": None, "data": {"val_examples": 6}}
    assert any("still falling" in line for line in advice(RunFolder(tmp_path), summary, metrics)) == is_advised
