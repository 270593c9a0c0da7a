"""A PEFT model in a LightningModule, as one would write it without this library. The setting is `micro_batch`."""

import sys
from typing import Any

import peft
import torch
import transformers
from lightning import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.speed.contenders.stock import loading_options, lora_config
from benchmarks.speed.job import CLIP, LR, ROWS_A_STEP, Job, supervised
from benchmarks.speed.meter import Meter
from benchmarks.speed.padding import padded


class PeftModule(LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        base = transformers.AutoModelForCausalLM.from_pretrained(job.model, **loading_options(job))
        self.model = peft.get_peft_model(base, lora_config()).train()
        self.job, self.meter = job, Meter(job)
        self.meter.model = self.model
        self.counts = [len(supervised(example["labels"])) for example in job.examples["train"]]

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        self.meter.saw(batch["labels"])
        step_count = sum(self.counts[self.global_step * ROWS_A_STEP :][:ROWS_A_STEP])
        share = self.model(**batch, use_cache=False, num_items_in_batch=step_count).loss
        return share * self.trainer.accumulate_grad_batches  # which Lightning divides by

    def configure_optimizers(self) -> Any:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        # Lightning refuses to clip for a fused optimizer in mixed precision.
        optimizer = torch.optim.AdamW(trained, lr=LR, weight_decay=0.0, fused=self.job.dtype == "float32" or None)
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, self.job.warmup_steps, self.job.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def train(job: Job) -> None:
    micro_batch = job.settings["micro_batch"]
    precisions: dict[str, Any] = {"float32": "32-true", "bfloat16": "bf16-mixed", "float16": "16-mixed"}
    trainer = Trainer(
        accelerator=job.device,
        devices=1,
        precision=precisions[job.dtype],
        max_steps=job.steps,
        accumulate_grad_batches=ROWS_A_STEP // micro_batch,
        gradient_clip_val=CLIP,
        logger=False,
        enable_checkpointing=False,
    )
    rows: Any = job.examples["train"]
    trainer.fit(PeftModule(job), DataLoader(rows, micro_batch, collate_fn=padded))


if __name__ == "__main__":
    torch.manual_seed(0)
    train(Job.read(sys.argv[1]))
