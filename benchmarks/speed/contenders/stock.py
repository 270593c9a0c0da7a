"""Settings shared by the contenders that use PEFT."""

import peft
import transformers

from benchmarks.speed.job import ALPHA, RANK, Job


def lora_config(job: Job | None = None) -> peft.LoraConfig:
    """For a mixture of experts, PEFT's all-linear would pick other layers and ranks than the other tools have."""
    targets = {"target_modules": job.linear_layers, "target_parameters": job.experts} if job and job.experts else {}
    return peft.LoraConfig(
        r=RANK, lora_alpha=ALPHA, task_type="CAUSAL_LM", **targets or {"target_modules": "all-linear"}
    )


def loading_options(job: Job) -> dict[str, object]:
    """Keyword arguments for `from_pretrained`."""
    device = "cuda:0" if job.device == "cuda" else job.device  # accelerate reads a quantized model's device index
    options: dict[str, object] = {"dtype": job.dtype, "device_map": {"": device}}
    if job.nf4:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=job.dtype,
        )
    return options
