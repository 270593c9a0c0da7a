"""`lightning-lora validate`"""

import json

from rich.console import Console

from lightning_lora._training.checkpoint import open_checkpoint
from lightning_lora.cli._console import say
from lightning_lora.cli._lightning import Command
from lightning_lora.cli._progress import progress_bars
from lightning_lora.cli._trainer import make_trainer
from lightning_lora.errors import UserError


def run(args: list[str]) -> None:
    as_json = {"action": "store_true", "help": "Print the metrics as JSON."}
    cli = Command("validate", args, "Measure the loss of a model or an adapter on some data.", json=as_json)
    cli.build()
    checkpoint = open_checkpoint(cli.config.ckpt_path)[0] if cli.config.ckpt_path else None
    options = cli.trainer_options()
    options["callbacks"] += progress_bars(options, Console(stderr=True))
    trainer = make_trainer(options | {"logger": options["logger"] or False, "enable_checkpointing": False})
    results = trainer.validate(cli.model, cli.datamodule, ckpt_path=checkpoint, verbose=False)
    if not results:
        raise UserError("There is no data to validate on. Pass --data.val.")
    if trainer.is_global_zero:
        lines = "\n".join(f"{name:<16}{value:.4f}" for name, value in results[0].items())
        say(Console(), json.dumps(results[0]) if cli.config.json else lines)
