"""The short help. It is plain text, since the real parser takes seconds to import.

tests/cli/test_help.py checks its flags, defaults and examples against that parser.
"""

COMMANDS = {
    "fit": "Train an adapter.",
    "validate": "Measure the loss of a model or an adapter on some data.",
    "preview": "Show which tokens a model would learn from some data.",
    "plan": "Predict a run's memory, and the settings that make it fit.",
    "inspect": "Describe a model or an adapter from its safetensors headers.",
    "generate": "Get answers from an adapter or a model.",
    "merge": "Merge an adapter into its base model.",
    "verify": "Check an export with stock transformers and PEFT.",
    "report": "Write the HTML report of one run, or compare several.",
}

# Each flag's meaning, and its default.
_FLAGS = {
    "model.base": "The base model: a hub id or a folder (required)",
    "model.adapter": "A trained adapter to load: a folder or a hub id",
    "model.quantize": "nf4 stores the base in 4 bits (QLoRA)",
    "model.dtype": "float32, bfloat16 or float16 (default: auto)",
    "model.rank": "The LoRA rank (default: 16)",
    "model.alpha": "Scales the adapter by alpha / rank (default: 32)",
    "model.targets": "attention, qv or a list of layers (default: all-linear)",
    "model.lr": "The peak learning rate (default: 0.0002)",
    "model.activation_checkpointing": "true saves memory and costs time (default: auto)",
    "model.micro_batch_tokens": "Splits a batch into passes of this size (default: auto)",
    "data.train": "Training data: a file, folder, glob or hub data set",
    "data.val": "Validation data; without it, training rows are held out",
    "data.columns": "Which columns to read, as in '{prompt: q, response: a}'",
    "data.train_on": "Turns to learn: assistant, last or all (default: assistant)",
    "data.chat_template": "A Jinja file, plain or chatml, in place of the model's",
    "data.on_bad_row": "skip lists a bad row and goes on (default: error)",
    "data.batch_size": "Examples in a batch, on each device (default: 8)",
    "data.max_length": "The most tokens in an example (default: 2048)",
    "out": "The folder for the adapter and the run's records (required)",
    "resume": "Resume the run in --out, or start it if there is none",
    "ckpt_path": "A checkpoint to load the adapter from",
    "trainer.max_epochs": "Epochs to train; one, unless this or max_steps is set",
    "trainer.max_steps": "Stop after this many optimizer steps",
    "trainer.accumulate_grad_batches": "Batches in an optimizer step (default: 1)",
    "trainer.devices": "How many devices to use (default: auto)",
    "memory_gb": "Plan for this much memory, not what is free now",
    "examples": "How many examples to show (default: 3)",
    "json": "Print JSON",
    "config": "A YAML file of settings; flags after it override it",
    "print_config": "Print every setting as YAML, and exit",
    "help-all": "List every flag",
}


def _screen(command: str, details: str, example: str, flags: str) -> str:
    names = ["model.base", *flags.split(), "config", "print_config", "help-all"]
    rows = "\n".join(f"  --{name:<33}{_FLAGS[name]}" for name in names)
    start = f"lightning-lora {command} --model.base"
    return (
        f"usage: {start} MODEL [--FLAG VALUE ...]\n\n{COMMANDS[command]}\n{details} For example:\n\n"
        f"  {start} HuggingFaceTB/SmolLM2-135M-Instruct \\\n    {example}\n\nThe usual flags:\n{rows}"
    )


SHORT_HELP = {
    "fit": _screen(
        "fit",
        "The adapter, checkpoints, metrics and a report go to --out.",
        "--model.quantize nf4 --data.train chats.jsonl --out runs/mine",
        """model.quantize model.dtype model.rank model.alpha model.targets model.lr
        model.activation_checkpointing model.adapter
        data.train data.val data.columns data.batch_size data.max_length out resume
        trainer.max_epochs trainer.max_steps trainer.accumulate_grad_batches trainer.devices""",
    ),
    "validate": _screen(
        "validate",
        "It takes the flags of fit, or a run's config.yaml.",
        "--model.adapter runs/mine/adapter --data.val test.jsonl",
        """model.adapter model.quantize model.dtype
        data.val data.columns data.batch_size data.max_length ckpt_path json""",
    ),
    "preview": _screen(
        "preview",
        "It takes the flags of fit, and loads no weights.",
        "--data.train chats.jsonl --examples 5",
        """data.train data.columns data.train_on data.chat_template data.max_length
        data.on_bad_row examples json""",
    ),
    "plan": _screen(
        "plan",
        "It takes the flags of fit, and loads no weights.",
        "--data.train chats.jsonl --memory_gb 16",
        """model.quantize model.dtype model.rank model.activation_checkpointing model.micro_batch_tokens
        data.train data.batch_size data.max_length trainer.devices memory_gb json""",
    ),
}
