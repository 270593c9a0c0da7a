"""`lightning-lora plan`"""

import json
from typing import Any

from rich.console import Console

from lightning_lora.cli._console import say, size
from lightning_lora.cli._lightning import Command
from lightning_lora.cli._trainer import make_trainer
from lightning_lora.commands import plan


def run(args: list[str]) -> None:
    cli = Command(
        "plan",
        args,
        "Predict a run's memory, and the settings that make it fit. Takes the flags of fit, and loads no weights.",
        json={"action": "store_true", "help": "Print the plan as JSON."},
        memory_gb={"type": float | None, "help": "Plan for this much memory in place of what is free now."},
    )
    model, data = cli.section("model"), cli.section("data")
    data["tokenizer"] = data["tokenizer"] or model["tokenizer"]
    trainer = make_trainer(cli.trainer_options() | {"logger": False, "callbacks": None})
    memory = None if cli.config.memory_gb is None else int(cli.config.memory_gb * 1e9)
    found = plan(**model | data, trainer=trainer, memory_bytes=memory)
    say(Console(), json.dumps(found) if cli.config.json else _text(found))


def _text(found: dict[str, Any]) -> str:
    rows = "the longest row has" if found["from_data"] else "with no --data.train, every row is taken to have"
    lines = [
        f"{'NF4 and ' * found['nf4']}{found['dtype']} on {found['device']}; {rows} {found['longest']:,} tokens.",
        f"Passes of up to {found['micro_batch_tokens']:,} tokens, "
        f"{'with' if found['activation_checkpointing'] else 'without'} activation checkpointing.\n",
        *(
            f"{name:<13}{size(count):>10}"
            for name, count in (found["parts"] | {"peak": found["peak_memory_bytes"]}).items()
        ),
        f"\nIt {'fits' if found['fits'] else 'does not fit safely'} in the {size(found['available_bytes'])} available.",
    ]
    if found["advice"]:
        flags = (
            f"--{'data' if key == 'max_length' else 'model'}.{key} {str(value).lower()}"
            for key, value in found["advice"].items()
        )
        lines.append(f"It would, in {size(found['advice_peak_memory_bytes'])}, with: {' '.join(flags)}")
    elif not found["fits"]:
        lines.append("No setting makes it fit. Take a smaller model, or several GPUs with --trainer.strategy fsdp2.")
    return "\n".join(lines)
