"""`lightning-lora inspect`"""

import json
import re
from collections import defaultdict
from typing import Any

from rich.console import Console

from lightning_lora.cli._console import say, size
from lightning_lora.cli._parser import ShortErrors
from lightning_lora.commands import inspect


def run(args: list[str]) -> None:
    parser = ShortErrors(
        prog="lightning-lora inspect", description="Describe a model or an adapter from its safetensors headers."
    )
    parser.add_argument("source", metavar="MODEL_OR_ADAPTER", help="A safetensors file, a folder or a hub id.")
    parser.add_argument("--revision", help="A branch, tag or commit on the hub.")
    parser.add_argument("--all", action="store_true", help="List each layer's tensors apart.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object, with every tensor.")
    options = parser.parse_args(args)
    found = inspect(options.source, revision=options.revision)
    if options.json:
        print(json.dumps(found))
        return
    console = Console()
    tensors = found["tensors"] if options.all else _folded(found["tensors"])
    rows = [[t["name"], t["dtype"], str(t["shape"]), t["role"].replace("parameter", "")] for t in tensors]
    say(console, _columns([["Tensor", "Dtype", "Shape", ""], *rows]) + "\n")
    say(console, _columns(_summary(found)))
    for note in found["notes"]:
        say(console, _one_line(f"Note: {note}"), "yellow")


def _summary(found: dict[str, Any]) -> list[list[str]]:
    layers = found["layers"]
    if len(found["stacks"]) > 1:
        layers = f"{layers or 'unknown'} ({', '.join(f'{n} in {path}' for path, n in found['stacks'].items())})"
    if found["kind"] == "adapter":
        facts = {"Adapter": found["source"], "Base": found["base_model"], "Rank": found["rank"]}
        facts |= {"Alpha": found["alpha"], "Adapted layers": layers}
    else:
        facts = {"Model": found["source"], "Type": found["model_type"], "Layers": layers}
    memory = [f"{size(count)} in {dtype}" for dtype, count in found["memory_bytes"].items() if count is not None]
    files = len(found["files"])
    facts |= {
        "Hidden size": found["hidden_size"],
        "Parameters": None if found["parameters"] is None else f"{found['parameters']:,}",
        "LoRA targets": ", ".join(found["targets"]) or None,
        "Stored": f"{size(found['stored_bytes'])} in {files} file{'s' * (files > 1)}",
        "Memory": ", ".join(memory) or None,
    }
    return [[name, "unknown" if value is None else str(value)] for name, value in facts.items()]


def _folded(tensors: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One row for the tensors that differ only in the number of their layer or expert."""
    groups = defaultdict(list)
    for tensor in tensors:
        pattern = re.sub(r"(?<![^.])\d+(?=\.)", "*", tensor["name"])
        groups[pattern, tensor["dtype"], str(tensor["shape"]), tensor["role"]].append(tensor)
    return [
        group[0] | {"name": f"{key[0]} (x{len(group)})"} if len(group) > 1 else group[0]
        for key, group in groups.items()
    ]


def _columns(rows: list[list[str]]) -> str:
    """Never wrapped or cut, so that a name can be searched for and copied."""
    rows = [[_one_line(cell) for cell in row] for row in rows]
    widths = [min(100, max(map(len, column))) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n").replace("\t", "\\t")
