"""Habits from other LightningModules that must not give a wrong result in silence."""

import pytest
from lightning import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch.utils.data import DataLoader

from lightning_lora import LoRAModule
from lightning_lora.callbacks import AdapterExport
from lightning_lora.errors import UserError
from tests import judge, runs, tiny

BATCHES = [tiny.padded(tiny.rows(seed=seed)) for seed in range(3)]


@pytest.mark.parametrize("monitor", [None, "val/loss"])
def test_the_export_holds_the_averaged_weights_that_were_validated(monitor, base_folder, tmp_path):
    trainer = runs.trainer(AdapterExport(tmp_path, monitor=monitor), EMAWeightAveraging(decay=0.5))
    trainer.fit(LoRAModule(base_folder, lr=0.01), runs.loader(*BATCHES), runs.loader(BATCHES[0]))
    (found,) = runs.trainer().validate(LoRAModule(base_folder, adapter=tmp_path), runs.loader(BATCHES[0]))
    assert found["val/loss"] == pytest.approx(float(trainer.callback_metrics["val/loss"]), abs=1e-5)


def test_hooks_at_the_end_of_a_validation_see_its_own_metrics():
    seen = []

    class Look(Callback):
        def on_validation_epoch_end(self, trainer, _):
            seen.append(float(trainer.callback_metrics["val/loss"]))

        on_validation_end = on_validation_epoch_end

    class Mine(LoRAModule):
        def on_validation_epoch_end(self):
            seen.append(float(self.trainer.callback_metrics["val/loss"]))

    runs.trainer(Look(), max_epochs=2).fit(Mine(tiny.model(), lr=0.01), runs.loader(*BATCHES), runs.loader(BATCHES[0]))
    assert seen[-6:] == [seen[-4]] * 3 + [seen[-1]] * 3 and seen[-4] != seen[-1]


@pytest.mark.parametrize("prompts", [[{"prompt": "Hi"}] * 2, [[{"role": "user", "content": "Hi"}]] * 2, "Hi"], ids=str)
def test_prompts_that_lightning_would_take_for_loaders_are_refused(prompts, base_folder):
    with pytest.raises(UserError, match="DataLoader"):
        runs.trainer().predict(LoRAModule(base_folder), prompts)


@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 2}, {"batch_size": 2, "collate_fn": list}])
def test_predict_gives_a_row_its_system_prompt(options, base_folder):
    module, rows = (
        LoRAModule(base_folder),
        [{"prompt": "Hi", "system": text} for text in ("Be brief, and say no more than one word.", "")],
    )
    module.generation_options = {"max_new_tokens": 8}
    judge.stir(module.model)
    expected = [module.generate("Hi", system=row["system"] or None, max_new_tokens=8) for row in rows]
    found = runs.trainer().predict(module, DataLoader(rows, **options))
    assert (found[0] if options["batch_size"] else found) == expected and expected[0] != expected[1]


def test_what_would_do_nothing_or_hide_a_metric_is_refused():
    class Mine(LoRAModule):
        def compute_loss(self, scores):
            return {"loss": -scores.log_probs, "perplexity": scores.log_probs}

    module = Mine(tiny.model())
    with module.adapter_disabled(), pytest.raises(UserError, match="Training is not possible"):
        runs.trainer().fit(module, runs.loader(*BATCHES))
    with pytest.raises(UserError, match="built-in metric"):
        runs.trainer().fit(module, runs.loader(*BATCHES))
    with pytest.raises(UserError, match="targets must be"):
        LoRAModule(tiny.model(), targets=None)
