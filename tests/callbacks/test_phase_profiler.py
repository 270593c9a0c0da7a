import json
import pickle
from itertools import pairwise

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.profilers import SimpleProfiler
from torch.utils.data import DataLoader

from lightning_lora import LoRAModule
from lightning_lora._profiling import timeline
from lightning_lora.callbacks import PhaseProfiler
from tests import runs, tiny, toy


class Clock:
    """Stands still, unless something is made slow."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def spend(self, seconds):
        self.now += seconds

    def slow(self, module, forward, backward=0.0):
        def hook(_, __, output):
            self.spend(forward)
            if output.requires_grad:
                output.register_hook(lambda _: self.spend(backward))

        module.register_forward_hook(hook)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("passes", [1, 4])
@pytest.mark.parametrize("slow", [0, 2])
def test_it_blames_a_slowed_layer_and_a_slowed_loader(slow, passes, checkpointing):
    clock = Clock()
    tokens = 1000 if passes == 1 else 1
    module = LoRAModule(
        tiny.model(num_hidden_layers=4), activation_checkpointing=checkpointing, micro_batch_tokens=tokens
    )
    for index, block in enumerate(module.model.model.layers):
        clock.slow(block.mlp.up_proj, *((0.010, 0.020) if index == slow else (0.001, 0.002)))
    loader = DataLoader([tiny.padded(tiny.rows())] * 4, batch_size=None, collate_fn=lambda b: clock.spend(0.5) or b)
    profiler = PhaseProfiler(clock=clock)
    before = []
    runs.trainer(runs.at_train_start(lambda: before.append(clock.now % 0.5)), profiler, accumulate_grad_batches=2).fit(
        module, loader
    )

    report, times = profiler.report(), 2 * passes
    name = f"model.model.layers.{slow}"
    assert (report["steps"], report["tokens"], report["slow_layers"]) == (2, 4 * 73, [name])
    assert report["layers"][name]["forward"]["mean_ms"] == pytest.approx(10 * times)
    assert report["layers"][name]["backward"]["mean_ms"] == pytest.approx((20 + 10 * checkpointing) * times)
    means = {phase: found["mean_ms"] for phase, found in report["phases"].items() if found["mean_ms"]}
    expected = {"data_wait": 1000, "forward": 13 * times, "backward": (26 + 13 * checkpointing) * times}
    assert means == pytest.approx(expected)
    assert report["accounted"] == 1
    assert report["tokens_per_second"] == pytest.approx(4 * 73 / (clock.now - before[0]))


def test_validation_checkpoints_and_own_code_are_phases_apart(tmp_path, capsys):
    clock = Clock()
    profiler = PhaseProfiler(tmp_path, report_interval=2, clock=clock)

    class Work(Callback):
        def on_validation_batch_end(self, *_):
            clock.spend(3)

        def on_save_checkpoint(self, *_):
            clock.spend(5)

        def on_train_batch_start(self, trainer, *_):
            with profiler.phase("mine"):
                clock.spend(1 + trainer.global_step)

    batch, stock = tiny.padded(tiny.rows()), SimpleProfiler()
    trainer = runs.trainer(
        profiler, Work(), ModelCheckpoint(tmp_path), enable_checkpointing=True, val_check_interval=2, profiler=stock
    )
    trainer.fit(LoRAModule(tiny.model()), runs.loader(*[batch] * 4), runs.loader(batch))

    report = json.loads((tmp_path / "profile.json").read_text())
    totals = {name: phase["total_seconds"] for name, phase in report["phases"].items() if phase["total_seconds"]}
    assert totals == {"validation": 6, "checkpoint": 10, "mine": 10}
    assert [report["phases"]["mine"][key] for key in ("p50_ms", "p95_ms", "share")] == pytest.approx(
        [2500, 3850, 10 / 26]
    )
    assert capsys.readouterr().out.count("Profile of") == 2
    assert trainer.profiler is stock and len(stock.recorded_durations["run_training_batch"]) == 4
    spans = [
        e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X" and e["tid"] == 1
    ]
    assert sum(span["dur"] for span in spans) == 26e6
    assert all(a["ts"] + a["dur"] == b["ts"] for a, b in pairwise(spans))


def test_every_phase_of_a_step_is_seen_after_enable_profiler():
    module = LoRAModule(tiny.model())
    profiler = module.enable_profiler(report_interval=0)
    runs.trainer().fit(module, runs.loader(*[tiny.padded(tiny.rows())] * 3))
    phases = profiler.report()["phases"]
    seen = ("data_wait", "transfer", "forward", "loss", "backward", "unscale_clip", "optimizer")
    assert {name: phases[name]["count"] for name in seen} == dict.fromkeys(seen, 3)
    assert sum(phase["share"] for phase in phases.values()) == pytest.approx(1)
    assert not any(block._forward_hooks for block in module.model.model.layers)


def test_it_works_on_a_foreign_module():
    clock, module = Clock(), toy.Toy()
    module.net[1].register_forward_pre_hook(lambda *_: clock.spend(1))
    runs.trainer(profiler := PhaseProfiler(clock=clock)).fit(module, toy.batches(1.0, 1.0))
    assert profiler.report()["slow_layers"] == ["net.1"]


def test_its_memory_does_not_grow_with_the_run():
    line, sizes = timeline.Timeline(timeline.HostClock(lambda: 0.0)), []
    for _ in range(2):
        for _ in range(11_000):
            line.enter("forward")
            line.leave()
            line.flush(step_ends=True)
        line.clock = None
        sizes.append(len(pickle.dumps(line)))
        line.clock = timeline.HostClock(lambda: 0.0)
    assert sizes[1] < 1.01 * sizes[0]


def test_on_cuda_it_reads_events_late_and_waits_only_for_a_report(monkeypatch):
    gpu = {"recorded": 0, "passed": 0, "waits": 0}

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, _):
            self.index = gpu["recorded"] = gpu["recorded"] + 1

        def query(self):
            return self.index <= gpu["passed"]

        def synchronize(self):
            gpu.update(passed=gpu["recorded"], waits=gpu["waits"] + 1)

        def elapsed_time(self, later):
            assert later.query()
            return 1000.0 * (later.index - self.index)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    line = timeline.Timeline(timeline.CudaClock(torch.device("cuda")))
    for _ in range(3):
        gpu["passed"] = gpu["recorded"]
        line.enter("forward")
        line.switch_layer(("block", "forward"))
        line.leave()
        line.flush(step_ends=True)
    assert (line.steps.count, gpu["waits"]) == (2, 0)
    line.flush(wait=True)
    assert (line.steps.count, line.durations["forward"].total, line.durations["block", "forward"].total) == (3, 6, 3)
