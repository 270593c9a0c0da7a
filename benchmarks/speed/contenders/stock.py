"""What the contenders built on PEFT have in common."""

from typing import Any

import peft
import transformers

from benchmarks.speed.job import ALPHA, RANK, Job


def lora_config() -> peft.LoraConfig:
    return peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")


def loading_options(job: Job) -> dict[str, Any]:
    """For `from_pretrained`."""
    options: dict[str, Any] = {"dtype": job.dtype, "device_map": {"": job.device}}
    if job.nf4:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=job.dtype,
        )
    return options
