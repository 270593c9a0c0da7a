import errno
import resource
import shutil
import signal
from contextlib import contextmanager

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora.callbacks import AdapterExport, GracefulCheckpoint, LossScaling, PhaseProfiler, WarmupCosine
from lightning_lora.errors import UserError
from tests import judge, runs, tiny


class SaveEverywhere(Callback):
    HOOKS = (
        "on_train_epoch_start",
        "on_train_batch_start",
        "on_train_batch_end",
        "on_validation_end",
        "on_train_epoch_end",
    )

    def __init__(self, folder):
        self.saved = []
        for hook in self.HOOKS:
            setattr(self, hook, lambda trainer, *_, hook=hook: self.save(trainer, folder / f"{len(self.saved)}-{hook}"))

    def save(self, trainer, path):
        trainer.save_checkpoint(path)
        self.saved.append(path)


class LoggerSteps(Callback):
    def __init__(self):
        self.offsets = set()

    def on_train_batch_start(self, trainer, *_):
        self.offsets.add(trainer.fit_loop.epoch_loop._batches_that_stepped - trainer.global_step)


@pytest.fixture
def fit(base_folder, chats_file):
    """Five batches an epoch."""

    def fit(*callbacks, ckpt_path=None, model=(), data=(), seed=0, **options):
        torch.manual_seed(seed)
        settings = {"base": base_folder, "rank": 2, "targets": "qv", "dropout": 0.1, "lr": 1e-2, "dtype": "float32"}
        module, watch = LoRAModule(**settings | dict(model)), runs.Watch()
        datamodule = InstructionDataModule(**{"train": chats_file, "batch_size": 5, "val_fraction": 0.15} | dict(data))
        ours = [WarmupCosine(2, decay_steps=6), LossScaling(4, growth_interval=2), watch]
        trainer = runs.trainer(*ours, *callbacks, **{"accumulate_grad_batches": 2, "max_epochs": 2} | options)
        trainer.fit(module, datamodule, ckpt_path=ckpt_path, weights_only=True)
        watch.module, watch.trainer = module, trainer
        watch.end = runs.weights(module), trainer.optimizers[0].state_dict()["state"], ours[1].state_dict()["scale"]
        return watch

    return fit


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"val_check_interval": 2, "max_steps": 5},
        {"val_check_interval": 3, "check_val_every_n_epoch": None, "max_steps": 6, "max_epochs": -1},
    ],
)
def test_a_checkpoint_from_any_hook_resumes_bit_for_bit(options, fit, tmp_path):
    saver = SaveEverywhere(tmp_path)
    unbroken = fit(saver, **options)
    for path in saver.saved[1:16]:
        resumed = fit(steps := LoggerSteps(), ckpt_path=path, seed=1, **options)
        judge.assert_identical(resumed.end, unbroken.end)
        done = torch.load(path)["global_step"]
        assert resumed.series("train/loss") == unbroken.series("train/loss")[done:], path
        assert set(resumed.validations) >= {found for found in unbroken.validations if found[0] > done}, path
        assert set(resumed.validations) <= set(unbroken.validations), path
        assert steps.offsets == {0}, path


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ({"quantize": "nf4", "micro_batch_tokens": 60, "activation_checkpointing": True}, {"num_workers": 2}),
        ({"dtype": "float16"}, {}),
        ({"optimizer": "adamw_8bit", "rank": 128}, {}),
    ],
)
def test_a_run_that_max_steps_stopped_mid_epoch_goes_on_bit_for_bit(model, data, fit, tmp_path):
    fit(GracefulCheckpoint(tmp_path), max_steps=4, model=model, data=data)
    resumed = fit(ckpt_path=tmp_path / "last.ckpt", seed=1, model=model, data=data)
    judge.assert_identical(resumed.end[0], fit(model=model, data=data).end[0])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(("hook", "step"), [("on_before_backward", 2), ("on_validation_batch_start", 3)])
def test_a_signal_finishes_the_window_saves_and_exits_with_its_status(number, hook, step, fit, tmp_path, caplog):
    sender, before = Callback(), signal.getsignal(number)
    sent = []
    setattr(
        sender,
        hook,
        lambda trainer, *_: trainer.global_step and not sent and (sent.append(1), signal.raise_signal(number)),
    )
    with pytest.raises(SystemExit) as stop:
        fit(GracefulCheckpoint(tmp_path), sender)
    assert stop.value.code == 128 + number
    assert f"ckpt_path='{tmp_path}/last.ckpt'" in caplog.text
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == step
    assert signal.getsignal(number) == before
    resumed, unbroken = fit(ckpt_path=tmp_path / "last.ckpt"), fit()
    judge.assert_identical(resumed.end, unbroken.end)
    assert resumed.validations == unbroken.validations


@pytest.mark.parametrize(("minutes", "expected"), [(0, [1, 2, 3, 3]), (60, [3])])
def test_the_timer_saves_at_the_ends_of_windows(minutes, expected, fit, tmp_path):
    saves, listener = [], Callback()
    listener.on_save_checkpoint = lambda trainer, *_: saves.append(trainer.global_step)
    fit(GracefulCheckpoint(tmp_path, every_minutes=minutes), listener, max_epochs=1, limit_val_batches=0)
    assert saves == expected


@pytest.fixture
def checkpoint(fit, tmp_path):
    fit(GracefulCheckpoint(tmp_path), max_steps=4, model={"quantize": "nf4"})
    return tmp_path / "last.ckpt"


def test_a_checkpoint_holds_adapters_and_plain_values_and_nothing_of_the_base(checkpoint):
    saved = torch.load(checkpoint, weights_only=True)
    assert len(saved["state_dict"]) == 8 and all(".lora_" in key for key in saved["state_dict"])
    assert saved["lightning_lora"]["format_version"] == 2
    assert 0 < saved["lightning_lora"]["best_val_loss"] < 7
    assert saved["callbacks"]["WarmupCosine"] == {"updates": 4}
    module = LoRAModule.load_from_checkpoint(checkpoint, weights_only=True)
    judge.assert_identical(dict(module.state_dict()), dict(saved["state_dict"]))
    assert (module.summary()["nf4"], module.summary()["rank"]) == (True, 2)


def test_a_checkpoint_cannot_grant_leave_to_run_code(fit, tmp_path):
    fit(GracefulCheckpoint(tmp_path), max_steps=1, model={"trust_remote_code": True})
    saved = torch.load(tmp_path / "last.ckpt")
    assert not saved["hyper_parameters"]["trust_remote_code"]
    saved["hyper_parameters"] |= {"trust_remote_code": True, "allow_pickle": True}
    torch.save(saved, tmp_path / "last.ckpt")
    loaded = LoRAModule.load_from_checkpoint(tmp_path / "last.ckpt")
    assert not loaded.hparams["trust_remote_code"] and not loaded.hparams["allow_pickle"]


def test_a_base_object_is_asked_for_again(fit, tmp_path):
    run = fit(GracefulCheckpoint(tmp_path), max_steps=1, model={"base": tiny.model(), "tokenizer": tiny.tokenizer()})
    with pytest.raises(UserError, match="base=model"):
        LoRAModule.load_from_checkpoint(tmp_path / "last.ckpt")
    judge.assert_identical(
        runs.weights(LoRAModule.load_from_checkpoint(tmp_path / "last.ckpt", base=tiny.model())), run.end[0]
    )


def test_a_checkpoint_outlives_the_adapter_that_it_started_from(fit, tmp_path):
    fit(AdapterExport(tmp_path / "start"), max_steps=2, model={"rank_pattern": {"1.self_attn.q_proj": 3}, "alpha": 7})
    model = {"adapter": tmp_path / "start", "rank": 16, "targets": "all-linear"}
    run = fit(GracefulCheckpoint(tmp_path), max_steps=2, model=model)
    shutil.rmtree(tmp_path / "start")
    loaded = LoRAModule.load_from_checkpoint(tmp_path / "last.ckpt").eval()
    assert judge.mean_loss(loaded, tiny.rows()) == judge.mean_loss(run.module.eval(), tiny.rows())


def test_resuming_with_something_else_names_what_changed(checkpoint, fit, base_folder, tmp_path):
    other = tiny.model()
    other.model.layers[1].mlp.up_proj.weight.data *= -1
    shutil.copytree(base_folder, tmp_path / "other")
    other.save_pretrained(tmp_path / "other")
    for model, data, message in [
        ({"base": tmp_path / "other"}, {}, "base was .* is now .*other"),
        ({"rank": 4}, {}, "rank was 2 and is now 4"),
        ({"alpha": 8}, {}, "alpha was 32 and is now 8"),
        ({"targets": ["q_proj"]}, {}, "targets was"),
        ({"rank_pattern": {"q_proj": 3}}, {}, "rank and alpha of model.layers.0.self_attn.q_proj"),
        ({"quantize": None}, {}, "quantize was 'nf4'"),
        ({"optimizer": "adamw_8bit"}, {}, "optimizer was 'adamw'"),
        ({}, {"train": tiny.write_chats(tmp_path / "more.jsonl", 28)}, "more.jsonl"),
        ({}, {"shuffle": False}, "shuffle was True and is now False"),
    ]:
        with pytest.raises(UserError, match=message):
            fit(ckpt_path=checkpoint, model={"quantize": "nf4"} | model, data=data)


def test_a_moved_base_resumes_and_a_new_learning_rate_applies(checkpoint, fit, base_folder, tmp_path, caplog):
    model = {"quantize": "nf4", "base": shutil.copytree(base_folder, tmp_path / "moved"), "lr": 1e-3}
    before = fit(ckpt_path=checkpoint, model={"quantize": "nf4"}).rates
    assert fit(ckpt_path=checkpoint, model=model).rates == pytest.approx([rate / 10 for rate in before])
    assert "goes on with lr 0.001" in caplog.text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved["state_dict"].popitem(), "lack .*lora_B"),
        (lambda saved: saved["lightning_lora"].update(format_version=99), "format version 99"),
        (lambda saved: saved.pop("lightning_lora"), "not written by a LoRAModule"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused(damage, message, checkpoint, fit):
    damage(saved := torch.load(checkpoint))
    torch.save(saved, checkpoint)
    with pytest.raises(UserError, match=message):
        fit(ckpt_path=checkpoint, model={"quantize": "nf4"})


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_leaves_the_previous_checkpoint_and_export_whole(fit, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    export = AdapterExport(tmp_path / "adapter")
    run = fit(export, max_steps=1)
    run.trainer.save_checkpoint(tmp_path / "last.ckpt")
    before = contents()
    judge.stir(run.module)
    for save in (
        lambda: run.trainer.save_checkpoint(tmp_path / "last.ckpt"),
        lambda: export._write(run.trainer, export.dirpath),
    ):
        with pytest.raises(OSError) as failure, full_disk():
            save()
        assert failure.value.errno == errno.EFBIG
        assert contents() == before


def test_it_all_works_beside_the_stock_callbacks_and_tensorboard(fit, tmp_path):
    def run(name, **options):
        stock = [EarlyStopping("val/loss", min_delta=9, patience=2), LearningRateMonitor("step")]
        stock.append(ModelCheckpoint(tmp_path / name, monitor="val/loss", save_top_k=-1, filename="{step}"))
        ours = [AdapterExport(tmp_path / "adapter", monitor="val/loss"), PhaseProfiler()]
        logger = TensorBoardLogger(tmp_path, name, version=0)
        return fit(*stock, *ours, logger=logger, log_every_n_steps=1, max_epochs=9, **options)

    unbroken = run("a")
    assert unbroken.trainer.global_step == 9
    events = EventAccumulator(str(tmp_path / "a/version_0")).Reload()
    for name in ("lr", "lr-AdamW"):
        assert list({event.step: event.value for event in events.Scalars(name)}.values()) == pytest.approx(
            unbroken.rates
        )
    logged = "train/loss val/loss val/perplexity val/accuracy grad_norm loss_scale skipped_steps tokens_per_second"
    assert set(events.Tags()["scalars"]) >= set(logged.split())
    judge.assert_identical(run("a", ckpt_path=tmp_path / "a/step=6.ckpt").end, unbroken.end)
