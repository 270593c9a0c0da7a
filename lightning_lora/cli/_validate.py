"""`lightning-lora validate`"""

import json

from lightning_lora.cli._config import RunCLI
from lightning_lora.cli._console import say
from lightning_lora.cli._progress import StepProgressBar
from lightning_lora.commands._validate import validate


def run(args: list[str]) -> None:
    cli = RunCLI("validate", args, json={"action": "store_true", "help": "Print the metrics as JSON."})
    metrics = validate(cli.settings(), [StepProgressBar(stderr=True)])
    if metrics and cli.config.json:
        print(json.dumps(metrics))
    elif metrics:
        for name, value in metrics.items():
            say(f"{name:<16}{value:.4f}" + ("  (token accuracy)" if name == "val/accuracy" else ""))
