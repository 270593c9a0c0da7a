"""Signals, terminals and launchers."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning import Callback

from lightning_lora import LoRAModule
from lightning_lora._export import shards as _shards
from lightning_lora.cli import main
from tests.cli.test_fit import ROOT, assert_same_run, failure, long_run
from tests.exports import trained

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_reports")]


class Signal(Callback):
    def on_before_backward(self, trainer, *_):
        if trainer.global_step == 2 and "TEST_RAISE" in os.environ:
            signal.raise_signal(int(os.environ["TEST_RAISE"]))


class CrashOnce(Callback):
    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_step, trainer.global_rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (3, 1, "0"):
            os._exit(1)


@pytest.fixture
def command(flags, tmp_path):
    """One that starts, resumes and leaves alone."""
    return [*long_run(flags, tmp_path / "run"), "--trainer.callbacks+", f"{__name__}.Signal", "--resume"]


def status_of(args):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, args)))
    return stop.value.code


def summary(folder):
    return json.loads((folder / "run/summary.json").read_text())


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_other_signals_save_too(number, command, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_RAISE", str(number))
    before = signal.signal(number, signal.SIG_DFL)
    try:
        assert status_of(command) == 128 + number and signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, before)
    assert torch.load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == 3


def test_under_nohup_a_hangup_stays_ignored(command, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_RAISE", str(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        main(command)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert summary(tmp_path)["finished"]


def test_slurms_signal_saves_a_whole_window_requeues_and_the_same_command_goes_on(
    command, unbroken_run, tmp_path, monkeypatch
):
    (script := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name, value in {"JOB_ID": 7, "NTASKS": 1, "JOB_NAME": "job", "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("TEST_RAISE", str(signal.SIGUSR1))
    assert status_of(command) == 128 + signal.SIGUSR1
    assert (tmp_path / "calls").read_text() == "requeue 7\n" and not list(tmp_path.glob("run/hpc_*"))
    main(command)
    assert_same_run(tmp_path / "run", unbroken_run)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_that_is_stopped_while_loading_says_so_and_starts_again(number, command, tmp_path, monkeypatch):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(LoRAModule, "configure_model", lambda _: signal.raise_signal(number))
            assert status_of(command) == 128 + number
    finally:
        signal.signal(signal.SIGINT, before)  # Lightning leaves it ignored
    main(command)
    assert summary(tmp_path)["finished"]


def test_resume_alone_needs_a_run(tmp_path, capsys):
    assert "holds no run to resume" in failure(capsys, "fit", "--out", tmp_path / "run", "--resume")


def test_a_stopped_merge_leaves_nothing(tmp_path, monkeypatch):
    adapter = trained().adapter
    monkeypatch.setattr(_shards, "save_file", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    assert status_of(["merge", adapter, "--out", tmp_path / "merged"]) == 143
    assert not list(tmp_path.iterdir())


def test_a_closed_stdout_and_an_ascii_locale_lose_nothing(command, tmp_path):
    (tmp_path / "run.yaml").write_text("samples:\n  prompts: [Grüße 東京]  # café\n", encoding="utf-8")
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    reader, writer = os.pipe()
    os.close(reader)
    args = [sys.executable, "-m", "lightning_lora", *command, "--config", tmp_path / "run.yaml"]
    ended = subprocess.run(args, cwd=ROOT, env=env, stdout=writer, stderr=subprocess.PIPE, timeout=300)
    os.close(writer)
    assert ended.returncode == 0 and summary(tmp_path)["finished"]
    assert all(line.endswith((b"...", b" left")) for line in ended.stderr.splitlines())
    assert json.loads((tmp_path / "run/samples.json").read_text())["samples"][0]["prompt"] == "Grüße 東京"


@pytest.mark.extra
def test_torchrun_restarts_two_ranks_and_one_rank_takes_the_run_further(command, flags, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = f"""-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --rdzv-backend c10d
        --local-addr 127.0.0.1 --rdzv-endpoint 127.0.0.1:{port} -m lightning_lora"""
    own = f"--trainer.devices 2 --trainer.callbacks+ {__name__}.CrashOnce --checkpoint.every_minutes 0"
    own += " --data.val_fraction 0.05"
    args = [sys.executable, *launcher.split(), *command, *own.split()]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if Path("/sys/class/net/lo").exists() else None
    ended = subprocess.run(args, cwd=ROOT, env=env, capture_output=True, text=True, timeout=400)
    assert ended.returncode == 0, ended.stderr[-3000:]
    found = summary(tmp_path)
    assert (found["finished"], found["steps"], found["tokens"]) == (True, 6, 2 * found["data"]["tokens"])
    assert ended.stdout.count("step 0  validation") == 1 and ended.stdout.count("Adapter: rank") == 2

    main(
        [
            "fit",
            "--out",
            str(tmp_path / "run"),
            "--resume",
            *["--trainer.devices", "1", "--trainer.max_epochs", "3"],
            "--trainer.callbacks",
            "[]",
        ]
    )
    assert (summary(tmp_path)["steps"], summary(tmp_path)["tokens"]) == (11, 3 * found["data"]["tokens"])
