"""LitGPT's own LoRA recipe, on a checkpoint from `litgpt_convert`.

The settings are `micro_batch`, `torch_compile` and `cudnn_attention`.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from litgpt import lora
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import DataModule
from litgpt.finetune.lora import setup
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.speed.job import ALPHA, LR, RANK, ROWS_A_STEP, Example, Job
from benchmarks.speed.meter import Meter
from benchmarks.speed.padding import padded

_PRECISIONS = {"float32": "32-true", "bfloat16": "bf16-true", "float16": "16-true"}


class Tokenized(DataModule):
    def __init__(self, job: Job, meter: Meter) -> None:
        super().__init__()
        self.examples: dict[str, Any] = job.examples
        self.micro_batch, self.meter = job.settings["micro_batch"], meter

    def connect(self, *_: Any, **__: Any) -> None:
        """The rows are already tokenized."""

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.examples["train"], self.micro_batch, collate_fn=self._training_batch)

    def val_dataloader(self) -> DataLoader[Any]:
        """The recipe runs a sanity check on this before training, and sizes the model by the longest row."""
        longest: Any = [max(self.examples["val"], key=lambda example: len(example["input_ids"]))]
        return DataLoader(longest, collate_fn=padded)

    def _training_batch(self, examples: list[Example]) -> dict[str, Any]:
        batch = padded(examples)
        self.meter.saw(batch["labels"])
        lengths = batch["input_ids"].new_tensor([len(example["input_ids"]) for example in examples])
        return {**batch, "token_counts": {"raw": lengths, "raw_plus_prompt_template": lengths}}


def train(job: Job) -> None:
    meter, micro_batch = Meter(job), job.settings["micro_batch"]
    if "cudnn_attention" in job.settings:
        torch.backends.cuda.enable_cudnn_sdp(job.settings["cudnn_attention"])

    def find_model(module: nn.Module, _: Any) -> None:  # the recipe does not return its model
        if isinstance(module, lora.GPT):
            meter.model = module
            hook.remove()
            for block in module.transformer.h if job.settings.get("torch_compile") else ():
                block.compile(dynamic=True)

    hook = nn.modules.module.register_module_forward_pre_hook(find_model)
    setup(
        Path(job.model),
        out_dir=Path(job.scratch, "run"),
        precision=_PRECISIONS[job.dtype],
        quantize="bnb.nf4-dq" if job.nf4 else None,
        lora_r=RANK,
        lora_alpha=ALPHA,
        lora_dropout=0.0,
        **{f"lora_{target}": True for target in ("query", "key", "value", "projection", "mlp")},
        data=Tokenized(job, meter),
        train=TrainArgs(
            save_interval=None,
            log_interval=ROWS_A_STEP // micro_batch,
            global_batch_size=ROWS_A_STEP,
            micro_batch_size=micro_batch,
            lr_warmup_steps=job.warmup_steps,
            epochs=1,
            max_steps=job.steps,
        ),
        eval=EvalArgs(interval=job.steps + 1, max_new_tokens=1),
        optimizer={
            "class_path": "torch.optim.AdamW",
            "init_args": {"lr": LR, "weight_decay": 0.0} | ({} if job.nf4 else {"fused": True}),
        },
    )


if __name__ == "__main__":
    train(Job.read(sys.argv[1]))
