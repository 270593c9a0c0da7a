"""What a sweep over five learning rates costs beside one fit, from the start of each process to its end.

python -m benchmarks.sweep --data FOLDER [--task instructions] [--repeats 1]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.defaults import TASKS


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--task", choices=TASKS, default="banking")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "train.jsonl")
            file.write_text("\n".join(map(json.dumps, TASKS[options.task](options.data).train)), encoding="utf-8")
            one, five = (_seconds(command, options.model, file) for command in ("fit", "sweep"))
        print(f"The sweep took {five / one:.2f} times as long", flush=True)


def _seconds(command: str, model: str, file: Path) -> float:
    out, began = file.with_name(command), time.monotonic()
    flags = ["--model.base", model, "--data.train", str(file), "--out", str(out)]
    subprocess.run([sys.executable, "-m", "lightning_lora", command, *flags], check=True, stdout=sys.stderr)
    seconds = time.monotonic() - began
    loss = json.loads((out / "summary.json").read_bytes())["val_loss"]
    print(f"{command:<6}{seconds:>6.0f} s, validation loss {loss:.4f}", flush=True)
    return seconds


if __name__ == "__main__":
    main()
