"""Resuming with other batches, another dtype or another rate, and from damaged files."""

import shutil
import zipfile

import pytest
import torch
from lightning import Callback

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora._training.engine import engine_of
from lightning_lora.callbacks import AdapterExport, GracefulCheckpoint, WarmupCosine
from lightning_lora.errors import UserError
from tests import exports, judge, runs, tiny


class Rows(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.seen += [tuple(row.tolist()) for row in batch["input_ids"].split(batch["lengths"])]


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step >= self.step


@pytest.fixture
def fit(base_folder, chats_file, tmp_path):
    """27 rows. Each call goes on from the last."""

    def fit(*callbacks, stop=None, batch_size=4, kind=LoRAModule, model=(), saves="saves", **options):
        torch.manual_seed(0)
        last, watch, rows = tmp_path / saves / "last.ckpt", runs.Watch(), Rows()
        module = kind(**{"base": base_folder, "rank": 2, "targets": "qv", "dtype": "float32"} | dict(model))
        ours = [watch, rows, GracefulCheckpoint(last.parent), *([StopAt(stop)] if stop else [])]
        trainer = runs.trainer(*ours, *callbacks, **{"max_epochs": 2} | options)
        data = InstructionDataModule(chats_file, batch_size=batch_size, val_fraction=0, tokenizer=tiny.tokenizer())
        trainer.fit(module, data, ckpt_path=last if last.exists() else None)
        watch.rows, watch.module, watch.groups = rows.seen, module, trainer.optimizers[0].param_groups
        return watch

    return fit


def test_batches_may_change_again_and_again(fit):
    legs = [
        fit(stop=1),
        fit(stop=2, batch_size=16),
        fit(stop=3, batch_size=1, accumulate_grad_batches=3),
        fit(stop=5, batch_size=1, accumulate_grad_batches=3),
        fit(batch_size=5, accumulate_grad_batches=2),
    ]
    unbroken = fit(saves="other")
    assert [row for leg in legs for row in leg.rows] == unbroken.rows
    assert legs[-1].module.tokens_trained == unbroken.module.tokens_trained


def test_a_checkpoint_that_does_not_record_its_batches_is_understood(fit, tmp_path):
    first = fit(stop=5, accumulate_grad_batches=2)
    saved = torch.load(last := tmp_path / "saves/last.ckpt")
    for key in ("batching", "pace", "source", "config", "config_file", "hardware", "prompting"):
        del saved["lightning_lora"][key]
    saved["lightning_lora"]["format_version"] = 1
    torch.save(saved, last)
    rest = fit(WarmupCosine(0), batch_size=2)
    unbroken = fit(WarmupCosine(0), batch_size=2, saves="other")
    assert first.rows + rest.rows == unbroken.rows and engine_of(rest.module).pace.stretch == 14 / 4


@pytest.mark.parametrize("limit", [{}, {"max_steps": 7}])
def test_the_same_rows_a_step_in_other_batches_give_the_same_run(limit, fit):
    fit(WarmupCosine(2, decay_steps=7), stop=3, batch_size=6, **limit)
    resumed = fit(WarmupCosine(2, decay_steps=7), batch_size=2, accumulate_grad_batches=3, **limit)
    unbroken = fit(WarmupCosine(2, decay_steps=7), batch_size=6, saves="other", **limit)
    assert resumed.rates == unbroken.rates[3:]
    torch.testing.assert_close(runs.weights(resumed.module), runs.weights(unbroken.module), atol=1e-5, rtol=0)


def test_given_steps_of_the_schedule_keep_their_share_of_the_run(fit):
    fit(WarmupCosine(4, decay_steps=9), stop=2, batch_size=3)
    resumed = fit(WarmupCosine(4, decay_steps=9), batch_size=1)
    assert resumed.rates == pytest.approx(fit(WarmupCosine(12, decay_steps=27), batch_size=1, saves="other").rates[6:])


@pytest.mark.parametrize(
    ("options", "message"), [({"max_steps": 9}, "ends by max_steps"), ({"limit_train_batches": 5}, "limit_train")]
)
def test_other_batches_are_refused_where_they_would_change_the_rows(options, message, fit):
    fit(stop=2, **options)
    with pytest.raises(UserError, match=f"batch_size times devices was 4 and is now 3.*{message}"):
        fit(batch_size=3, **options)


def test_another_number_of_batches_in_a_users_loader_is_refused_in_mid_epoch(tmp_path):
    def fit(batches, **options):
        trainer = runs.trainer(GracefulCheckpoint(tmp_path), StopAt(2))
        trainer.fit(LoRAModule(tiny.model()), runs.loader(*[tiny.padded(tiny.rows())] * batches), **options)

    fit(4)
    with pytest.raises(UserError, match="batches in an epoch was 4 and is now 8"):
        fit(8, ckpt_path=tmp_path / "last.ckpt")


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_in_another_dtype_a_base_is_still_known_by_its_weights(quantize, fit, base_folder, tmp_path):
    here = shutil.copytree(base_folder, tmp_path / "here")
    fit(stop=1, model={"base": here, "quantize": quantize})
    moved = shutil.copytree(here, tmp_path / "moved")
    tiny.save_base(here, seed=1)
    with pytest.raises(UserError, match="base was"):
        fit(model={"base": here, "quantize": quantize, "dtype": "bfloat16"})
    assert fit(stop=2, model={"base": moved, "quantize": quantize, "dtype": "bfloat16"}).rows


def test_so_is_a_model_object_and_a_teacher(fit, tmp_path):
    teacher = tiny.save_base(tmp_path / "teacher", seed=2)
    fit(stop=1, model={"base": tiny.model(), "teacher": teacher})
    moved = shutil.copytree(teacher, tmp_path / "moved")
    tiny.save_base(teacher, seed=3)
    with pytest.raises(UserError, match="base was"):
        fit(model={"base": tiny.model(seed=1), "teacher": moved, "dtype": "bfloat16"})
    with pytest.raises(UserError, match="teacher was"):
        fit(model={"base": tiny.model(), "teacher": teacher, "dtype": "bfloat16"})
    assert fit(stop=2, model={"base": tiny.model().bfloat16(), "teacher": moved, "dtype": "bfloat16"}).rows


def test_a_changed_config_is_refused_by_its_key_unless_it_changes_no_result(fit, base_folder, tmp_path):
    base = shutil.copytree(base_folder, tmp_path / "base")
    fit(stop=1, model={"base": base})
    exports.edit_json(base / "config.json", use_cache=False, transformers_version="9")
    fit(stop=2, model={"base": base})
    exports.edit_json(base / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    with pytest.raises(UserError, match=r"rope_theta in the base's config was 10000\.0 and is now 500000\.0"):
        fit(model={"base": base})


class LoRAPlus(LoRAModule):
    def configure_optimizers(self):
        a, b = ([p for name, p in self.named_parameters() if part in name] for part in ("lora_A", "lora_B"))
        decay = self.hparams["weight_decay"]
        groups = [{"params": b, "lr": 16 * self.learning_rate, "weight_decay": 0}, {"params": a, "weight_decay": decay}]
        return torch.optim.AdamW(groups, lr=self.learning_rate)


def test_parameter_groups_keep_their_own_rates_and_decay(fit):
    fit(stop=2, kind=LoRAPlus)
    resumed = fit(stop=4, kind=LoRAPlus)
    assert [group["lr"] for group in resumed.groups] == [3.2e-3, 2e-4]
    judge.assert_identical(runs.weights(resumed.module), runs.weights(fit(stop=4, kind=LoRAPlus, saves="other").module))
    changed = fit(stop=5, kind=LoRAPlus, model={"lr": 1e-4, "weight_decay": 0.1})
    assert [(group["lr"], group["weight_decay"]) for group in changed.groups] == [(1.6e-3, 0), (1e-4, 0.1)]
    changed.module.set_learning_rate(1e-3)
    assert [group["lr"] for group in changed.groups] == pytest.approx([1.6e-2, 1e-3])


def flip(file, position):
    content = bytearray(file.read_bytes())
    content[position] ^= 1
    file.write_bytes(content)


def test_one_changed_bit_in_a_checkpoints_tensor_is_found(fit, tmp_path):
    fit(stop=1)
    with zipfile.ZipFile(last := tmp_path / "saves/last.ckpt") as archive:
        tensor = archive.read(next(name for name in archive.namelist() if name.endswith("data/0")))
    flip(last, last.read_bytes().index(tensor))
    for load in (fit, lambda: LoRAModule.load_from_checkpoint(last)):
        with pytest.raises(UserError, match=r"last\.ckpt is damaged"):
            load()


@pytest.mark.parametrize("name", ["tokens.bin", "index.bin", "report.json"])
def test_a_token_cache_that_was_damaged_in_place_is_built_again(name, fit, tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_LORA_CACHE", str(tmp_path / "cache"))
    fit(stop=1)
    (file,) = (tmp_path / "cache").glob(f"*/{name}")
    whole = file.read_bytes()
    flip(file, 9)
    assert fit(stop=2).rows and file.read_bytes() == whole


def test_a_best_adapter_that_is_gone_is_replaced_and_the_run_says_so(fit, tmp_path, caplog):
    def export():
        return AdapterExport(tmp_path / "adapter", monitor="train/loss")

    fit(export())
    shutil.rmtree(tmp_path / "adapter")
    fit(again := export())
    assert (tmp_path / "adapter/adapter_model.safetensors").exists() and again.best_step is None
    assert "does not hold the best adapter" in caplog.text
