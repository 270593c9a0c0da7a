"""`lightning_lora.fit` is the fit command, and a Run has the other commands."""

import gc
import json
import logging
import os
import re
import signal
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
import torch
import yaml
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback

import lightning_lora
from lightning_lora import InstructionDataModule, LoRAModule, commands
from lightning_lora._inference import model as inference
from lightning_lora.cli import main
from lightning_lora.errors import DivergedError, UserError

ROWS = [{"question": f"Ticket {n} <b>$", "team": ("billing", "post")[n % 2]} for n in range(40)]
COLUMNS = {"prompt": "Route: {question}", "response": "team"}
SETTINGS = {"columns": COLUMNS, "lr": 0.01, "batch_size": 4, "dropout": 0.1}
CPU = {"accelerator": "cpu"}


def weights_of(run):
    return (run / "adapter" / "adapter_model.safetensors").read_bytes()


def flags_for(base, out):
    file = out.with_suffix(".csv")
    pd.DataFrame(ROWS).to_csv(file, index=False)
    data = ["--data.train", str(file), "--data.columns", json.dumps(COLUMNS), "--data.batch_size", "4"]
    model = ["--model.base", str(base), "--model.lr", "0.01", "--model.dropout", "0.1"]
    return ["fit", *model, *data, "--trainer.accelerator", "cpu", "--out", str(out)]


@pytest.fixture(scope="module")
def run(base_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("api") / "run"
    return lightning_lora.fit(base_folder, pd.DataFrame(ROWS), out=out, trainer=CPU, **SETTINGS)


def test_it_trains_what_the_command_does_into_the_same_folder(run, base_folder, tmp_path):
    main(flags_for(base_folder, tmp_path / "run"))
    assert weights_of(tmp_path / "run") == weights_of(run.path)
    assert set(os.listdir(run.path)) == {*os.listdir(tmp_path / "run"), "given-rows"}
    ours, theirs = (yaml.safe_load((folder / "config.yaml").read_text()) for folder in (run.path, tmp_path / "run"))
    for config in (ours, theirs):
        del config["out"], config["data"]["train"]
    assert {key: value for key, value in ours.items() if value} == {key: one for key, one in theirs.items() if one}


def test_a_given_trainer_is_the_one_that_runs(run, base_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seen = []
    trainer = Trainer(accelerator="cpu", callbacks=[LambdaCallback(on_train_batch_end=lambda *_: seen.append(1))])
    own = lightning_lora.fit(base_folder, ROWS, out="run", trainer=trainer, **SETTINGS)
    assert weights_of(own.path) == weights_of(run.path)
    assert trainer.global_step == len(seen) == run.summary()["steps"]
    assert own.summary()["val_loss_before"] == run.summary()["val_loss_before"]
    assert os.listdir() == ["run"]
    with pytest.raises(UserError, match="used already"):
        lightning_lora.fit(base_folder, ROWS, out="other", trainer=trainer, **SETTINGS)


@pytest.mark.parametrize("resumer", ["the same call", "a short call", "the command"])
def test_an_interrupted_fit_resumes_exactly(resumer, run, base_folder, tmp_path, caplog):
    def interrupt(trainer, *_):
        if trainer.global_step == 3:
            signal.raise_signal(signal.SIGINT)

    out, stopping = tmp_path / "run", CPU | {"callbacks": [LambdaCallback(on_train_batch_start=interrupt)]}
    with pytest.raises(KeyboardInterrupt):
        lightning_lora.fit(base_folder, iter(ROWS), out=out, trainer=stopping, **SETTINGS)
    assert "resume=True)" in caplog.text
    with pytest.raises(UserError, match="has other rows than it began with"):
        lightning_lora.fit(base_folder, ROWS[1:], out=out, resume=True)
    if resumer == "the command":
        main(["fit", "--out", str(out), "--resume"])
    elif resumer == "a short call":
        lightning_lora.fit(out=out, resume=True)
    else:
        lightning_lora.fit(base_folder, ROWS, out=out, trainer=CPU, resume=True, **SETTINGS)
    assert weights_of(out) == weights_of(run.path)


def test_a_finished_run_is_neither_replaced_nor_trained_again(run, base_folder, tmp_path, capsys):
    with pytest.raises(UserError, match="Choose another out=, or add resume=True"):
        lightning_lora.fit(base_folder, ROWS[:9], out=run.path, **SETTINGS)
    assert len((run.path / "given-rows" / "train.jsonl").read_text().splitlines()) == len(ROWS)
    main(flags_for(base_folder, tmp_path / "run"))
    lightning_lora.fit(out=tmp_path / "run", resume=True)
    main(["fit", "--out", str(run.path), "--resume"])
    assert capsys.readouterr().out.count("has finished already") == 2


def test_it_prints_the_commands_advice_in_pythons_words_and_leaves_the_process_as_it_was(base_folder, tmp_path, capfd):
    state, level, variables = torch.get_rng_state(), logging.getLogger("lightning.pytorch").level, dict(os.environ)
    lightning_lora.fit(base_folder, ROWS, out=tmp_path / "run", trainer=CPU | {"max_epochs": 1}, **SETTINGS)
    text = "".join(capfd.readouterr())
    assert 'Raise trainer["max_epochs"]' in text and ").evaluate()" in text
    assert not any(word in text for word in (" --", "Tip", "GPU available", "Seed set"))
    assert torch.equal(state, torch.get_rng_state()) and logging.getLogger("lightning.pytorch").level == level
    assert os.environ.get("PL_GLOBAL_SEED") == variables.get("PL_GLOBAL_SEED")


def test_a_ruined_run_raises_and_exports_nothing(base_folder, tmp_path):
    with pytest.raises(DivergedError, match="Lower"):
        lightning_lora.fit(base_folder, ROWS, out=tmp_path, trainer=CPU, **SETTINGS | {"lr": 1e30})
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rnak": 4}, "fit has no argument rnak. Did you mean rank"),
        ({"r": 4}, "Did you mean rank"),
        ({"num_train_epochs": 2}, r'Did you mean trainer=\{"max_epochs"'),
        ({"epochs": 2}, r'Did you mean trainer=\{"max_epochs"'),
        ({"trainer": {"max_epoch": 2}}, "trainer has no argument max_epoch. Did you mean max_epochs"),
        ({"export": "val/loss"}, "export must be a dict"),
        ({"columns": None}, r"line 1: .* as in columns=\{"),
        ({"rank": 0}, "rank must be"),
    ],
)
def test_a_mistake_is_named_in_pythons_words_and_does_not_take_the_folder(arguments, message, base_folder, tmp_path):
    with pytest.raises(UserError, match=message):
        lightning_lora.fit(base_folder, ROWS, out=tmp_path, **{"trainer": CPU} | SETTINGS | arguments)
    assert set(os.listdir(tmp_path)) <= {"given-rows"}


class Halved(LoRAModule):
    def __init__(self, share: float = 0.5, **arguments):
        super().__init__(**arguments)
        self.share = share

    def compute_loss(self, scores):
        return -self.share * scores.log_probs


def test_it_takes_a_subclass_an_optimizer_and_the_callbacks_settings(run, base_folder, tmp_path):
    optimizer = {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.01}}
    options = {"model_class": Halved, "share": 0.25, "optimizer": optimizer, "export": {"every_n_train_steps": 2}}
    own = lightning_lora.fit(base_folder, ROWS, out=tmp_path, trainer=CPU | {"max_steps": 2}, **SETTINGS | options)
    assert own.summary()["val_loss_before"] == pytest.approx(run.summary()["val_loss_before"] / 4)
    assert (own.path / "adapter" / "step-2").is_dir()
    assert json.loads((own.path / "adapter" / "lightning_lora.json").read_text())["training"]["optimizer"] == "SGD"


def test_a_runs_calls_share_one_model_until_it_is_freed(run, monkeypatch):
    loaded, load = [], inference.load_weights

    def counting(*args, **kwargs):
        loaded.append(weakref.ref(model := load(*args, **kwargs)))
        return model

    prompts = ["Route: a", [{"role": "user", "content": "Route: b"}]]
    expected = [row["answer"] for row in commands.generate(run.path, prompts=prompts, max_new_tokens=5)]
    monkeypatch.setattr(inference, "load_weights", counting)
    with lightning_lora.load(run.path) as opened:
        assert opened.generate(prompts, max_new_tokens=5) == expected
        assert opened.evaluate(max_new_tokens=5)["split"] == "validation"
        assert [opened.generate(prompt, max_new_tokens=5) for prompt in prompts] == expected
        assert opened.generate("Route: a", max_new_tokens=5, compare=True).row["base_answer"] != expected[0]
        assert len(loaded) == 1
    gc.collect()
    assert loaded[0]() is None


def test_tables_of_prompts_and_held_out_rows_are_read_as_training_read_its_own(run):
    held_out = pd.DataFrame([{"question": "<i>New</i>", "team": "post"}])
    answers = run.generate(held_out, max_new_tokens=3)
    assert [(row["prompt"], row["reference"]) for row in answers.rows] == [("Route: <i>New</i>", "post")]
    assert run.generate(held_out[["question"]], max_new_tokens=3) == answers
    scores = run.evaluate(data=held_out, max_new_tokens=3)
    assert scores["rows"] == 1 and json.loads(json.dumps(scores))["tuned"] == scores["tuned"]
    for shown in (answers._repr_html_(), scores._repr_html_()):
        assert shown.startswith("<table") and "&lt;i&gt;New" in shown and "<i>" not in shown


def test_the_other_commands_work_on_a_run(run, tmp_path):
    assert run.verify()["passed"] and "verified" in run.verify()._repr_html_()
    assert lightning_lora.load(run.merge(tmp_path / "merged")["out"]).verify()["passed"]
    adapter = lightning_lora.load(run.export(tmp_path / "adapter")["out"])
    assert adapter.generate("Route: a", max_new_tokens=3) == run.generate("Route: a", max_new_tokens=3)
    assert run.report(out=tmp_path / "report.html").is_file() and run.summary()["finished"]
    assert lightning_lora.fit(adapter=run, train=ROWS, out=tmp_path / "more", trainer=CPU | {"max_steps": 1}).summary()
    with pytest.raises(UserError, match="in no run's folder"):
        adapter.summary()
    with pytest.raises(UserError, match="neither an adapter nor a model"):
        lightning_lora.load(tmp_path)


def test_a_frame_gives_the_examples_of_the_same_rows(base_folder, tmp_path):
    def examples(rows, **options):
        data = InstructionDataModule(rows, tokenizer=str(base_folder), val_fraction=0, shuffle=False, **options)
        return next(iter(data.train_dataloader()))["input_ids"].tolist()

    rows = [{"q": "a", "n": 1, "a": "x", "system": "Hi"}, {"q": "b", "n": None, "a": "y", "system": None}]
    columns = {"prompt": "q", "response": {"count": "n", "word": "a"}}
    for frame in (
        pd.DataFrame(rows, index=[7, 3]),
        pd.DataFrame(rows).convert_dtypes(),
        pyarrow.Table.from_pylist(rows),
        polars.DataFrame(rows),
    ):
        assert examples(frame, columns=columns) == examples(rows, columns=columns)
    chats = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 1}]}]
    pd.DataFrame(chats).to_parquet(tmp_path / "chats.parquet")
    read = pd.read_parquet(tmp_path / "chats.parquet")
    assert isinstance(read["messages"][0], np.ndarray) and examples(read) == examples(chats)
    with pytest.raises(UserError, match='several columns called "q"'):
        examples(pd.DataFrame([["a", "b"]], columns=["q", "q"]))


def test_a_module_answers_a_list_of_prompts(base_folder):
    module = LoRAModule(base_folder)
    answers = [module.generate(prompt, max_new_tokens=4) for prompt in ("a", "bb")]
    assert module.generate(["a", [{"role": "user", "content": "bb"}]], max_new_tokens=4) == answers


def test_the_printed_lines_run_when_pasted_and_a_stale_adapter_is_named(base_folder, tmp_path, capfd, caplog):
    def stop(trainer, *_):
        if trainer.global_step == 3:
            signal.raise_signal(signal.SIGINT)

    def paste(start):
        printed = "".join(capfd.readouterr()) + caplog.text
        return eval(re.findall(re.escape(start) + ".*", printed)[-1])

    lightning_lora.fit(base_folder, ROWS, out=tmp_path, trainer=CPU | {"max_steps": 2}, **SETTINGS)
    longer = {"max_steps": 6, "callbacks": [LambdaCallback(on_train_batch_end=stop)]}
    with pytest.raises(KeyboardInterrupt):
        lightning_lora.fit(out=tmp_path, resume=True, trainer=longer)
    lightning_lora.load(tmp_path).generate("Hi", max_new_tokens=1)
    assert "has not finished. This is its adapter of step 2" in caplog.text
    assert paste("lightning_lora.fit(").summary()["steps"] == 6
    assert "exact_match" in str(paste("lightning_lora.load("))


def test_usual_mistakes_are_named_and_no_evaluation_replaces_another(base_folder, tmp_path):
    frame = pd.DataFrame(ROWS)
    with pytest.raises(UserError, match="the model first"):
        lightning_lora.fit(frame, base_folder, out=tmp_path / "run")
    with pytest.raises(UserError, match="train holds single values"):
        lightning_lora.fit(base_folder, frame["question"], out=tmp_path / "run")
    run = lightning_lora.fit(base_folder, frame[:30], out=tmp_path / "run", trainer=CPU | {"max_steps": 1}, **SETTINGS)
    with pytest.raises(UserError, match="Did you mean max_new_tokens"):
        run.generate("Hi", max_tokens=2)
    with pytest.raises(UserError, match='format="gguf"'):
        run.export(tmp_path / "model.gguf")
    parts = frame[30:32], frame[32:35], frame[30:32]
    files = [run.evaluate(data=rows, max_new_tokens=2)["answers"] for rows in parts]
    assert [len(Path(file).read_text().splitlines()) for file in files] == [2, 3, 2] and files[0] == files[2]


def test_spawned_processes_are_refused_before_training(base_folder, chats_file, tmp_path):
    with pytest.raises(UserError, match="spawned or forked"):
        lightning_lora.fit(base_folder, chats_file, out=tmp_path, trainer={"strategy": "ddp_spawn", "devices": 2})
