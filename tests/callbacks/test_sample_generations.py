import json

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora.callbacks import SampleGenerations
from lightning_lora.errors import UserError
from tests import judge, runs, tiny
from tests.exports import stock_answer

ROWS = [{"prompt": prompt, "completion": answer} for prompt, answer in [("A", "1"), ("A", "2"), ("Bee", "3")]]


def fit(base, *callbacks, **options):
    torch.manual_seed(0)
    module = LoRAModule(base, lr=1e-2, dropout=0.1, dtype="float32")
    trainer = runs.trainer(*callbacks, max_steps=3, val_check_interval=2, **options)
    trainer.fit(module, InstructionDataModule(ROWS, val=ROWS, batch_size=1))
    return module


def test_it_answers_before_at_each_validation_and_after_and_leaves_the_run_as_it_was(base_folder, tmp_path):
    class Texts(CSVLogger):
        def log_text(self, key, columns, data, step):
            logged.append((step, data))

    logged = []
    fit(base_folder, SampleGenerations(max_new_tokens=1), logger=Texts(tmp_path))
    assert not logged  # such a logger may be remote, and these are the user's rows
    callback = SampleGenerations(tmp_path, max_new_tokens=6, upload_rows=True)
    module = fit(base_folder, callback, logger=Texts(tmp_path))
    assert json.loads((tmp_path / "samples.json").read_text())["samples"] == callback.samples
    assert [(s["step"], s["reference"]) for s in callback.samples] == [(s, r) for s in (0, 2, 3) for r in "13"]
    assert callback.samples[1]["answer"] == stock_answer(
        tiny.model(), tiny.tokenizer(), [{"role": "user", "content": "Bee"}], 6
    )
    assert callback.samples[-1]["answer"] == module.generate("Bee", max_new_tokens=6)
    assert logged[-1] == (3, [[s["prompt"], s["answer"]] for s in callback.samples[-2:]])
    judge.assert_identical(runs.weights(module), runs.weights(fit(base_folder)))


def test_own_prompts_can_be_asked_only_before_and_after(base_folder):
    fit(base_folder, callback := SampleGenerations(prompts=["Hi"], max_new_tokens=2, each_validation=False))
    assert [(s["step"], s["prompt"]) for s in callback.samples] == [(0, "Hi"), (3, "Hi")]


def test_a_prompt_that_is_too_long_does_not_end_the_run(base_folder, caplog):
    module = fit(base_folder, SampleGenerations(prompts=["x" * 3000]))
    assert module.global_step == 3 and "No sample answers at step 0: The prompt has 3,003 tokens" in caplog.text


def test_mistakes_are_named():
    with pytest.raises(UserError, match="a list of texts"):
        SampleGenerations(prompts="Hi")
    with pytest.raises(UserError, match="needs prompts="):
        runs.trainer(SampleGenerations()).fit(LoRAModule(tiny.model()), runs.loader(tiny.padded(tiny.rows())))
