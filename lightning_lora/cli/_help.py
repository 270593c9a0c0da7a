"""The short help. The real parser takes seconds to import, so a test keeps the two in step."""

COMMANDS = {
    "fit": "Train an adapter.",
    "validate": "Measure the loss of a model or an adapter on some data.",
    "preview": "Show which tokens a model would learn from some data.",
    "plan": "Predict a run's memory, and the settings that make it fit.",
    "inspect": "Describe a model or an adapter from its safetensors headers.",
    "generate": "Answer prompts with an adapter or a model. With no prompt, chat.",
    "merge": "Merge an adapter into its base, as a plain transformers model.",
    "verify": "Check an export with stock transformers and PEFT. Exits with 1 on a mismatch.",
    "report": "Write the HTML report of one run, or compare several.",
}

FLAGS = {
    "model.base": "The base model: a hub id or a folder (required)",
    "model.adapter": "A trained adapter to load: a folder or a hub id",
    "model.quantize": "nf4 stores the base in 4 bits (QLoRA)",
    "model.dtype": "float32, bfloat16 or float16 (default: auto)",
    "model.rank": "The LoRA rank (default: 16)",
    "model.alpha": "Scales the adapter by alpha / rank (default: 32)",
    "model.targets": "attention, qv or a list of layers (default: all-linear)",
    "model.lr": "The peak learning rate (default: 0.0002)",
    "model.activation_checkpointing": "true saves memory and costs time (default: auto)",
    "data.train": "Training data: a file, folder, glob or hub data set",
    "data.val": "Validation data; without it, training rows are held out",
    "data.columns": "Which columns to read, as in '{prompt: q, response: a}'",
    "data.train_on": "Turns to learn: assistant, last or all (default: assistant)",
    "data.chat_template": "A Jinja file, plain or chatml, in place of the model's",
    "data.batch_size": "Examples in a batch, on each device (default: 8)",
    "data.max_length": "The most tokens in an example (default: 2048)",
    "out": "The folder for fit's adapter and records (required)",
    "resume": "Resume the run in --out, or start it if there is none",
    "ckpt_path": "A checkpoint to load; it overrides no flag",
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

# For each command: the rest of its example, and its usual flags.
SHORT_HELP = {
    "fit": (
        "--model.quantize nf4 --data.train chats.jsonl --out runs/mine",
        """model.quantize model.dtype model.rank model.alpha model.targets model.lr
        model.activation_checkpointing model.adapter
        data.train data.val data.columns data.batch_size data.max_length out resume
        trainer.max_epochs trainer.max_steps trainer.accumulate_grad_batches trainer.devices""",
    ),
    "validate": (
        "--model.adapter runs/mine/adapter --data.val test.jsonl",
        "model.adapter model.quantize model.dtype data.val data.columns data.batch_size ckpt_path json",
    ),
    "preview": (
        "--data.train chats.jsonl --examples 5",
        "data.train data.columns data.train_on data.chat_template data.max_length examples json",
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
    return (
        f"usage: {start} MODEL [--FLAG VALUE ...]\n\n{COMMANDS[command]} For example:\n\n"
        f"  {start} HuggingFaceTB/SmolLM2-135M-Instruct \\\n    {example}\n\nThe usual flags:\n{rows}"
    )
