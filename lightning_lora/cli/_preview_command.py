"""`lightning-lora preview`"""

from lightning_lora._hub.source import ModelSource
from lightning_lora._system.files import local_copy
from lightning_lora.cli._lightning import Command
from lightning_lora.cli._preview import print_preview
from lightning_lora.commands import preview


def run(args: list[str]) -> None:
    cli = Command(
        "preview",
        args,
        "Show which tokens a model would learn from some data. Takes the flags of fit, and loads no weights.",
        json={"action": "store_true", "help": "Print every example as a line of JSON."},
        examples={"type": int, "default": 3, "help": "How many examples to show."},
    )
    model, data = cli.section("model"), cli.section("data")
    data["tokenizer"] = data["tokenizer"] or model["tokenizer"]
    adapter = model["adapter"] and str(local_copy(model["adapter"]))
    if not data["tokenizer"] and adapter and ModelSource(adapter).has("tokenizer_config.json"):
        data["tokenizer"] = adapter  # as the module does
    options = {name: model[name] for name in ("revision", "trust_remote_code", "train_on_bytes")}
    print_preview(preview(model["base"], **options, **data), as_json=cli.config.json, examples=cli.config.examples)
