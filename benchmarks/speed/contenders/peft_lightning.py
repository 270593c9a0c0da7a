"""A PEFT model in a LightningModule, as one would write it without this library.

The settings are `micro_batch`, `activation_checkpointing`, `torch_compile` and `cudnn_attention`.
"""

import sys

import peft
import torch
import transformers
from lightning import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from benchmarks.speed.contenders.stock import loading_options, lora_config
from benchmarks.speed.job import CLIP, LR, ROWS_A_STEP, Job, supervised
from benchmarks.speed.meter import Meter
from benchmarks.speed.padding import padded

_FP16_SCALE = 1024.0  # at the default 65,536 the first steps may be skipped, and the meter would miss them


class PeftModule(LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        base = transformers.AutoModelForCausalLM.from_pretrained(job.model, **loading_options(job))
        if job.settings.get("activation_checkpointing"):
            base.gradient_checkpointing_enable({"use_reentrant": False})
        self.model = peft.get_peft_model(base, lora_config(job)).train()
        if job.settings.get("torch_compile"):  # block by block, so that one compilation serves all
            for block in base.get_decoder().layers:
                block.compile(dynamic=True)
        self.job, self.meter = job, Meter(job)
        self.meter.model = self.model
        self.counts = [len(supervised(example["labels"])) for example in job.examples["train"]]

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        self.meter.saw(batch["labels"])
        step_count = sum(self.counts[self.global_step * ROWS_A_STEP :][:ROWS_A_STEP])
        share = self.model(**batch, use_cache=False, num_items_in_batch=step_count).loss
        return share * self.trainer.accumulate_grad_batches  # undoes Lightning's division

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        # For a fused optimizer, Lightning would not unscale fp16's gradients before they are clipped.
        optimizer = torch.optim.AdamW(trained, lr=LR, weight_decay=0.0, fused=self.job.dtype != "float16" or None)
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, self.job.warmup_steps, self.job.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's built-in clipping rejects a fused optimizer in mixed precision."""
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], CLIP)


def _precision(job: Job) -> MixedPrecision | None:
    if job.dtype == "float16":
        return MixedPrecision("16-mixed", job.device, torch.amp.GradScaler(job.device, init_scale=_FP16_SCALE))
    return MixedPrecision("bf16-mixed", job.device) if job.dtype == "bfloat16" else None


def train(job: Job) -> None:
    micro_batch = job.settings["micro_batch"]
    if "cudnn_attention" in job.settings:
        torch.backends.cuda.enable_cudnn_sdp(job.settings["cudnn_attention"])
    trainer = Trainer(
        accelerator=job.device,
        devices=1,
        plugins=_precision(job),
        max_steps=job.steps,
        accumulate_grad_batches=ROWS_A_STEP // micro_batch,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(PeftModule(job), DataLoader(job.examples["train"], micro_batch, collate_fn=padded))


if __name__ == "__main__":
    torch.manual_seed(0)
    train(Job.read(sys.argv[1]))
