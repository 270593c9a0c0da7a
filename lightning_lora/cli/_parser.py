"""The list of commands, and the short help of those that take a run's flags.

LightningCLI takes seconds to import, so a test keeps the help in step.
"""

import argparse
import os
import re
from typing import NoReturn

from lightning_lora._system.types import Json
from lightning_lora.cli._mistakes import unknown_flag
from lightning_lora.errors import UserError

COMMANDS = {
    "fit": "Train an adapter.",
    "sweep": "Train with several learning rates or other settings, and keep the best run.",
    "validate": "Measure the loss of a model or an adapter on some data.",
    "test": "Measure the loss of a model or an adapter on the test data.",
    "preview": "Show which tokens a model would learn from some data.",
    "plan": "Predict a run's memory, and the settings that make it fit.",
    "inspect": "Describe a model or an adapter from its safetensors headers.",
    "evaluate": "Score a tuned model's answers to held-out prompts, beside its base's.",
    "audit": "List the training rows that are most likely wrong.",
    "generate": "Answer prompts with an adapter or a model. With no prompt, chat.",
    "export": "Write a run or a checkpoint as a PEFT folder, or as GGUF for llama.cpp and Ollama.",
    "merge": "Merge an adapter into its base, as a plain transformers model.",
    "verify": "Check an export with stock libraries, or a GGUF file with llama.cpp. Exits with 1 on a mismatch.",
    "report": "Write the HTML report of one run, or compare several.",
}

FLAGS = {
    "model.base": "A hub id or a folder; without it, the adapter's base",
    "model.adapter": "A trained adapter to load: a folder, a hub id or a .ckpt",
    "model.objective": "sft, dpo, ipo, simpo, orpo, kto or grpo (default: sft)",
    "model.rewards": "For grpo: a metric, or a function such as checks.score",
    "model.max_new_tokens": "For grpo: the most tokens in an answer (default: 512)",
    "model.quantize": "nf4 stores the base in 4 bits (QLoRA)",
    "model.dtype": "float32, bfloat16 or float16 (default: auto)",
    "model.rank": "The LoRA rank (default: 16)",
    "model.alpha": "Scales the adapter by alpha / rank (default: 32)",
    "model.targets": "attention, qv, experts or layer names (default: all-linear)",
    "model.lr": "The peak learning rate; without it, chosen for the model",
    "model.activation_checkpointing": "true saves memory and costs time (default: auto)",
    "data.train": "Training data: a file, folder, glob or hub data set",
    "data.val": "Validation data; without it, training rows are held out",
    "data.test": "Test data: a file, folder, glob or hub data set",
    "data.max_rows": "Use only a random sample of this many rows",
    "data.columns": 'Which columns to read, as in "{prompt: q, response: a}"',
    "data.system": "A system prompt for the rows that have none",
    "data.train_on": "Turns to learn: assistant, last or all (default: assistant)",
    "data.chat_template": "A Jinja file, plain or chatml, in place of the model's",
    "data.batch_size": "Examples in a batch, on each device (default: 8)",
    "data.max_length": "Truncate examples to this many tokens, or else keep them whole",
    "task.metrics": "Task metrics by name or import path. Default: chosen from the references",
    "task.data": "A file of rows to score. Default: the validation data",
    "out": "The folder for fit's adapter and records (required)",
    "resume": "Resume the run in --out, or start it if there is none",
    "ckpt_path": "Load this checkpoint; settings still come from the flags",
    "trainer.max_epochs": "Epochs to train; without it or max_steps, chosen for the data",
    "trainer.max_steps": "Stop after this many optimizer steps",
    "trainer.accumulate_grad_batches": "Batches in an optimizer step (default: 1)",
    "trainer.devices": "How many devices to use (default: auto)",
    "grid": "Values to try, as in model.rank=8,16; without it, five rates",
    "memory_gb": "Plan for this much memory, not what is free now",
    "examples": "How many examples to show (default: 3)",
    "lr_scheduler_interval": "When --lr_scheduler steps: step or epoch. Default: epoch",
    "json": "Print JSON",
    "config": "A YAML file of settings; flags after it override it",
    "print_config": "Print every setting as YAML, and exit",
    "help-all": "List every flag",
}

# The commands that take a run's flags, and those that each adds.
OWN_FLAGS = {
    "fit": ("resume",),
    "sweep": ("resume", "grid"),
    "validate": ("json",),
    "test": ("json",),
    "preview": ("json", "examples"),
    "plan": ("json", "memory_gb"),
}

# For each command: the rest of its example, and its usual flags.
SHORT_HELP = {
    "fit": (
        "--model.quantize nf4 --data.train chats.jsonl --out runs/mine",
        """model.objective model.quantize model.dtype model.rank model.alpha model.targets model.lr
        model.activation_checkpointing model.adapter
        data.train data.val data.columns data.batch_size data.max_length out resume
        trainer.max_epochs trainer.max_steps trainer.accumulate_grad_batches trainer.devices""",
    ),
    "sweep": (
        "--data.train chats.jsonl --out runs/mine --grid model.lr=5e-4,1e-3 model.rank=8,16",
        "model.quantize model.dtype model.lr data.train data.val data.columns out grid resume trainer.max_epochs",
    ),
    "validate": (
        "--model.adapter runs/mine --data.val val.jsonl",
        "model.adapter model.quantize model.dtype data.val data.train data.columns data.batch_size ckpt_path json",
    ),
    "test": (
        "--model.adapter runs/mine --data.test test.jsonl",
        "model.adapter model.quantize model.dtype data.test data.columns data.batch_size ckpt_path json",
    ),
    "preview": (
        "--data.train chats.jsonl --examples 5",
        """model.objective data.train data.columns data.system data.train_on data.chat_template data.max_length
        examples json""",
    ),
    "plan": (
        "--data.train chats.jsonl --memory_gb 16",
        "model.quantize model.dtype model.activation_checkpointing data.train data.max_length memory_gb json",
    ),
}


def short_help(command: str) -> str:
    example, flags = SHORT_HELP[command]
    names = ["model.base", *flags.split(), "config", "print_config", "help-all"]
    rows = "\n".join(f"  --{name:<33}{FLAGS[name]}" for name in names)
    start = f"lightning-lora {command} --model.base"
    goes_on = "^" if os.name == "nt" else "\\"
    return (
        f"usage: {start} MODEL [--FLAG VALUE ...]\n\n{COMMANDS[command]} For example:\n\n"
        f"  {start} HuggingFaceTB/SmolLM2-135M-Instruct {goes_on}\n    {example}\n\nThe usual flags:\n{rows}"
    )


class Parser(argparse.ArgumentParser):
    """Reports a mistake without the usage text."""

    def parse_options(self, args: list[str]) -> tuple[Json, bool]:
        """The command's arguments, and whether to print JSON."""
        parsed, unknown = self.parse_known_args(args)
        if flags := [word.partition("=")[0].removeprefix("--") for word in unknown if word.startswith("--")]:
            self.error(unknown_flag(flags[0], self.flag_names()))
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        options = vars(parsed)
        return options, options.pop("json", False)

    def flag_names(self) -> set[str]:
        return set(re.findall(r"--([\w.-]+)", self.format_usage()))

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{message.strip()}\nSee `{self.prog} --help`.")
