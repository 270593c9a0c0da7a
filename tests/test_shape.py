"""The seams that docs/architecture.md describes."""

import ast
import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_lora import LoRAModule
from lightning_lora._config import Rule, RunConfig, settings_with
from lightning_lora.errors import UserError
from tests import judge, runs, tiny

ROOT = Path(__file__).parents[1]
# These start llama.cpp's programs, whose flags they name.
STARTERS = {"server.py", "adapter.py", "folder.py", "served.py", "families.py", "compare_text.py", "vocabulary.py"}
STARTERS |= {"converter.py"}


def test_every_argument_of_the_module_is_a_setting_with_the_same_default():
    arguments = {name: one.default for name, one in inspect.signature(LoRAModule).parameters.items()}
    assert arguments == {one.name: one.default for one in fields(RunConfig)}
    assert sorted(settings_with(*Rule)) == sorted(arguments)


def test_only_the_command_line_spells_a_flag():
    sources = [*(ROOT / "lightning_lora").rglob("*.py"), *(ROOT / "callbacks").glob("*.py")]
    found = []
    for file in (file for file in sources if file.parent.name != "cli"):
        flag = r"--(model|data|trainer)\.\w" if file.name in STARTERS else r"(?<![\w-])--[a-z]"
        texts = [node.value for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.Constant)]
        found += [(file.name, text) for text in texts if isinstance(text, str) and re.search(flag, text)]
    assert len(sources) > 100 and not found


def test_an_error_names_its_setting():
    with pytest.raises(UserError) as caught:
        LoRAModule(tiny.model(), rank=0)
    assert caught.value.setting == "rank"


def forgetful_subclass():
    """It overrides every hook that needs no `super()`, and calls none."""
    names = [name for name in dir(LoRAModule) if name.startswith("on_") and not name.endswith("_transfer")]
    names = [name for name in names if callable(getattr(LoRAModule, name)) and "_model_" not in name]
    hooks = dict.fromkeys([*names, "setup", "configure_model"], lambda *_, **__: None)
    hooks["optimizer_step"] = lambda self, epoch, index, optimizer, closure: optimizer.step(closure=closure)
    return type("Forgetful", (LoRAModule,), hooks), hooks


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_subclass_that_calls_no_super_trains_saves_and_loads_as_the_module_does(weights_only, base_folder, tmp_path):
    subclass, hooks = forgetful_subclass()
    assert all(vars(subclass)[name] is hook for name, hook in hooks.items())
    batches = runs.loader(*(tiny.padded(tiny.rows(lengths)) for lengths in [(30, 9), (7,), (12, 5), (8,)]))
    trained, orders = [], set()
    for kind in (LoRAModule, subclass):
        torch.manual_seed(0)
        module = kind(base_folder, lr=0.01, rank=4)
        note = LambdaCallback(
            **dict.fromkeys(("on_fit_start", "on_validation_epoch_end", "on_train_end"), _noting(orders))
        )
        trainer = runs.trainer(note, accumulate_grad_batches=2)
        trainer.fit(module, batches, batches)
        trained.append((runs.weights(module), float(trainer.callback_metrics["val/loss"]), module.tokens_trained))
    judge.assert_identical(trained[0][0], trained[1][0])
    assert trained[0][1:] == trained[1][1:] and len(orders) == 1

    trainer.save_checkpoint(tmp_path / "saved.ckpt", weights_only=weights_only)
    judge.assert_identical(runs.weights(subclass.load_from_checkpoint(tmp_path / "saved.ckpt")), trained[0][0])
    with pytest.raises(UserError, match="alpha was 32 and is now 8"):
        subclass.load_from_checkpoint(tmp_path / "saved.ckpt", alpha=8)


def _noting(orders):
    return lambda trainer, _: orders.add(tuple(map(type, trainer.callbacks)))


def test_the_mean_is_exact_for_a_subclass_that_adds_no_callback():
    class Bare(LoRAModule):
        def configure_callbacks(self):
            return []

    rows = tiny.rows((30, 9, 7))
    gradients = []
    for kind, batches in ((LoRAModule, [rows]), (Bare, [rows[:2], rows[2:]])):
        torch.manual_seed(0)
        module, watch = kind(tiny.model()), runs.Watch()
        judge.stir(module.model)
        runs.trainer(watch, accumulate_grad_batches=len(batches)).fit(module, runs.loader(*map(tiny.padded, batches)))
        gradients.append(watch.gradients[0])
    judge.assert_same(*gradients)


def test_a_trainer_can_go_on_to_another_module(base_folder):
    first, second, batches = LoRAModule(base_folder), LoRAModule(base_folder), runs.loader(tiny.padded(tiny.rows()))
    trainer = runs.trainer()
    trainer.validate(first, batches, verbose=False)
    trainer.fit(second, batches)
    assert first.tokens_trained == 0 < second.tokens_trained
