"""What people do with any LightningModule: tune it, give it several loaders, test it, and predict with it."""

import peft
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from peft.optimizers import create_loraplus_optimizer
from torch.utils.data import DataLoader

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora.callbacks import AdapterExport, WarmupCosine
from lightning_lora.errors import UserError
from tests import exports, judge, runs, tiny

ROWS = tiny.rows()


class Rates(runs.Watch):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.rates.append([group["lr"] for group in optimizer.param_groups])
        if len(self.rates) == 3:
            module.set_learning_rate(0.004)


@pytest.mark.parametrize("ratio", [1, 4])
def test_fit_after_lr_find_is_a_fresh_fit_at_the_suggested_rate(ratio, base_folder, chats_file, tmp_path):
    def build(**options):
        torch.manual_seed(0)
        module = LoRAModule(base_folder, dtype="float32", lora_plus_ratio=ratio, **options)
        trainer = runs.trainer(watch := runs.Watch(), WarmupCosine(1), max_steps=3, default_root_dir=tmp_path)
        return module, InstructionDataModule(chats_file, batch_size=2, val_fraction=0), trainer, watch

    module, data, trainer, watch = build()
    rate = Tuner(trainer).lr_find(module, data, min_lr=1e-5, max_lr=0.1, num_training=14).suggestion()
    assert module.learning_rate == rate != 2e-4
    trainer.fit(module, data)
    fresh, data, trainer, expected = build(lr=rate)
    trainer.fit(fresh, data)
    assert watch.rates[-3:] == pytest.approx(expected.rates)
    torch.testing.assert_close(runs.weights(module), runs.weights(fresh))
    assert module.tokens_trained == fresh.tokens_trained


def test_lora_plus_steps_as_pefts_optimizer_does():
    module = LoRAModule(tiny.model(), lr=1e-3, lora_plus_ratio=8)
    judge.stir(module.model)
    twin = judge.peft_twin(tiny.model(), module.model)
    optimizer = create_loraplus_optimizer(twin, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=8, weight_decay=0.0)
    for _ in range(2):
        optimizer.zero_grad()
        judge.mean_loss(twin, ROWS).backward()
        optimizer.step()
    runs.trainer(max_steps=2).fit(module, runs.loader(*[tiny.padded(ROWS)] * 2))
    judge.assert_same(judge.adapter_parameters(module.model), judge.adapter_parameters(twin), 1e-3)


def test_the_schedule_and_a_new_rate_keep_the_groups_ratio():
    module, watch = LoRAModule(tiny.model(), lr=1e-3, lora_plus_ratio=8), Rates()
    runs.trainer(watch, WarmupCosine(1, min_lr=1e-4, decay_steps=5)).fit(module, runs.loader(*[tiny.padded(ROWS)] * 6))
    assert [b for _, b in watch.rates] == pytest.approx([8 * a for a, _ in watch.rates])
    assert [watch.rates[step][0] for step in (1, 3, 5)] == pytest.approx([1e-3, (0.004 + 1e-4) / 2, 1e-4])


@pytest.mark.parametrize(("stage", "prefix"), [("validate", "val"), ("test", "test")])
@pytest.mark.parametrize("names", [("short", "long"), ("dataloader_idx_0", "dataloader_idx_1")])
def test_each_loader_is_logged_apart_and_all_together(stage, prefix, names):
    parts = {names[0]: ROWS[:1], names[1]: ROWS[1:]}
    loaders = {name: runs.loader(*(tiny.padded([row]) for row in rows)) for name, rows in parts.items()}
    trainer = runs.trainer()
    getattr(trainer, stage)(
        LoRAModule(tiny.model()), loaders if "short" in names else [*loaders.values()], verbose=False
    )
    for suffix, rows in {"": ROWS, **{f"/{name}": rows for name, rows in parts.items()}}.items():
        expected = judge.mean_loss(tiny.model(), rows).item()
        assert float(trainer.callback_metrics[f"{prefix}/loss{suffix}"]) == pytest.approx(expected, rel=1e-5)


def test_test_data_is_measured_as_validation_data_is_and_may_change_on_a_resume(base_folder, chats_file, tmp_path):
    held, module = tiny.write_chats(tmp_path / "held.jsonl", 5), LoRAModule(base_folder, dtype="float32")
    trainer, data = runs.trainer(max_steps=1), InstructionDataModule(chats_file, test=held, val_fraction=0.05)
    trainer.fit(module, data)
    trainer.save_checkpoint(tmp_path / "one.ckpt")
    (tested,) = trainer.test(module, data, verbose=False)
    (validated,) = runs.trainer().validate(module, InstructionDataModule(val=held), verbose=False)
    assert tested == {name.replace("val/", "test/"): value for name, value in validated.items()}
    assert data.describe()["test_examples"] == 5

    trainer = runs.trainer(max_steps=2)
    trainer.fit(
        LoRAModule(base_folder, dtype="float32"), InstructionDataModule(chats_file), ckpt_path=tmp_path / "one.ckpt"
    )
    assert trainer.global_step == 2
    with pytest.raises(UserError, match="no test data"):
        runs.trainer().test(module, InstructionDataModule(chats_file))


def test_predict_answers_prompts_in_any_usual_form_as_stock_peft_does():
    base, adapter, _ = exports.trained(steps=60)
    stock = peft.PeftModel.from_pretrained(exports.load(base), adapter)
    prompts = list(exports.CAPITALS)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    expected = [exports.stock_answer(stock, tiny.tokenizer(), chat, 12) for chat in chats]
    assert expected == list(exports.CAPITALS.values())

    module = LoRAModule(base, adapter=adapter, dtype="float32")
    module.generation_options = {"max_new_tokens": 12}
    assert runs.trainer().predict(module, prompts) == expected
    assert runs.trainer().predict(module, DataLoader(chats, batch_size=None)) == expected
    rows = [{"prompt": prompt, "completion": "?"} for prompt in prompts]
    loaders = [DataLoader(given, batch_size=2) for given in (prompts, chats, rows)]
    for data in (*loaders, DataLoader(chats, 2, collate_fn=list), InstructionDataModule(test=rows, batch_size=2)):
        assert runs.trainer().predict(module, data) == [expected[:2], expected[2:]]
    with pytest.raises(UserError, match="no prompt to answer"):
        runs.trainer().predict(module, InstructionDataModule(test=[{"text": "All of it is learned."}]))


@pytest.mark.parametrize(
    ("targets", "same_as"),
    [
        (["all-linear"], "all-linear"),
        ("[all-linear]", "all-linear"),
        ("q_proj,v_proj", "qv"),
        (["qv", "k_proj, o_proj"], "attention"),
        ("[attention,lm_head]", ["q_proj", "k_proj", "v_proj", "o_proj", "lm_head"]),
    ],
)
def test_targets_mix_presets_and_names(targets, same_as):
    found, expected = (LoRAModule(tiny.model(), targets=given).state_dict() for given in (targets, same_as))
    assert list(found) == list(expected)


@pytest.mark.parametrize(("monitor", "best"), [("val/accuracy", max), ("val/loss", min)])
def test_the_export_keeps_the_best_step_without_being_told_the_mode(monitor, best, base_folder, tmp_path):
    scores = {}

    class Record(runs.Watch):
        def on_validation_end(self, trainer, _):
            scores[trainer.global_step] = float(trainer.callback_metrics[monitor])

    rows, export = [{"prompt": "a", "completion": "bbbcc"}], AdapterExport(tmp_path, monitor=monitor)
    trainer = runs.trainer(export, Record(), max_epochs=4, num_sanity_val_steps=0)
    trainer.fit(LoRAModule(base_folder, lr=1e-2, dtype="float32"), InstructionDataModule(rows, val=rows))
    assert export.best_step == best(scores, key=scores.get) != 1
