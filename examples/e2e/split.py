"""Split the E2E dataset's devset.csv by prompt. Usage: python split.py devset.csv OUT"""

import csv
import json
import random
import sys
from collections import defaultdict
from pathlib import Path

INSTRUCTION = "Describe this restaurant in one or two sentences.\n"


def split(table: Path, out: Path, held_out: int = 40) -> None:
    """Each prompt has several references, so a split by row would leak training prompts into the test set."""
    references = defaultdict(list)
    with table.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            references[INSTRUCTION + row["mr"]].append(row["ref"])
    prompts = sorted(references)
    random.Random(0).shuffle(prompts)
    files = {
        name: [{"prompt": prompt, "completion": text} for prompt in chosen for text in references[prompt]]
        for name, chosen in (("train", prompts[held_out:]), ("test", prompts[:held_out]))
    }
    files["val"] = [{"prompt": prompt, "completion": references[prompt][0]} for prompt in prompts[:held_out]]
    out.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        print(f"{out / name}.jsonl: {len(rows):,} rows")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    split(Path(sys.argv[1]), Path(sys.argv[2]))
