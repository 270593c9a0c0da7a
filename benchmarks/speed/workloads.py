"""The rows that every contender trains and is validated on."""

import json
import random
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.speed.job import ROWS_A_STEP, Example
from lightning_lora.errors import UserError

FILES = {
    "gsm8k": "gsm8k_train_2000.jsonl",
    "gsm8k-long": "gsm8k_train_2000.jsonl",
    "instructions": "rasbt_instructions.json",
    "tools": "foundry_stock_tools.jsonl",
    "dpo": "rasbt_preferences.json",
    "dpo-long": "rasbt_preferences.json",
    "dpo-longer": "rasbt_preferences.json",
}
SUPERVISED = ["gsm8k", "instructions", "tools"]
_PROBLEMS_IN_A_LONG_ROW = 26  # about 4,096 tokens
_WORKED_EXAMPLES = {"dpo-long": 10, "dpo-longer": 35}  # before each prompt


@dataclass(frozen=True)
class Workload:
    name: str
    steps: int
    chat_template: str | None
    train: list[Example]
    rows_file: Path
    examples_file: Path
    untimed_steps: int = 1
    pairs: bool = False  # each chosen example is followed by its rejected one

    def with_warm_up(self) -> "Workload":
        """On a GPU, compiling kernels, recording graphs and growing the allocator last longer than one step."""
        return replace(self, untimed_steps=max(1, self.steps // 5))

    @property
    def timed(self) -> list[Example]:
        """The first steps also load kernels and allocate, so they are not timed."""
        return self.train[self.untimed_steps * ROWS_A_STEP * (1 + self.pairs) :]

    @property
    def timed_tokens(self) -> int:
        return sum(len(example["input_ids"]) for example in self.timed)

    @property
    def mean_length(self) -> float:
        """Of a row, or of both rows of a pair."""
        return (1 + self.pairs) * sum(len(example["input_ids"]) for example in self.train) / len(self.train)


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
    rows, pairs = random.Random(0).sample(rows, len(rows)), name.startswith("dpo")
    if pairs:
        rows = [row for row in rows if "chosen" not in row or row["chosen"] != row.get("rejected")]
    if name in _WORKED_EXAMPLES:
        rows = _with_worked_examples(rows, _WORKED_EXAMPLES[name])
    if name == "gsm8k-long":
        rows = _with_more_problems(rows)
    has_tools = any(row.get("tools") or row.get("functions") for row in rows)
    template = None if own_template and not has_tools else "chatml"
    chosen = list(islice(cycle(rows[val_rows:]), steps * ROWS_A_STEP))
    examples = _tokenize(name, chosen, model, template, pairs=pairs)
    # Sort each step's rows by length, which reduces padding for peers that split it into micro-batches.
    order = sorted(range(len(chosen)), key=lambda i: (i // ROWS_A_STEP, len(examples[i][0]["input_ids"])))
    train = [example for i in order for example in examples[i]]
    val = [example for row in _tokenize(name, rows[:val_rows], model, template, pairs=pairs) for example in row]
    folder.mkdir(parents=True)
    workload = Workload(name, steps, template, train, folder / "rows.jsonl", folder / "examples.json", pairs=pairs)
    workload.rows_file.write_text("".join(json.dumps(chosen[i]) + "\n" for i in order))
    workload.examples_file.write_text(json.dumps({"train": train, "val": val}))
    return workload


def _with_worked_examples(rows: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Each prompt gets its own, so that only the two rows of a pair share it."""
    draw, made = random.Random(0), []
    for row in rows:
        shown = [f"{one['instruction']} {one['input']}\n{one['output']}" for one in draw.sample(rows, count)]
        made.append(row | {"instruction": "\n\n".join([*shown, row["instruction"]])})
    return made


def _with_more_problems(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    draw, made = random.Random(0), []
    for row in rows:
        more = [f"{one['question']}\n{one['answer']}" for one in draw.sample(rows, _PROBLEMS_IN_A_LONG_ROW - 1)]
        made.append(row | {"answer": "\n\n".join([row["answer"], *more])})
    return made


def _tokenize(
    name: str, rows: list[dict[str, Any]], model: Path, template: str | None, *, pairs: bool
) -> list[list[Example]]:
    """For each row its example, or the two of its pair."""
    from lightning_lora.commands import preview

    found = list(preview(str(model), rows, objective="dpo" if pairs else "sft", chat_template=template, val_fraction=0))
    if [example.row for example in found] != list(range(len(rows))):
        raise UserError(f"The benchmark needs exactly one example per row, which {name} does not give with this model.")
    return [
        [{"input_ids": side.input_ids, "labels": side.labels} for side in (example, example.rejected) if side]
        for example in found
    ]
