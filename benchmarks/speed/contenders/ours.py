"""`lightning-lora fit`, as a user runs it. Each setting is one of its flags.

With `through` set to `python`, it is a plain Trainer at the module's defaults instead, and the allocator is left alone.
With `decode`, the trained model's decoding is timed too.
"""

import json
import sys
import time
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import ClassVar

from lightning import Callback, Trainer
from torch import Tensor

from benchmarks.speed.job import ALPHA, CLIP, LR, RANK, ROWS_A_STEP, Job, Measurement
from benchmarks.speed.meter import Meter
from lightning_lora import InstructionDataModule, LoRAModule, cli
from lightning_lora._chat.prompter import Prompter
from lightning_lora._generation.complete import complete
from lightning_lora._generation.request import Sampling
from lightning_lora.callbacks import WarmupCosine

_DECODED_TOKENS = 64


class Observer(Callback):
    trained: ClassVar[list[LoRAModule]] = []

    def __init__(self, job_file: str) -> None:
        self._job_file = job_file

    def on_train_start(self, trainer: Trainer, pl_module: LoRAModule) -> None:
        self._meter = Meter(Job.read(self._job_file), ends_process=False)  # fit goes on to write its summary
        self._meter.model = pl_module
        self.trained.append(pl_module)
        self._meter.used = dict(pl_module.memory_settings)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LoRAModule, batch: Mapping[str, Tensor], batch_idx: int
    ) -> None:
        self._meter.saw(batch["labels"])


def flags(job: Job) -> list[str]:
    """The command-line flags, for both `fit` and `plan`."""
    values = {
        "out": f"{job.scratch}/run",
        "model.base": job.model,
        "model.objective": "dpo" if job.pairs else "sft",
        "model.rank": RANK,
        "model.alpha": ALPHA,
        "model.targets": "all-linear,experts" if job.experts else "all-linear",
        "model.train_tokens": None,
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
        "trainer.enable_checkpointing": False,
        **{key: value for key, value in job.settings.items() if key not in ("through", "decode")},
    }
    return [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items()]


def train_from_python(job: Job, job_file: str) -> None:
    targets = "all-linear,experts" if job.experts else "all-linear"
    adapter = {"rank": RANK, "alpha": ALPHA, "targets": targets, "train_tokens": None}
    adapter["objective"] = "dpo" if job.pairs else "sft"
    module = LoRAModule(job.model, lr=LR, dtype=job.dtype, quantize="nf4" if job.nf4 else None, **adapter)
    rows = {"batch_size": ROWS_A_STEP, "shuffle": False, "val_fraction": 0}
    trainer = Trainer(
        accelerator=job.device,
        devices=1,
        max_steps=job.steps,
        gradient_clip_val=CLIP,
        callbacks=[WarmupCosine(warmup_steps=job.warmup_steps, min_lr=0), Observer(job_file)],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(module, InstructionDataModule(job.rows_file, chat_template=job.chat_template, **rows))


def decoding_rate(job: Job, rows: int) -> float:
    """Of the trained model, with the prompts' own time."""
    module = import_module(__spec__.name).Observer.trained[-1]  # the command line has imported this file by that name
    prompts = [example["input_ids"][:64] for example in job.examples["train"][:rows]]
    answer = partial(complete, module.model, Prompter(module.tokenizer), prompts, copy_weights=False)
    answer(Sampling(4))
    began = time.perf_counter()
    tokens = sum(len(one.tokens) for one in answer(Sampling(_DECODED_TOKENS)))
    return tokens / (time.perf_counter() - began)


def train(job_file: str) -> None:
    job = Job.read(job_file)
    if job.settings.get("through") == "python":
        return train_from_python(job, job_file)
    observer = {"class_path": f"{__spec__.name}.Observer", "init_args": {"job_file": job_file}}
    cli.main(["fit", f"--trainer.callbacks+={json.dumps(observer)}", *flags(job)])
    if not job.result_file.exists():
        return
    summary = json.loads(Path(job.scratch, "run/summary.json").read_text())
    result: Measurement = json.loads(job.result_file.read_text())
    result["execution"] = summary["execution"]
    result["skipped_steps"] = summary["skipped_steps"]
    result["fit_peak_memory_bytes"] = summary["peak_memory_bytes"]
    if job.settings.get("decode"):
        result["decoded_tokens_per_second"] = {str(rows): decoding_rate(job, rows) for rows in (1, ROWS_A_STEP)}
    job.result_file.write_text(json.dumps(result))


if __name__ == "__main__":
    train(sys.argv[1])
