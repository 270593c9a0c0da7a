import shutil

import pytest

from lightning_lora.cli import main


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lightning_lora._runs.report.write.charts", lambda *_: [])


@pytest.fixture
def base(base_folder, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(base_folder, tmp_path / "base")


@pytest.fixture
def fit(base, chats_file, tmp_path):
    """Runs the command for two steps, and returns the run's folder. A later flag overrides an earlier one."""

    def run(out, *flags, base=base, train=chats_file):
        quick = "--model.dtype float32 --model.lr 0.01 --samples.count 0 --task.max_rows 0 --trainer.max_steps 2"
        given = [*(["--model.base", base] if base else []), "--data.train", train, "--out", tmp_path / out]
        main(["fit", "--trainer.accelerator", "cpu", *quick.split(), *map(str, [*given, *flags])])
        return tmp_path / out

    return run
