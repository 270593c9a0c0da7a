import csv
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from lightning import Callback
from safetensors.torch import load_file

from lightning_lora.cli import main
from tests import judge

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


class SignalAtStep(Callback):
    """Sends the signal that the environment names to this process and, if asked, to those that it has started."""

    def on_before_backward(self, trainer, *_):
        number, step = map(int, os.environ.get("TEST_SIGNAL", "0 -1").split())
        if trainer.global_step == step and trainer.is_global_zero and not hasattr(self, "sent"):
            self.sent = True
            own = psutil.Process()
            ids = [str(p.pid) for p in [*(own.children(recursive=True) if "TEST_CHILDREN" in os.environ else []), own]]
            subprocess.run(["sh", "-c", f"kill -{number} {' '.join(ids)}"], check=True)  # from outside, as a scheduler


def metrics(folder, *names):
    with (folder / "metrics.csv").open() as file:
        return [tuple(row[name] for name in names) for row in csv.DictReader(file)]


def failure(capsys, *args):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, args)))
    message = capsys.readouterr().err
    assert stop.value.code == 2 and len(message.splitlines()) < 16
    return message


def test_a_model_a_file_and_a_folder_are_enough(flags, tmp_path, capsys, recwarn):
    main(["fit", *flags, "--data.batch_size", "2", "--trainer.max_epochs", "1", "--out", str(tmp_path)])
    assert not [w for w in recwarn if "lightning" in w.filename and w.category is UserWarning]
    printed, summary = capsys.readouterr().out, json.loads((tmp_path / "summary.json").read_text())
    assert str(tmp_path / "adapter") in printed and "tokens/s" in printed
    assert (summary["steps"], summary["skipped_steps"], summary["finished"]) == (11, 0, True)
    assert summary["val_loss"] < summary["val_loss_before"]
    assert min(summary[key] for key in ("tokens", "tokens_per_second", "peak_memory_bytes")) > 0
    assert [step for step, loss in metrics(tmp_path, "step", "val/loss") if loss] == ["0", "3", "6", "9", "11"]
    rates = [float(rate) for (rate,) in metrics(tmp_path, "lr")[1:]]
    assert rates[:2] == pytest.approx([0, 1e-3]) and rates[-1] < 1.5e-4
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["trainer"]["gradient_clip_val"] == 1

    for source in (["--model.adapter", tmp_path / "adapter"], ["--ckpt_path", tmp_path / "checkpoints/last.ckpt"]):
        main(["validate", "--config", str(tmp_path / "config.yaml"), *map(str, source), "--json"])
        assert json.loads(capsys.readouterr().out)["val/loss"] == pytest.approx(summary["val_loss"], rel=1e-5)

    before = (tmp_path / "adapter/adapter_model.safetensors").read_bytes()
    assert "already holds" in failure(capsys, "fit", *flags, "--out", tmp_path)
    assert "rank was 16 and is now 8" in failure(capsys, "fit", "--out", tmp_path, "--resume", "--model.rank", 8)
    main(["fit", "--out", str(tmp_path), "--resume"])
    assert json.loads((tmp_path / "summary.json").read_text())["val_loss"] == summary["val_loss"]
    assert (tmp_path / "adapter/adapter_model.safetensors").read_bytes() == before


@pytest.mark.usefixtures("quick_reports")
@pytest.mark.parametrize("terminal", [False, True])
def test_progress_counts_the_steps_of_the_whole_run(terminal, flags, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    settings = "--trainer.max_epochs 2 --trainer.accumulate_grad_batches 2 --profile.report_interval 3"
    main(["fit", *flags, *settings.split(), "--samples.count", "0", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    loss, accuracy = map(float, metrics(tmp_path, "train/loss", "val/accuracy")[-1])
    last_step = rf"\rTraining: 100%.* 4/4 .*loss={loss:.4f}" if terminal else rf"\nstep 4/4  loss {loss:.4f}"
    assert re.search(last_step, printed) and ("\r" in printed) == terminal
    assert re.search(rf"step 4  validation loss .* token accuracy {accuracy:.4f}\n", printed)
    assert re.findall(r"Profile of (\d) steps", printed) == ["3", "4"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--model.rnak", 4], "Did you mean --model.rank?"),
        (["--lr", 1], "Did you mean --model.lr?"),
        (["--model.rank", 0], "rank must be a whole number at least 1"),
        (["--model.rank", "many"], "model.rank"),
        (["--model.tiled_mlp", 512], "--model.tiled_mlp takes true, false or auto, not 512."),
        (["--model.beta", "abc"], "--model.beta takes a number or null, not abc."),
        (["--model.targets", "[nope]"], "q_proj, k_proj"),
        (["--model.dtype", "fp8"], "Unknown dtype"),
        (["--model.base", "./nowhere"], "There is no folder"),
        (["--data.train", "nowhere.jsonl"], "nowhere.jsonl"),
        (["--data.train", os.devnull], "null"),
        (["--config", "nowhere.yaml"], "nowhere.yaml"),
        (["--schedule.warmup_steps", -1], "warmup_steps"),
        (["--trainer.strategy", "nope"], "strategy"),
        (["--trainer.strategy", "fsdp"], "fsdp"),
        (["--trainer.precision", "bf16-true"], "bf16-mixed"),
        (["--trainer.val_check_interval", 999], "val_check_interval"),
        (["--ckpt_path", __file__], "not opened"),
        (["--trainer.val_check_interval", 0], "val_check_interval must be a number above 0"),
        (["--trainer.val_check_interval", -1], "val_check_interval must be a number above 0"),
        (["--trainer.val_check_interval", "often"], "DD:HH:MM:SS"),
        (["--trainer.max_time", "soon"], "DD:HH:MM:SS"),
        (["--trainer.check_val_every_n_epoch", 0], "check_val_every_n_epoch must be"),
        (["--trainer.accumulate_grad_batches", 0], "accumulate_grad_batches must be"),
        (["--trainer.accumulate_grad_batches", -1], "accumulate_grad_batches must be"),
        (["--trainer.log_every_n_steps", -1], "log_every_n_steps must be"),
        (["--trainer.devices", "abc"], "devices must be auto, a count"),
        (["--trainer.logger", "lightning.pytorch.loggers.CometLogger"], "plugins: Requirement 'comet"),
        (["--model.temperature", "1e-40"], "temperature must be"),
        (["--export.dirpath", "nosuch://bucket/adapter"], "no usable fsspec backend for nosuch://"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(args, message, flags, tmp_path, capsys):
    assert message in failure(capsys, "fit", *flags, *args, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_unknown_command_lists_the_known_ones(capsys):
    assert "validate" in failure(capsys, "train")


@pytest.mark.parametrize("config", sorted((ROOT / "examples/configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_example_configs_parse(config, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["fit", "--config", str(config), "--print_config"])
    assert stop.value.code == 0
    assert (
        yaml.safe_load(capsys.readouterr().out)["model"].items() >= yaml.safe_load(config.read_text())["model"].items()
    )


def long_run(flags, out):
    settings = "--data.batch_size 3 --trainer.accumulate_grad_batches 2 --trainer.max_epochs 2 --model.dropout 0.1"
    settings += " --samples.max_new_tokens 2 --data.val_fraction 0.05"
    return ["fit", *flags, *settings.split(), "--trainer.callbacks+", f"{__name__}.SignalAtStep", "--out", str(out)]


def assert_same_run(found, expected):
    judge.assert_identical(*(load_file(run / "adapter/adapter_model.safetensors") for run in (found, expected)))
    columns = ("step", "train/loss", "val/loss", "lr")
    assert metrics(found, *columns) == metrics(expected, *columns)
    summaries = [json.loads((run / "summary.json").read_text()) for run in (found, expected)]
    assert len({tuple(s[key] for key in ("steps", "tokens", "val_loss_before", "val_loss")) for s in summaries}) == 1


@pytest.mark.usefixtures("quick_reports")
@pytest.mark.parametrize("step", [2, 6, 9])
def test_the_printed_command_resumes_to_the_same_run(step, flags, unbroken_run, tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setenv("TEST_SIGNAL", f"{signal.SIGTERM} {step}")
        main(long_run(flags, tmp_path / "my run"))
    assert stop.value.code == 143
    stopped = json.loads((tmp_path / "my run/summary.json").read_text())
    saved = torch.load(tmp_path / "my run/checkpoints/last.ckpt")
    assert (stopped["finished"], stopped["steps"]) == (False, saved["global_step"])
    monkeypatch.chdir(tmp_path)
    main(shlex.split(caplog.messages[-1].splitlines()[-1])[1:])
    assert_same_run(tmp_path / "my run", unbroken_run)


def in_own_process(args, number, step):
    env = os.environ | {"TEST_SIGNAL": f"{number} {step}", "TEST_CHILDREN": "1"}
    command = [sys.executable, "-m", "lightning_lora", *args]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)


def test_after_kill_9_the_run_resumes_from_its_last_save(flags, unbroken_run, tmp_path):
    killed = in_own_process(long_run(flags, tmp_path / "run"), signal.SIGKILL, 4)
    assert killed.returncode == -9 and all(line.endswith(("...", " left")) for line in killed.stderr.splitlines())
    main([*long_run(flags, tmp_path / "run"), "--resume"])
    assert_same_run(tmp_path / "run", unbroken_run)


def test_a_signal_to_two_ranks_and_their_loader_workers_saves_first(flags, tmp_path):
    args = [*long_run(flags, tmp_path), "--trainer.devices", "2", "--data.num_workers", "1"]
    stopped = in_own_process(args, signal.SIGTERM, 0)
    assert stopped.returncode == 143, stopped.stderr
    assert stopped.stderr.count("--resume") == 1 and "Traceback" not in stopped.stderr
    assert torch.load(tmp_path / "checkpoints/last.ckpt")["global_step"] == 1


@pytest.mark.parametrize(
    "flags", [["--config", "deep.yaml"], ["--data.columns", "[" * 5000], ["--model.rank", str(10**20)]]
)
def test_a_setting_past_all_bounds_gets_a_short_error(flags, base_folder, chats_file, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deep.yaml").write_text("data: " + "[" * 5000 + "]" * 5000)
    given = ["--model.base", base_folder, "--data.train", chats_file, "--out", "run", *flags]
    with pytest.raises(SystemExit, match="2"):
        main(["fit", *map(str, given)])
    assert ("rank must be" if "--model.rank" in flags else "too deeply") in capsys.readouterr().err
