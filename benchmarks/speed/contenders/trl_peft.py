"""TRL's SFTTrainer, or for pairs its DPOTrainer, with PEFT.

Each setting is a field of its config, or one of `micro_batch`, `cudnn_attention` and `attention`. The last is a
transformers attention implementation, or `quickest`.
"""

import dataclasses
import sys

import datasets
import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from benchmarks.speed.contenders.attention import quickest_attention
from benchmarks.speed.contenders.stock import loading_options, lora_config
from benchmarks.speed.job import CLIP, LR, NO_LOSS, ROWS_A_STEP, Job, supervised
from benchmarks.speed.meter import Meter

_FIELDS = {field.name for field in dataclasses.fields(SFTConfig)}
# Its name depends on the release of transformers.
_CHECKPOINTING = "activation_checkpointing" if "activation_checkpointing" in _FIELDS else "gradient_checkpointing"


def train(job: Job, adapted: torch.nn.Module | None = None, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
    """`adapted` is a model that has its adapters already."""
    settings = dict(job.settings)
    micro_batch = settings.pop("micro_batch", ROWS_A_STEP)
    torch.backends.cuda.enable_cudnn_sdp(settings.pop("cudnn_attention", torch.backends.cuda.cudnn_sdp_enabled()))
    attention, passed_over = settings.pop("attention", "sdpa"), {}
    if attention == "quickest":
        attention, passed_over = quickest_attention(job.device, job.dtype)
    if "activation_checkpointing" in settings:
        settings[_CHECKPOINTING] = settings.pop("activation_checkpointing")
    loading = loading_options(job)
    if attention != "sdpa":  # leaving the default lets a model without SDPA fall back to eager
        loading["attn_implementation"] = attention
    arguments = {
        "model_init_kwargs": loading if adapted is None else None,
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
    if job.pairs:
        settings.pop("padding_free", None)  # DPOTrainer has no such path
        config = DPOConfig(job.scratch, **arguments | settings)
        trainer = DPOTrainer(job.model, args=config, train_dataset=_as_texts(job), peft_config=lora_config(job))
    else:
        rows, config = datasets.Dataset.from_list(job.examples["train"]), SFTConfig(job.scratch, **arguments | settings)
        model, lora = (job.model, lora_config(job)) if adapted is None else (adapted, None)
        trainer = SFTTrainer(model, args=config, train_dataset=rows, processing_class=tokenizer, peft_config=lora)
    meter = Meter(job)
    meter.model = trainer.model
    meter.used = _settings_in_force(trainer) | {"attention": attention, "attention_passed_over": passed_over}

    def watch(model: torch.nn.Module, _: object, inputs: dict[str, torch.Tensor]) -> None:
        if model.training and torch.is_grad_enabled():  # not the reference's pass
            meter.saw(inputs["labels"])

    trainer.model.register_forward_pre_hook(watch, with_kwargs=True)
    trainer.train()


def _as_texts(job: Job) -> datasets.Dataset:
    """DPOTrainer takes no tokens. An answer's text ends with its last token that has loss, which is the stop token."""
    tokenizer, examples = AutoTokenizer.from_pretrained(job.model), job.examples["train"]
    rows = []
    for pair in zip(examples[::2], examples[1::2], strict=True):
        start = next(index for index, label in enumerate(pair[0]["labels"]) if label != NO_LOSS)
        parts = pair[0]["input_ids"][:start], *(supervised(side["labels"]) for side in pair)
        rows.append(dict(zip(("prompt", "chosen", "rejected"), map(tokenizer.decode, parts), strict=True)))
    return datasets.Dataset.from_list(rows)


def _settings_in_force(trainer: SFTTrainer | DPOTrainer) -> dict[str, object]:
    """Read the settings back, because the trainer fills in some and changes others."""
    config = trainer.args
    return {
        "micro_batch": config.per_device_train_batch_size,
        "activation_checkpointing": getattr(config, _CHECKPOINTING),
        "padding_free": trainer.padding_free,
        "pad_to_multiple_of": config.pad_to_multiple_of,
        "use_liger_kernel": config.use_liger_kernel,
        "cudnn_attention": torch.backends.cuda.cudnn_sdp_enabled(),
    }


if __name__ == "__main__":
    train(Job.read(sys.argv[1]))
