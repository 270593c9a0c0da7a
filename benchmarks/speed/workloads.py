"""The rows that every contender trains and is validated on."""

import json
import random
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.speed.job import ROWS_A_STEP, Example
from lightning_lora.errors import UserError

FILES = {
    "gsm8k": "gsm8k_train_2000.jsonl",
    "instructions": "rasbt_instructions.json",
    "tools": "foundry_stock_tools.jsonl",
}


@dataclass(frozen=True)
class Workload:
    name: str
    steps: int
    chat_template: str | None
    train: list[Example]
    rows_file: Path
    examples_file: Path
    untimed_steps: int = 1

    @property
    def timed(self) -> list[Example]:
        """The first steps also load kernels and allocate, so they are not timed."""
        return self.train[self.untimed_steps * ROWS_A_STEP :]

    @property
    def timed_tokens(self) -> int:
        return sum(len(example["input_ids"]) for example in self.timed)

    @property
    def mean_length(self) -> float:
        return sum(len(example["input_ids"]) for example in self.train) / len(self.train)


def read_rows(path: Path) -> list[dict[str, Any]]:
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
        rows = json.loads(text) if text.startswith("[") else [json.loads(line) for line in text.split("\n") if line]
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as JSON or JSONL: {error}") from error
    if not all(isinstance(row, dict) for row in rows):
        raise UserError(f"Each row of {path} must be a JSON object.")
    return rows


def make_workload(
    name: str, rows: list[dict[str, Any]], model: Path, folder: Path, *, steps: int, val_rows: int, own_template: bool
) -> Workload:
    """A seeded sample. The validation rows come first, so that they do not depend on `steps`."""
    if len(rows) <= val_rows:
        raise UserError(f"{name} has {len(rows)} rows, which leaves none to train on. Lower --val-rows.")
    rows = random.Random(0).sample(rows, len(rows))
    has_tools = any(row.get("tools") or row.get("functions") for row in rows)
    template = None if own_template and not has_tools else "chatml"
    chosen = list(islice(cycle(rows[val_rows:]), steps * ROWS_A_STEP))
    examples = _tokenize(name, chosen, model, template)
    # Sort each step's rows by length, which reduces padding for peers that split it into micro-batches.
    order = sorted(range(len(chosen)), key=lambda i: (i // ROWS_A_STEP, len(examples[i]["input_ids"])))
    train, val = [examples[i] for i in order], _tokenize(name, rows[:val_rows], model, template)
    folder.mkdir(parents=True)
    workload = Workload(name, steps, template, train, folder / "rows.jsonl", folder / "examples.json")
    workload.rows_file.write_text("".join(json.dumps(chosen[i]) + "\n" for i in order))
    workload.examples_file.write_text(json.dumps({"train": train, "val": val}))
    return workload


def _tokenize(name: str, rows: list[dict[str, Any]], model: Path, template: str | None) -> list[Example]:
    from lightning_lora.commands import preview

    found = list(preview(str(model), rows, chat_template=template, val_fraction=0))
    if [example.row for example in found] != list(range(len(rows))):
        raise UserError(f"The benchmark needs exactly one example per row, which {name} does not give with this model.")
    return [{"input_ids": example.input_ids, "labels": example.labels} for example in found]
