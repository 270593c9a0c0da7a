"""Subclasses, optimizers and schedulers in LightningCLI's usual forms."""

import csv
import json
import math
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file

from lightning_lora import InstructionDataModule, LoRAModule
from tests import judge, runs
from tests.exports import WEIGHTS, cli

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_reports")]

SOURCE = """
import torch
from lightning_lora import InstructionDataModule, LoRAModule

class Mine(LoRAModule):
    def __init__(self, *args, factor: float = 1.0, squash: torch.nn.Module | None = None, **kwargs):
        super().__init__(*args, **kwargs)
        self.save_hyperparameters()
        self.factor, self.squash = factor, squash or torch.nn.Identity()

    def compute_loss(self, scores):
        return self.squash(-self.factor * scores.log_probs)

class Scheduled(LoRAModule):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": halving, "interval": "step"}]

class TwoLoaders(InstructionDataModule):
    def __init__(self, name: str = "b", **kwargs):
        super().__init__(**kwargs)
        self.name = name

    def val_dataloader(self):
        return {"a": super().val_dataloader(), self.name: super().val_dataloader()}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "my_project.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    yield
    sys.modules.pop("my_project", None)


def column(run, name):
    with (run / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def test_every_way_to_name_a_subclass_gives_the_same_config(capsys, tmp_path):
    section = {"class_path": "my_project.Mine", "init_args": {"base": "1e3", "factor": 2.0}}
    (tmp_path / "section.yaml").write_text(yaml.safe_dump(section))
    (tmp_path / "whole.yaml").write_text(yaml.safe_dump({"model": section}))
    (tmp_path / "split.yaml").write_text("model: section.yaml")
    forms = [
        "--model my_project.Mine --model.base 1e3 --model.factor 2",
        "--model.class_path=my_project.Mine --model.init_args.base 1e3 --model.init_args.factor=2",
        "--model section.yaml",
        "--config whole.yaml",
        "--config split.yaml",
    ]
    printed = []
    for args in [*map(str.split, forms), ["--model", json.dumps(section)]]:
        with pytest.raises(SystemExit):
            cli(capsys, "fit", *args, "--print_config")
        printed.append(yaml.safe_load(capsys.readouterr().out)["model"])
    assert all(one == printed[0] for one in printed) and printed[0]["class_path"] == "my_project.Mine"
    assert printed[0]["init_args"].items() >= section["init_args"].items()


def test_subclasses_train_and_resume_and_later_commands_do_not_import_them(flags, capsys, tmp_path, caplog):
    mine = ["--model", "my_project.Mine", "--model.factor", 3, "--model.squash", "torch.nn.Softplus"]
    mine += ["--data", "my_project.TwoLoaders", "--data.name", "other", "--schedule.decay_steps", 4, *flags]
    mine += ["--schedule.warmup_steps", 0, "--model.dtype", "float32"]
    cli(capsys, "fit", *mine, "--out", "whole", "--trainer.max_steps", 3)
    cli(capsys, "fit", *mine, "--out", "run", "--trainer.max_steps", 1)
    cli(capsys, "fit", "--out", "run", "--resume", "--trainer.max_steps", 3)
    run = tmp_path / "run"
    judge.assert_identical(load_file(run / "adapter" / WEIGHTS), load_file(tmp_path / "whole/adapter" / WEIGHTS))
    assert column(run, "val/loss/other") == pytest.approx(column(run, "val/loss"))
    assert column(run, "val/loss")[0] == pytest.approx(3 * math.log(column(run, "val/perplexity")[0]), rel=1e-3)
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["class_path"] == "my_project.TwoLoaders"
    assert "finished already" in cli(capsys, "fit", "--out", "run", "--resume").out

    saved = ["--config", run / "config.yaml"]
    tested = cli(capsys, "test", *saved, "--model.adapter", run, "--data.test", flags[3], "--json").out
    assert json.loads(tested)["test/loss"] == pytest.approx(column(run, "val/loss")[-1], rel=0.2)
    assert "with loss" in cli(capsys, "preview", *saved).out and "peak" in cli(capsys, "plan", *saved).out

    cli(capsys, "fit", "--out", "whole", "--resume", "--trainer.max_steps", 4, "--model.factor", 2)
    assert "goes on with model.factor 2" in caplog.text

    del sys.modules["my_project"]
    (tmp_path / "my_project.py").write_text("raise SystemExit('imported')")
    for source in (run, run / "checkpoints/last.ckpt"):
        cli(capsys, "generate", source, "--prompt", "Hi", "--max_new_tokens", 1)
        cli(capsys, "verify", source)
        cli(capsys, "merge", source, "--out", f"merged-{source.name}")
    cli(capsys, "report", run)
    assert "my_project" not in sys.modules


def test_an_optimizer_and_a_scheduler_train_as_from_python_and_resume(flags, capsys, tmp_path):
    chosen = ["--optimizer", "SGD", "--optimizer.lr", 0.5, "--optimizer.momentum", 0.9, "--model.dtype", "float32"]
    chosen += ["--lr_scheduler", "ExponentialLR", "--lr_scheduler.gamma", 0.5, "--lr_scheduler_interval", "step"]
    cli(capsys, "fit", *flags, *chosen, "--out", "run", "--trainer.max_steps", 1)
    resume = ["fit", "--out", "run", "--resume", "--trainer.max_steps", 3]
    assert "optimizer was" in cli(capsys, *resume, "--optimizer.momentum", 0.5, status=2).err
    cli(capsys, *resume)
    assert column(tmp_path / "run", "lr") == [0.5, 0.25, 0.125]

    class ByHand(LoRAModule):
        def configure_optimizers(self):
            sgd = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.5, momentum=0.9)
            return [sgd], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(sgd, 0.5), "interval": "step"}]

    torch.manual_seed(0)
    module = ByHand(flags[1], dtype="float32")
    runs.trainer(max_steps=3, gradient_clip_val=1.0).fit(module, InstructionDataModule(flags[3]))
    expected = {f"base_model.{key}": tensor for key, tensor in module.state_dict().items()}
    torch.testing.assert_close(load_file(tmp_path / "run/adapter" / WEIGHTS), expected)


@pytest.mark.parametrize(
    ("args", "rates"),
    [
        ("--model my_project.Scheduled", [2e-4, 1e-4]),
        ("--optimizer torch.optim.Adam --model.lr 0.01 --schedule.min_lr 0.01", [0.01, 0.01]),
        ("--lr_scheduler StepLR --lr_scheduler.step_size 1 --data.batch_size 32", [1e-3, 1e-4]),
        ("--lr_scheduler ReduceLROnPlateau --lr_scheduler.monitor val/loss --data.batch_size 32", [1e-3, 1e-3]),
    ],
)
def test_the_default_schedule_gives_way_to_any_other(args, rates, flags, capsys, tmp_path):
    cli(capsys, "fit", *flags, *args.split(), "--out", "run", "--trainer.max_steps", 2)
    assert column(tmp_path / "run", "lr") == pytest.approx(rates)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--model my_project.Absent", "Cannot import the model class"),
        ("--model my_project.TwoLoaders", "must be a subclass of LoRAModule"),
        ("--model distilgpt2", "Did you mean --model.base"),
        ("--model my_project.Scheduled --optimizer SGD", "its own configure_optimizers"),
        ("--optimizer SGD --optimizer.lr 0.1 --model.lr 0.2", "Set only one"),
        ("--lr_scheduler ConstantLR --schedule.warmup_steps 3", "Give only one"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(args, message, flags, capsys, tmp_path):
    assert message in " ".join(cli(capsys, "fit", *flags, *args.split(), "--out", "run", status=2).err.split())
    assert not (tmp_path / "run").exists()
