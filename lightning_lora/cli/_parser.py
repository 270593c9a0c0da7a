"""The commands' parsers and short help. LightningCLI takes seconds to import, so a test keeps the help in step."""

import argparse
import difflib
import os
import re
from typing import NoReturn

from lightning_lora._system.types import Json
from lightning_lora.cli._process import quiet_libraries
from lightning_lora.errors import UserError

COMMANDS = {
    "fit": "Train an adapter.",
    "validate": "Measure the loss of a model or an adapter on some data.",
    "test": "Measure the loss of a model or an adapter on the test data.",
    "preview": "Show which tokens a model would learn from some data.",
    "plan": "Predict a run's memory, and the settings that make it fit.",
    "inspect": "Describe a model or an adapter from its safetensors headers.",
    "evaluate": "Score a tuned model's answers to held-out prompts, beside its base's.",
    "generate": "Answer prompts with an adapter or a model. With no prompt, chat.",
    "export": "Write a run or a checkpoint as a PEFT folder, or as GGUF for llama.cpp and Ollama.",
    "merge": "Merge an adapter into its base, as a plain transformers model.",
    "verify": "Check an export with stock libraries, or a GGUF file with llama.cpp. Exits with 1 on a mismatch.",
    "report": "Write the HTML report of one run, or compare several.",
}

FLAGS = {
    "model.base": "A hub id or a folder; without it, the adapter's base",
    "model.adapter": "A trained adapter to load: a folder, a hub id or a .ckpt",
    "model.objective": "sft, dpo, ipo, simpo, orpo or kto (default: sft)",
    "model.quantize": "nf4 stores the base in 4 bits (QLoRA)",
    "model.dtype": "float32, bfloat16 or float16 (default: auto)",
    "model.rank": "The LoRA rank (default: 16)",
    "model.alpha": "Scales the adapter by alpha / rank (default: 32)",
    "model.targets": "attention, qv, experts or layer names (default: all-linear)",
    "model.lr": "The peak learning rate; without it, 0.0002 for sft",
    "model.activation_checkpointing": "true saves memory and costs time (default: auto)",
    "data.train": "Training data: a file, folder, glob or hub data set",
    "data.val": "Validation data; without it, training rows are held out",
    "data.test": "Test data: a file, folder, glob or hub data set",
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
    "trainer.max_epochs": "Epochs to train; one, unless this or max_steps is set",
    "trainer.max_steps": "Stop after this many optimizer steps",
    "trainer.accumulate_grad_batches": "Batches in an optimizer step (default: 1)",
    "trainer.devices": "How many devices to use (default: auto)",
    "memory_gb": "Plan for this much memory, not what is free now",
    "examples": "How many examples to show (default: 3)",
    "lr_scheduler_interval": "When --lr_scheduler steps: step or epoch. Default: epoch",
    "json": "Print JSON",
    "config": "A YAML file of settings; flags after it override it",
    "print_config": "Print every setting as YAML, and exit",
    "help-all": "List every flag",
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
_UNKNOWN_FLAG = re.compile(r"[Uu]nrecognized arguments: (--[\w.-]+)|(?:[Kk]ey|[Oo]ption) '([\w.]+)' is not")
_NO_TYPE_FITS = re.compile(
    r'Parser key "(?P<key>[\w.]+)":\s+Does not validate against any of the Union subtypes\s+'
    r"Subtypes: \[(?P<types>(?:(?:<class '\w+'>|typing\.Literal\['\w+'\])(?:, )?)+)\]\n"
    r"(?s:.*)Given value: (?P<value>.*)"
)
_TYPE_WORDS = {"bool": "true, false", "int": "a whole number", "float": "a number", "str": "text", "NoneType": "null"}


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


def _in_plain_words(message: str) -> str:
    """For a value that is none of several simple types, of which jsonargparse gives each one's Python name."""
    found = _NO_TYPE_FITS.fullmatch(message)
    names = re.findall(r"<class '(\w+)'>|Literal\['(\w+)'\]", found["types"]) if found else []
    if not found or not all(word or kind in _TYPE_WORDS for kind, word in names):
        return message
    *others, last = ", ".join(word or _TYPE_WORDS[kind] for kind, word in names).split(", ")
    return f"--{found['key']} takes {', '.join(others)} or {last}, not {found['value']}."


class Parser(argparse.ArgumentParser):
    """Reports a mistake with the closest flag, and without the usage text."""

    def parse_options(self, args: list[str]) -> tuple[Json, bool]:
        """The command's arguments, and whether to print JSON."""
        options = vars(self.parse_args(args))
        quiet_libraries()
        return options, options.pop("json")

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        lines = [_in_plain_words(message.strip())]
        unknown = _UNKNOWN_FLAG.search(message)
        if unknown and (similar := self._similar_flags(unknown[1] or f"--{unknown[2]}")):
            lines.append(f"Did you mean {' or '.join(similar)}?")
        raise UserError("\n".join([*lines, f"See `{self.prog} --help`."]))

    def _similar_flags(self, typed: str) -> list[str]:
        flags = sorted(set(re.findall(r"--[\w.]+", self.format_usage())))
        name = typed.removeprefix("--").rpartition(".")[2].replace("-", "_")
        in_another_section = [flag for flag in flags if flag.endswith(f".{name}")]
        return in_another_section or difflib.get_close_matches(typed, flags, n=1)


def command_parser(command: str, *, allow_abbrev: bool = False) -> Parser:
    return Parser(f"lightning-lora {command}", description=COMMANDS[command], allow_abbrev=allow_abbrev)


def export_parser(command: str, name: str, metavar: str, nargs: str | None = None) -> Parser:
    """With the flags that `evaluate`, `generate`, `export`, `merge` and `verify` share."""
    parser = command_parser(command)
    add = parser.add_argument
    takes_gguf = command in ("evaluate", "verify")
    files = "a .ckpt or .gguf file" if takes_gguf else "a .ckpt file"
    add(name, metavar=metavar, nargs=nargs, help=f"A folder, the --out of a fit, {files}, or a hub id.")
    if takes_gguf:
        add("--run", help="The run that a GGUF file was made from. Default: the `adapter` folder beside the file.")
    add("--base", help="The base model's folder or hub id, if not the one that the adapter names.")
    add("--revision", help=f"The branch, tag or commit of {metavar} on the hub.")
    add("--trust_remote_code", action="store_true", help="Let the model run its own Python code.")
    add("--json", action="store_true", help="Print JSON, and nothing else.")
    if command != "merge":
        add("--allow_pickle", action="store_true", help="Load a base that has only pytorch_model.bin.")
    return parser


def add_loading_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--quantize", default="auto", help="nf4 or none. Default: as trained.")
    add(
        "--dtype",
        default="auto",
        help="float32, bfloat16 or float16. Default: float32 if trained so, else the device's.",
    )
    add("--device", default="auto", help="cpu, mps, cuda or cuda:N. Default: the best one available.")
