"""`lightning-lora inspect`"""

import json
import re
from collections import defaultdict

from lightning_lora import commands
from lightning_lora._display.console import plural, say, size
from lightning_lora._system.types import Json
from lightning_lora.cli._signatures import parser_for


def run_inspect(args: list[str]) -> None:
    parser = parser_for(commands.inspect)
    parser.add_argument("--all", action="store_true", help="List every tensor, without grouping the layers.")
    options, as_json = parser.parse_options(args)
    lists_all = options.pop("all")
    result = commands.inspect(**options)
    if as_json:
        print(json.dumps(result))
        return
    tensors = result["tensors"] if lists_all else _group_layers(result["tensors"])
    rows = [[t["name"], t["dtype"], str(t["shape"]), t["role"].replace("parameter", "")] for t in tensors]
    say(_table([["Tensor", "Dtype", "Shape", ""], *rows]) + "\n")
    say(_table(_summary(result)))
    for note in result["notes"]:
        say(_one_line(f"Note: {note}"), "yellow")


def _summary(result: Json) -> list[list[str]]:
    layers = result["layers"]
    if len(result["stacks"]) > 1:
        stacks = ", ".join(f"{count} in {path}" for path, count in result["stacks"].items())
        layers = f"{layers or 'unknown'} ({stacks})"
    if result["kind"] == "adapter":
        facts = {"Adapter": result["source"], "Base": result["base_model"], "Rank": result["rank"]}
        facts |= {"Alpha": result["alpha"], "Adapted blocks": layers}
    else:
        facts = {"Model": result["source"], "Type": result["model_type"], "Layers": layers}
    memory = [f"{size(count)} in {dtype}" for dtype, count in result["memory_bytes"].items() if count is not None]
    facts |= {
        "Hidden size": result["hidden_size"],
        "Parameters": None if result["parameters"] is None else f"{result['parameters']:,}",
        "LoRA targets": ", ".join(result["targets"]) or None,
        "Stored": f"{size(result['stored_bytes'])} in {plural(len(result['files']), 'file')}",
        "Memory": ", ".join(memory) or None,
    }
    return [[name, "unknown" if value is None else str(value)] for name, value in facts.items()]


def _group_layers(tensors: list[Json]) -> list[Json]:
    """One row for the tensors that differ only in the number of their layer or expert."""
    groups = defaultdict(list)
    for tensor in tensors:
        pattern = re.sub(r"(?<![^.])\d+(?=\.)", "*", tensor["name"])
        groups[pattern, tensor["dtype"], str(tensor["shape"]), tensor["role"]].append(tensor)
    return [
        group[0] | {"name": f"{pattern} (x{len(group)})"} if len(group) > 1 else group[0]
        for (pattern, *_), group in groups.items()
    ]


def _table(rows: list[list[str]]) -> str:
    """Never wrapped or cut, so that a name can be searched for and copied."""
    rows = [[_one_line(cell) for cell in row] for row in rows]
    widths = [min(100, max(map(len, column))) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n").replace("\t", "\\t")
