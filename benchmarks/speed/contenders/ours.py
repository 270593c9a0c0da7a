"""`lightning-lora fit`, as a user runs it. A setting is one of its flags."""

import json
import sys
from typing import Any

from lightning import Callback, LightningModule, Trainer

from benchmarks.speed.job import ALPHA, CLIP, LR, RANK, ROWS_A_STEP, Job
from benchmarks.speed.meter import Meter
from lightning_lora import cli


class Observer(Callback):
    def __init__(self, job_file: str) -> None:
        self._job_file = job_file

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._meter = Meter(Job.read(self._job_file))
        self._meter.model = pl_module

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._meter.saw(batch["labels"])


def train(job_file: str) -> None:
    job = Job.read(job_file)
    flags = {
        "out": f"{job.scratch}/run",
        "model.base": job.model,
        "model.rank": RANK,
        "model.alpha": ALPHA,
        "model.lr": LR,
        "model.dtype": job.dtype,
        "model.quantize": "nf4" if job.nf4 else None,
        "data.train": job.rows_file,
        "data.chat_template": job.chat_template,
        "data.batch_size": ROWS_A_STEP,
        "data.shuffle": False,
        "data.val_fraction": 0,
        "schedule.warmup_steps": job.warmup_steps,
        "schedule.min_lr": 0,
        "trainer.accelerator": job.device,
        "trainer.devices": 1,
        "trainer.max_steps": job.steps,
        "trainer.gradient_clip_val": CLIP,
        "trainer.callbacks+": {"class_path": f"{__spec__.name}.Observer", "init_args": {"job_file": job_file}},
        **job.settings,
    }
    cli.main(["fit", *(f"--{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in flags.items())])


if __name__ == "__main__":
    train(sys.argv[1])
