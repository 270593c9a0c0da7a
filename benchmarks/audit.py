"""How many flipped labels `audit` finds, after a fit with no flags on 500 rows of Banking77.

python -m benchmarks.audit --data FOLDER [--seed 1]
"""

import argparse
import contextlib
import random
import sys
import tempfile
from pathlib import Path

import lightning_lora
from benchmarks.defaults import banking

_ROWS, _INTENTS, _FLIPPED, _TOP = 500, 20, 15, 30


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.audit", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=1, help="Draws the intents, their rows and the flips.")
    options = parser.parse_args()

    task = banking(options.data, _INTENTS, _ROWS, options.seed)
    rows = [row | {"id": str(number)} for number, row in enumerate(task.train)]
    labels = sorted({row["completion"] for row in rows})
    draw = random.Random(options.seed)
    flipped = draw.sample(rows, _FLIPPED)
    for row in flipped:
        row["completion"] = draw.choice([label for label in labels if label != row["completion"]])

    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        suspects = lightning_lora.fit(options.model, rows, out=scratch).audit(top=_TOP)["suspects"]
    ids = {row["id"] for row in flipped}
    places = [place for place, suspect in enumerate(suspects, 1) if suspect["id"] in ids]
    print(f"{len(places)} of the {_FLIPPED} flipped labels are among the first {_TOP}, at {places}")


if __name__ == "__main__":
    main()
