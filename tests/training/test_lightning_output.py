import csv
import re
import warnings

import pytest
from lightning import Trainer
from lightning.pytorch.callbacks import ModelSummary, RichModelSummary
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.model_summary import get_human_readable_count

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora.callbacks import AdapterExport, WarmupCosine
from tests import judge, runs, tiny


@pytest.mark.parametrize("val_fraction", [0.1, 0])
def test_the_readmes_example_raises_no_warning(val_fraction, base_folder, chats_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        module = LoRAModule(base_folder, rank=16, quantize="nf4")
        data = InstructionDataModule(chats_file, val_fraction=val_fraction)
        Trainer(max_epochs=1, accelerator="cpu", callbacks=[WarmupCosine(), AdapterExport("adapter")]).fit(module, data)
    assert [str(warning.message) for warning in raised if "/lightning/" in warning.filename.replace("\\", "/")] == []


@pytest.mark.parametrize(("interval", "logged"), [(50, [2]), (3, [2]), (2, [1])])
def test_a_run_shorter_than_the_logging_interval_logs_its_last_step(interval, logged, tmp_path):
    logger, watch = CSVLogger(tmp_path), runs.Watch()
    trainer = runs.trainer(watch, logger=logger, log_every_n_steps=interval)
    trainer.fit(LoRAModule(tiny.model()), runs.loader(*[tiny.padded(tiny.rows())] * 3))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        found = {int(line["step"]): float(line["train/loss"]) for line in csv.DictReader(file)}
    assert found == {step: watch.series("train/loss")[step] for step in logged}


@pytest.mark.parametrize("kind", [ModelSummary, RichModelSummary])
def test_the_model_summary_counts_nf4_weights_as_peft_counts_the_unquantized_ones(kind, capsys, caplog):
    module = LoRAModule(tiny.model(), quantize="nf4")
    with caplog.at_level("INFO", "lightning.pytorch"):
        runs.trainer(kind(), enable_model_summary=True).fit(module, runs.loader(tiny.padded(tiny.rows())))
    total = get_human_readable_count(judge.peft_twin(tiny.model(), module.model).get_nb_trainable_parameters()[1])
    printed = "".join(capsys.readouterr()) + caplog.text
    assert re.search(rf"LlamaForCausalLM\W+{total}", printed)
    assert re.search(rf"{total} +Total params|Total params: {total}", printed)
