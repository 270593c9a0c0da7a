"""Unsloth's model in TRL's SFTTrainer, which Unsloth patches. The settings are TRL's, and `compile`."""

import os
import sys
from importlib import import_module

from benchmarks.speed.job import ALPHA, RANK, UNSLOTH, Job


def train(job: Job) -> None:
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    os.environ["UNSLOTH_COMPILE_LOCATION"] = str(UNSLOTH / "compiled")  # and not the working directory
    if job.settings.pop("compile", False):
        os.environ["UNSLOTH_CPU_COMPILE"] = "1"
    sys.path.insert(0, str(UNSLOTH))
    fast = import_module("unsloth").FastLanguageModel  # before TRL and transformers

    import torch

    from benchmarks.speed.contenders import trl_peft

    longest = max(len(example["input_ids"]) for split in job.examples.values() for example in split)
    loading = {"dtype": getattr(torch, job.dtype), "load_in_4bit": job.nf4, "use_gradient_checkpointing": False}
    model, tokenizer = fast.from_pretrained(job.model, max_seq_length=job.settings["micro_batch"] * longest, **loading)
    model = fast.get_peft_model(model, r=RANK, lora_alpha=ALPHA, use_gradient_checkpointing=False)
    job.settings["activation_checkpointing"] = False
    trl_peft.train(job, model, tokenizer)


if __name__ == "__main__":
    train(Job.read(sys.argv[1]))
