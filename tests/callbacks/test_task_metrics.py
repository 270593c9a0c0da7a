import json
import re

import pytest
import torch
from huggingface_hub import ModelCard
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora._runs.folder import read_metrics
from lightning_lora.callbacks import AdapterExport, TaskMetrics
from lightning_lora.commands import evaluate
from lightning_lora.errors import UserError
from tests import judge, runs, tiny
from tests.data.samples import write_jsonl
from tests.exports import CAPITALS, cli

ROWS = [{"prompt": prompt, "completion": answer} for prompt, answer in CAPITALS.items()]


def fit(base, *callbacks, data=None, model=None, **options):
    torch.manual_seed(0)
    module = LoRAModule(base, lr=1e-2, dtype="float32", **model or {})
    trainer = runs.trainer(*callbacks, **{"max_steps": 2} | options)
    trainer.fit(module, data or InstructionDataModule(ROWS, val=ROWS))
    return trainer


def test_the_stock_callbacks_monitor_it_and_evaluate_agrees_on_the_best_adapter(base_folder, tmp_path):
    task, export = TaskMetrics(max_new_tokens=8), AdapterExport(tmp_path / "adapter", monitor="val/exact_match")
    saver = ModelCheckpoint(tmp_path, monitor="val/exact_match", mode="max")
    stopper = EarlyStopping("val/exact_match", mode="max", stopping_threshold=0.9, patience=99)
    trainer = fit(base_folder, stopper, export, saver, task, max_steps=200, check_val_every_n_epoch=10)
    scores = {entry["step"]: entry["metrics"]["exact_match"] for entry in task.history}
    assert scores[0] == 0 and scores[trainer.global_step] == 1 and trainer.global_step < 200
    assert (export.best_step, export.best_score, saver.best_model_score) == (trainer.global_step, 1, 1)
    assert not ModelCard.load(tmp_path / "adapter/README.md").data.eval_results  # these prompts were trained on
    result = evaluate(tmp_path / "adapter", data=ROWS, include_seen=True, max_new_tokens=8, out=tmp_path / "a.jsonl")
    assert (result["base"], result["tuned"]) == (task.history[0]["metrics"], task.history[-1]["metrics"])


def test_it_does_not_change_the_weights(base_folder):
    with_it, without = (fit(base_folder, *own, model={"dropout": 0.3}) for own in ([TaskMetrics(max_new_tokens=3)], []))
    judge.assert_identical(runs.weights(with_it.lightning_module), runs.weights(without.lightning_module))


def test_where_memory_is_tight_fewer_prompts_share_a_batch(base_folder, chats_file):
    class Widths(Callback):
        def on_fit_start(self, trainer, module):
            self.found = []
            module.model.register_forward_pre_hook(self.note, with_kwargs=True)

        def note(self, model, args, kwargs):
            self.found += [len(kwargs["input_ids"])] if kwargs.get("use_cache") else []

    widths, tight = Widths(), {"activation_checkpointing": True, "micro_batch_tokens": 32}
    data = InstructionDataModule(ROWS, val=chats_file)
    fit(base_folder, widths, TaskMetrics(max_rows=6, max_new_tokens=2), data=data, model=tight, max_steps=1)
    assert max(widths.found) in (3, 4)  # a prompt has 13 or 14 tokens


def test_the_sample_is_bounded_and_fixed_and_a_test_scores_the_test_rows(base_folder, chats_file):
    asked = []

    def note(answer, reference, prompt):
        asked.append(prompt)
        return 0

    task = TaskMetrics(note, max_rows=4, max_new_tokens=2)
    data = InstructionDataModule(ROWS, val=chats_file, test=ROWS)
    trainer = fit(base_folder, task, data=data)
    assert [entry["rows"] for entry in task.history] == [4, 4, 4] and len(set(asked)) == 4
    [logged] = trainer.test(trainer.lightning_module, data, verbose=False)
    assert logged["test/note"] == 0 and task.history[-1]["rows"] == 3


def test_other_loaders_need_data_and_what_cannot_be_scored_is_refused_before_training(base_folder):
    loader = runs.loader(tiny.padded(tiny.rows()))
    task = TaskMetrics(data=iter(ROWS), max_new_tokens=2)
    runs.trainer(task).fit(LoRAModule(base_folder), loader, loader)
    assert [entry["rows"] for entry in task.history] == [3, 3]
    with pytest.raises(UserError, match="TaskMetrics needs `data`"):
        runs.trainer(TaskMetrics()).fit(LoRAModule(base_folder), loader, loader)
    with pytest.raises(UserError, match="this run has none"):
        runs.trainer(TaskMetrics(data=ROWS)).fit(LoRAModule(base_folder), loader)
    with pytest.raises(UserError, match="this run has none"):
        fit(base_folder, TaskMetrics(data=ROWS), data=InstructionDataModule(ROWS, val_fraction=0))
    with pytest.raises(UserError, match="they are plain text"):
        fit(base_folder, TaskMetrics(), data=InstructionDataModule(ROWS, val=[{"text": "Some words."}]))


def test_a_monitored_metric_is_added_and_minimizing_it_is_refused(base_folder, tmp_path):
    def same_length(answer, reference):
        return len(answer) == len(reference)

    trainer = fit(base_folder, TaskMetrics(max_new_tokens=2), EarlyStopping("val/bleu", mode="max"), max_steps=1)
    assert "val/bleu" in trainer.callback_metrics
    for callback in (EarlyStopping("val/bleu"), AdapterExport(tmp_path, monitor="val/same_length")):
        with pytest.raises(UserError, match="would take the lowest val/"):
            fit(base_folder, TaskMetrics(same_length), callback)


class LogsItsOwn(Callback):
    def on_validation_epoch_end(self, trainer, module):
        module.log("val/exact_match", 7.0)


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("", [0, 3]),
        ("--task.max_new_tokens 2", [0, 1, 2, 3]),
        ("--export.monitor val/exact_match", [0, 1, 2, 3]),
        ("--task.max_rows 0", []),
        ("--data.val long.jsonl", []),
        (f"--trainer.callbacks {__name__}.LogsItsOwn", []),
    ],
)
def test_fit_scores_short_answers_before_and_after_and_more_if_asked(
    flags, steps, base_folder, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lightning_lora._runs.report.write.charts", lambda *_: [])
    write_jsonl(tmp_path / "long.jsonl", [{"prompt": "Go on.", "completion": "and on " * 20}])
    rows = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    new = write_jsonl(tmp_path / "new.jsonl", [row | {"prompt": f"Now {row['prompt']}"} for row in ROWS])
    common = f"--model.base {base_folder} --data.train {rows} --data.val {new} --data.batch_size 1 --samples.count 0"
    printed = cli(
        capsys, "fit", *f"{common} --trainer.max_epochs 1 --trainer.accelerator cpu --out run {flags}".split()
    ).out
    assert [step for step, row in read_metrics(tmp_path / "run/metrics.csv").items() if "val/stopped" in row] == steps
    assert bool(re.search(r"3 validation prompts.*\n +exact_match 0.0% -> ", printed)) == bool(steps)
    assert bool(json.loads((tmp_path / "run/summary.json").read_text())["task"]) == bool(steps)
    assert printed.endswith("  lightning-lora evaluate run\n")
