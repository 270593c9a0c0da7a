"""The lines that say what a run has made of its data."""

from rich.console import Console
from rich.text import Text

from lightning_lora._display.console import printable
from lightning_lora._system.types import Json
from lightning_lora.data._tokenized import event_wordings


def print_data_summary(data: Json, console: Console | None = None) -> None:
    console = console or Console(force_jupyter=False)
    files = {
        split: [file for file in data["files"] if file.get("split") == split] for split in ("train", "val", "test")
    }
    mix = [
        f"{one['per_epoch']:,} drawn from {one['name']} ({one['examples']:,} examples)"
        for one in data.get("sources", ())
    ]
    variables = [f"{name}={value!r}" for name, value in data["chat_template_kwargs"].items()]
    numbers = {event: data[event] for event in event_wordings()}
    numbers["dropped"] += numbers.pop("identical") + numbers.pop("identical_when_cut")
    always = ("cut", "dropped", "repeated")
    counts = [f"{count:,} {event.replace('_', ' ')}" for event, count in numbers.items() if count or event in always]
    to_test = f", {data['test_examples']:,} to test" if "test_examples" in data else ""
    unit = "Pairs" if data.get("preference") == "pairs" else "Examples"
    has_loss = f", {data['supervised_tokens'] / data['tokens']:.0%} with loss"
    if data.get("prompts"):
        unit = "Prompts"
        has_loss = ""
    undesirable = f" ({data['undesirable']:,} undesirable)" if "undesirable" in data else ""
    lines = {
        "Data": _file_list(files["train"]),
        "Validate": _file_list(files["val"]),
        "Test": _file_list(files["test"]),
        "Per epoch": ", ".join(mix) if mix[1:] else "",
        "Format": data["format"],
        "Not read": ", ".join(data["unused_columns"]),
        "Template": "" if data["format"] in ("text", "tokens") else ", ".join([data["chat_template"], *variables]),
        "Rows": ", ".join([f"{data['rows']:,} read", *counts]),
        unit: f"{data['train_examples']:,} to train on{undesirable}, {data['val_examples']:,} to validate{to_test}",
        "Images": f"{data['images']:,}, with an image_size of {data['image_size']}" if "images" in data else "",
        "Tokens": (
            f"{data['tokens']:,}{has_loss}; "
            f"an example has {data['median_length']:,} at the median and {data['longest']:,} at most"
        ),
    }
    for label, value in lines.items():
        if value:
            console.print(Text.assemble((f"{label:<10}", "bold"), printable(value, console)), soft_wrap=True)


def _file_list(files: list[Json]) -> str:
    more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
    return ", ".join(f"{file['name']} ({file['kind']})" for file in files[:3]) + more
