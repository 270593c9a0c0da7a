"""What `fit` gets with no flags, beside a grid of learning rates and epochs.

    python -m benchmarks.defaults --data FOLDER [--tasks tickets banking] [--model ID] [--out runs/defaults]

FOLDER holds Banking77's banking77_train.csv and banking77_test.csv, E2E's devset.csv as e2e_dev.csv, and Sebastian
Raschka's instruction-data.json as rasbt_instructions.json. A run that has finished is not repeated.
"""

import argparse
import contextlib
import csv
import json
import random
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path

from lightning import Trainer

import lightning_lora
from lightning_lora import InstructionDataModule, LoRAModule

Row = dict[str, str]
_EXAMPLES = Path(__file__).parents[1] / "examples" / "data"
_RATES = (5e-4, 1e-3, 2e-3)
_QUIET = {"samples": {"count": 0}, "task": {"max_rows": 0}}  # neither changes the weights


@dataclass(frozen=True)
class Task:
    train: list[Row]
    test: list[Row]
    has_labels: bool  # scored by exact match, and otherwise by the loss
    epochs: tuple[int, ...]  # of the grid


@dataclass(frozen=True)
class Outcome:
    lr: float
    steps: int
    score: float


def tickets(_: Path) -> Task:
    def read(name: str) -> list[Row]:
        return [json.loads(line) for line in (_EXAMPLES / name).read_text(encoding="utf-8").splitlines()]

    return Task(read("tickets.jsonl"), read("tickets_test.jsonl"), True, (3, 10, 20))


def banking(folder: Path, intents: int, rows: int, seed: int = 0) -> Task:
    train, test = (_pairs(folder / f"banking77_{split}.csv", "text", "category") for split in ("train", "test"))
    draw = random.Random(seed)
    chosen = draw.sample(sorted({row["completion"] for row in train}), intents)

    def sample(source: list[Row], each: int) -> list[Row]:
        return [row for name in chosen for row in draw.sample([r for r in source if r["completion"] == name], each)]

    return Task(sample(train, rows // intents), sample(test, 200 // intents), True, (2, 5, 10))


def e2e(folder: Path) -> Task:
    rows = list({row["prompt"]: row for row in _pairs(folder / "e2e_dev.csv", "mr", "ref")}.values())
    random.Random(0).shuffle(rows)
    return Task(rows[:200], rows[200:300], False, (1, 2, 4))


def instructions(folder: Path) -> Task:
    rows = json.loads((folder / "rasbt_instructions.json").read_bytes())
    random.Random(0).shuffle(rows)
    return Task(rows[:200], rows[200:400], False, (1, 2, 4))


TASKS: dict[str, Callable[[Path], Task]] = {
    "tickets": tickets,
    "banking": partial(banking, intents=12, rows=240),
    "banking-500": partial(banking, intents=20, rows=500),
    "e2e": e2e,
    "instructions": instructions,
}


def _pairs(file: Path, prompt: str, answer: str) -> list[Row]:
    with file.open(encoding="utf-8", newline="") as lines:
        return [{"prompt": row[prompt], "completion": row[answer]} for row in csv.DictReader(lines)]


def _test_loss(task: Task, module: LoRAModule) -> float:
    trainer = Trainer(logger=False, enable_progress_bar=False, enable_checkpointing=False, devices=1)
    return trainer.test(module, InstructionDataModule(test=task.test), verbose=False)[0]["test/loss"]


def _train(task: Task, model: str, out: Path, lr: float | None, epochs: int | None) -> Outcome:
    run = lightning_lora.fit(model, task.train, out=out, resume=True, lr=lr, trainer={"max_epochs": epochs}, **_QUIET)
    with run:
        if task.has_labels:
            score = run.evaluate(data=task.test, compare=False, constrain=False, max_new_tokens=24)["tuned"][
                "exact_match"
            ]
        else:
            score = _test_loss(task, LoRAModule(adapter=run))
    with (out / "metrics.csv").open(encoding="utf-8", newline="") as lines:
        peak = max(float(row["lr"] or 0) for row in csv.DictReader(lines))
    return Outcome(peak, run.summary()["steps"], score)


def _untrained(task: Task, model: str) -> Outcome:
    """A base that is not told the labels never answers with one."""
    return Outcome(0, 0, 0.0 if task.has_labels else _test_loss(task, LoRAModule(model)))


def _kept(file: Path, measure: Callable[[], Outcome]) -> Outcome:
    if not file.exists():
        with contextlib.redirect_stdout(sys.stderr):
            outcome = measure()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(asdict(outcome)), encoding="utf-8")
    return Outcome(**json.loads(file.read_bytes()))


def compare(task: Task, model: str, folder: Path, rates: list[float], epochs: list[int]) -> None:
    def outcome_of(name: str, lr: float | None = None, epochs: int | None = None) -> Outcome:
        found = _kept(folder / f"{name}.json", partial(_train, task, model, folder / name, lr, epochs))
        print(f"  {name:<12} lr {found.lr:<8.2g} {found.steps:>4} steps  {found.score:.4f}", flush=True)
        return found

    base = _kept(folder / "base.json", partial(_untrained, task, model))
    chosen = outcome_of("defaults")
    grid = [outcome_of(f"{lr:g}x{count}", lr, count) for lr, count in product(rates, epochs)]
    if not grid:
        return
    sign = 1 if task.has_labels else -1
    best = max(grid, key=lambda outcome: (sign * outcome.score, -outcome.steps))
    share = (chosen.score - base.score) / (best.score - base.score)
    print(f"  From {base.score:.4f}: {share:.1%} of the best gain, in {chosen.steps / best.steps:.2f} times its steps")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.defaults", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rates", nargs="*", type=float, default=list(_RATES))
    parser.add_argument("--epochs", nargs="+", type=int, help="Default: three counts that suit the task.")
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    options = parser.parse_args()
    for name in options.tasks:
        task = TASKS[name](options.data)
        print(f"{name}: {'exact match' if task.has_labels else 'loss'} on {len(task.test)} test rows", flush=True)
        folder = options.out / Path(options.model).name / name
        compare(task, options.model, folder, options.rates, options.epochs or list(task.epochs))


if __name__ == "__main__":
    main()
