"""What has failed on Windows, shown on any system."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import mslex
import pytest

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora._runs.folder import RunFolder
from lightning_lora._system import shell
from lightning_lora.callbacks import GracefulCheckpoint
from lightning_lora.cli import main
from lightning_lora.cli._spelling import Flags
from tests import runs

ROOT = Path(__file__).parents[1]


def test_a_run_asks_only_about_the_signals_that_the_system_can_handle(base_folder, chats_file, tmp_path, monkeypatch):
    """Windows lists two console events among its signals, and raises when asked for their handlers."""
    valid, getsignal = {signal.SIGINT, signal.SIGTERM}, signal.getsignal

    def as_on_windows(number):
        if number not in valid:
            raise ValueError("signal number out of range")
        return getsignal(number)

    monkeypatch.setattr(signal, "valid_signals", lambda: valid)
    monkeypatch.setattr(signal, "getsignal", as_on_windows)
    trainer = runs.trainer(GracefulCheckpoint(tmp_path), max_steps=1)
    trainer.fit(LoRAModule(base_folder), InstructionDataModule(chats_file))
    assert (tmp_path / "last.ckpt").exists()


@pytest.fixture
def held_open(monkeypatch):
    """The names of files that another program has open, so that they can be read but not replaced or deleted."""
    names = set()

    def refusing(function):
        def call(*paths, **options):
            if Path(paths[-1]).name in names:
                raise PermissionError(errno.EACCES, "The file is being used by another process")
            return function(*paths, **options)

        return call

    monkeypatch.setattr(os, "replace", refusing(os.replace))
    monkeypatch.setattr(os, "unlink", refusing(os.unlink))
    return names


def test_logs_that_are_open_elsewhere_end_no_run_and_lose_no_figure(
    base_folder, chats_file, tmp_path, held_open, capsys
):
    flags = ["fit", "--model.base", str(base_folder), "--data.train", str(chats_file), "--out", str(tmp_path)]
    flags += ["--trainer.accelerator", "cpu", "--resume", "--trainer.max_steps"]
    main([*flags, "1"])
    held_open.update(["metrics.csv", "summary.json", "report.html", "samples.json", "profile.json", "trace.json"])
    main([*flags, "2"])
    folder = RunFolder(tmp_path)
    assert list(folder.logged_metrics()) == [0, 1, 2] and folder.read_summary()["steps"] == 2
    assert "Steps            2" in capsys.readouterr().out

    held_open.clear()
    main([*flags, "3"])
    assert [line[0] for line in folder.metrics.read_text().splitlines()[1:]] == list("0123")
    assert not list(tmp_path.glob("*-latest*"))


def test_a_clone_has_no_symbolic_link_and_imports_its_callbacks(tmp_path):
    for name in ("lightning_lora", "callbacks"):
        assert not any(path.is_symlink() for path in (ROOT / name).rglob("*"))
        shutil.copytree(ROOT / name, tmp_path / name)
    code = "from lightning_lora.callbacks import WarmupCosine as W; import inspect; print(inspect.getfile(W))"
    found = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert Path(found.stdout.strip()) == tmp_path / "callbacks" / "_warmup_cosine.py"


@pytest.mark.parametrize("path", [r"C:\Users\me\runs\mine", r"C:\My runs\it's", r"D:\R&D\100%done%"])
def test_a_printed_command_is_quoted_for_cmd(path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert mslex.split(shell.command("verify", path), like_cmd=True) == ["verify", path]
    flag, value = mslex.split(Flags("fit").setting("data.columns", {"prompt": path}), like_cmd=True)
    assert (flag, json.loads(value)) == ("--data.columns", {"prompt": path})
