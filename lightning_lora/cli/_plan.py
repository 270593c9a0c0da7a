"""`lightning-lora plan`"""

import json

from lightning_lora._system.types import Json
from lightning_lora.cli._config import RunCLI
from lightning_lora.cli._console import say, size
from lightning_lora.commands import plan
from lightning_lora.commands._run_settings import make_trainer


def run_plan(args: list[str]) -> None:
    cli = RunCLI("plan", args, "json", "memory_gb")
    settings = cli.settings()
    trainer = make_trainer(settings.trainer() | {"logger": False, "callbacks": []})
    memory = None if cli.config.memory_gb is None else int(cli.config.memory_gb * 1e9)
    arguments = settings.model | settings.data
    arguments["tokenizer"] = settings.data["tokenizer"] or settings.model["tokenizer"]
    result = plan(**arguments, trainer=trainer, memory_bytes=memory)
    if cli.config.json:
        print(json.dumps(result))
    else:
        _print_plan(result)


def _print_plan(result: Json) -> None:
    dtype = f"NF4 and {result['dtype']}" if result["nf4"] else result["dtype"]
    rows = "the longest row has" if result["from_data"] else "with no --data.train, every row is taken to have"
    checkpointing = "with" if result["activation_checkpointing"] else "without"
    say(f"{dtype} on {result['device']}; {rows} {result['longest']:,} tokens.")
    say(f"Passes of up to {result['micro_batch_tokens']:,} tokens, {checkpointing} activation checkpointing.\n")
    for name, count in (result["parts"] | {"peak": result["peak_memory_bytes"]}).items():
        say(f"{name:<13}{size(count):>10}")
    verdict = "fits" if result["fits"] else "does not fit safely"
    say(f"\nIt {verdict} in the {size(result['available_bytes'])} available.")
    if result["advice"]:
        advice = result["advice"].items()
        flags = " ".join(f"--{'data' if key == 'max_length' else 'model'}.{key} {to}".lower() for key, to in advice)
        say(f"It would fit, in {size(result['advice_peak_memory_bytes'])}, with: {flags}")
    elif not result["fits"]:
        say("No setting makes it fit. Use a smaller model, or several GPUs with --trainer.strategy fsdp2.")
