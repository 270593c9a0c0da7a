"""What lightning_lora/_system/lightning_internals.py and the profiler assume about Lightning.

A failure here means that Lightning has changed. Its message names the function to bring up to date.
"""

import signal
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from lightning import Callback, LightningDataModule
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.profilers import SimpleProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from torch.utils.data import DataLoader

from lightning_lora._profiling.timeline import PHASE_OF_ACTION
from lightning_lora._system import lightning_internals as internals
from lightning_lora._system.pace import Position
from tests import runs, toy

BATCHES = 4  # in an epoch


def changed(name):
    return f"Lightning no longer does what {name} assumes."


class Loader(DataLoader):
    def state_dict(self):
        return {"place": 7}

    def load_state_dict(self, state):
        self.loaded = state


class Data(LightningDataModule):
    def __init__(self):
        super().__init__()
        self.loader = Loader(list(toy.batches(*[1.0] * BATCHES)), batch_size=None)

    def train_dataloader(self):
        return self.loader

    def val_dataloader(self):
        return toy.batches(1.0)


class Model(toy.Toy):
    def training_step(self, batch, batch_idx):
        self.log("batch", float(batch_idx))
        return super().training_step(batch)

    def validation_step(self, batch):
        pass


class Lines(CSVLogger):
    def __init__(self, folder):
        super().__init__(folder)
        self.lines = []

    def log_metrics(self, metrics, step=None):
        self.lines.append((step, dict(metrics)))


class Subclass(SingleDeviceStrategy):
    def save_checkpoint(self, *args, **kwargs):
        self.has_saved = True
        super().save_checkpoint(*args, **kwargs)


class Events(Callback):
    def __init__(self):
        self.events = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.events.append((trainer.current_epoch, batch_idx))

    def on_validation_end(self, *_):
        self.events.append("validation")


class User(Events):
    """Uses the internals as the library does, and notes what it sees."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.logger, self.profiler = folder, Lines(folder), SimpleProfiler()
        self.seen = defaultdict(list)

    def setup(self, trainer, *_, **__):
        internals.run_first(trainer, self)
        internals.turn_off_scaler(trainer)
        internals.change_class(trainer.strategy, Subclass)

    def on_train_start(self, trainer, _):
        internals.set_profiler(trainer, self.profiler)
        internals.validate_every(trainer, 3)

    def on_before_backward(self, *_):
        self.seen["order"].append("first")

    def on_after_backward(self, _, module):
        self.seen["gradient"].append(module.net[0].weight.grad.abs().max().item())

    def on_train_batch_end(self, trainer, module, output, batch, batch_idx):
        self.seen["batches"].append(internals.batches_done(trainer))
        assert internals.batches_done_in_epoch(trainer) == batch_idx + 1, changed("batches_done_in_epoch")
        self.seen["validates"].append(internals.validates_after(trainer, batch_idx))
        self.seen["lines"].append(len(trainer.logger.lines))
        internals.log_step_now(trainer, [self.logger])
        trainer.save_checkpoint(self.folder / f"{trainer.global_step}.ckpt")


def make_trainer(*callbacks, **options):
    every_three = {"val_check_interval": 3, "check_val_every_n_epoch": None}
    return runs.trainer(*callbacks, max_epochs=2, num_sanity_val_steps=0, log_every_n_steps=1, **every_three | options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    class Earlier(Callback):
        def on_before_backward(self, *_):
            user.seen["order"].append("second")

    user, data = User(tmp_path_factory.mktemp("internals")), Data()
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
    trainer = make_trainer(Earlier(), user, val_check_interval=1, logger=Lines(user.folder), plugins=[plugin])
    trainer.fit(Model(), data)
    return SimpleNamespace(trainer=trainer, user=user, data=data, seen=user.seen)


def test_the_trainers_parts_can_be_read_and_replaced(run):
    assert internals.callbacks_of(run.trainer, Events) == [run.user], changed("callbacks_of")
    assert run.seen["order"][:2] == ["first", "second"], changed("run_first")
    trainers = [internals.trainer_of(module) for module in (run.trainer.lightning_module, toy.Toy())]
    assert trainers == [run.trainer, None], changed("trainer_of")
    assert internals.datamodule_of(run.trainer) is run.data, changed("datamodule_of")
    assert internals.profiler_of(run.trainer) is run.user.profiler, changed("profiler_of")
    assert getattr(run.trainer.strategy, "has_saved", False), changed("change_class")

    (twin := toy.Toy()).training_step(next(iter(toy.batches(1.0)))).backward()
    unscaled = twin.net[0].weight.grad.abs().max().item()
    assert run.seen["gradient"][0] == pytest.approx(unscaled, rel=0.05), changed("turn_off_scaler")


def test_the_profiler_is_told_of_each_action(run):
    actions = {name.rpartition(".")[2] for name in run.user.profiler.recorded_durations}
    assert not PHASE_OF_ACTION.keys() - actions, changed("set_profiler or PHASE_OF_ACTION")
    assert "[Callback]User.on_before_optimizer_step" in run.user.profiler.recorded_durations, changed("_phase_of")


def test_validation_and_logging_happen_when_expected(run):
    validations = [at for at, event in enumerate(run.user.events) if event == "validation"]
    assert validations == [3, 7], changed("validate_every")
    assert internals.log_interval(run.trainer) == 1, changed("log_interval")
    assert run.seen["batches"] == list(range(1, 9)), changed("batches_done")
    assert run.seen["validates"] == [done in (3, 6) for done in range(1, 9)], changed("validates_after")
    assert run.seen["lines"][0] == 0 and run.user.logger.lines == run.trainer.logger.lines, changed("log_step_now")


@pytest.mark.parametrize("step", [2, 3, 4, 6])
def test_a_run_resumes_from_the_loop_state_that_it_is_given(step, run, tmp_path):
    checkpoint = torch.load(run.user.folder / f"{step}.ckpt")
    loop = checkpoint["loops"]["fit_loop"]
    keys = {name: set(state) for name, state in loop.items()}
    (loader,) = internals.loader_states(checkpoint)
    assert loader == {"place": 7}, changed("loader_states")
    loader["place"] = 8

    trainer, data = make_trainer(events := Events(), logger=Lines(tmp_path)), Data()
    epoch, batch_idx = divmod(step - 1, BATCHES)
    position = Position(epoch, batch_idx + 1, step, epoch_done=step == BATCHES, validation_due=step % 3 == 0)
    internals.set_loop_state(checkpoint, trainer, position)
    assert {name: set(state) for name, state in loop.items()} == keys, changed("set_loop_state")
    torch.save(checkpoint, tmp_path / "changed.ckpt")
    trainer.fit(Model(), data, ckpt_path=tmp_path / "changed.ckpt")

    if step != BATCHES:  # a new epoch starts its loader afresh
        assert getattr(data.loader, "loaded", None) == {"place": 8}, changed("loader_states")
    rest = run.user.events[run.user.events.index((epoch, batch_idx)) + 1 :]
    assert events.events[:2] == rest[:2] and trainer.logger.lines[0][0] == step, changed("set_loop_state")


def test_ranks_and_overrides_are_recognised(run):
    class Clipping(toy.Toy):
        def configure_gradient_clipping(self, *_):
            pass

    clips = [internals.clips_gradients_itself(kind()) for kind in (toy.Toy, Clipping)]
    assert clips == [False, True], changed("clips_gradients_itself")

    launcher = _SubprocessScriptLauncher(LightningEnvironment(), num_processes=2, num_nodes=1)
    launching = SimpleNamespace(strategy=SimpleNamespace(launcher=launcher))
    assert getattr(launcher, "procs", None) == [], changed("started_other_ranks")
    launcher.procs.append("a process")
    assert internals.started_other_ranks(launching) and not internals.started_other_ranks(run.trainer)


def test_a_compiled_module_tells_how_it_was_compiled():
    graphs = []

    class Compiled(toy.Toy):
        def on_fit_start(self):
            internals.compiler_of(self)(lambda x: x.cos())(torch.ones(2))
            self.trainer.limit_train_batches = 0

    assert internals.compiler_of(toy.Toy()) is None, changed("compiler_of")
    compiled = torch.compile(Compiled(), backend=lambda graph, _: graphs.append(graph.code) or graph)
    runs.trainer().fit(compiled, toy.batches(1.0))
    assert any("cos" in code for code in graphs), changed("compiler_of")


@pytest.mark.parametrize("loaders", [1, 2])
def test_predictions_can_be_changed_before_they_are_returned(loaders):
    class Predicting(toy.Toy):
        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return "answer"

        def on_predict_epoch_end(self):
            assert internals.returns_predictions(self.trainer), changed("returns_predictions")
            internals.predictions_of(self.trainer)[-1].append("added")

    found = runs.trainer().predict(Predicting(), [toy.batches(1.0) for _ in range(loaders)])
    assert (found if loaders == 1 else found[-1]) == ["answer", "added"], changed("predictions_of")


def test_slurms_requeue_handler_and_its_checkpoint_are_recognised(tmp_path, monkeypatch):
    class Requeue(Callback):
        def on_train_start(self, *_):
            numbers = [n for n in signal.Signals if internals.is_requeue_handler(n, signal.getsignal(n))]
            assert numbers == [signal.SIGUSR1], changed("is_requeue_handler")
            signal.getsignal(signal.SIGUSR1)(signal.SIGUSR1, None)

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", lambda _: 0)  # scontrol
    runs.trainer(Requeue(), plugins=[SLURMEnvironment()], default_root_dir=tmp_path).fit(toy.Toy(), toy.batches(1.0))
    saved = list(tmp_path.iterdir())
    assert saved and internals.requeue_checkpoints(tmp_path) == saved, changed("requeue_checkpoints")
