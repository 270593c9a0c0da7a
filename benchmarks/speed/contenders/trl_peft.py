"""TRL's SFTTrainer with PEFT. A setting is `micro_batch`, or a field of SFTConfig."""

import sys
from typing import Any

import datasets
from trl import SFTConfig, SFTTrainer

from benchmarks.speed.contenders.stock import loading_options, lora_config
from benchmarks.speed.job import CLIP, LR, ROWS_A_STEP, Job
from benchmarks.speed.meter import Meter


def train(job: Job) -> None:
    settings = dict(job.settings)
    micro_batch = settings.pop("micro_batch", ROWS_A_STEP)
    arguments = {
        "model_init_kwargs": loading_options(job),
        "use_cpu": job.device == "cpu",
        "bf16": job.dtype == "bfloat16",
        "fp16": job.dtype == "float16",
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": ROWS_A_STEP // micro_batch,
        "train_sampling_strategy": "sequential",
        "max_length": None,
        "max_steps": job.steps,
        "learning_rate": LR,
        "lr_scheduler_type": "cosine",
        "warmup_steps": job.warmup_steps,
        "max_grad_norm": CLIP,
        "report_to": "none",
    }
    rows = datasets.Dataset.from_list(job.examples["train"])
    config = SFTConfig(job.scratch, **arguments | settings)
    trainer: Any = SFTTrainer(job.model, config, train_dataset=rows, peft_config=lora_config())
    meter = Meter(job)
    meter.model = trainer.model
    trainer.model.register_forward_pre_hook(
        lambda model, _, inputs: meter.saw(inputs["labels"]) if model.training else None, with_kwargs=True
    )
    trainer.train()


if __name__ == "__main__":
    train(Job.read(sys.argv[1]))
