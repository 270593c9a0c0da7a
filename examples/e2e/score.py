"""ROUGE-L and BLEU of `lightning-lora generate` outputs. Usage: python score.py references.jsonl ANSWERS..."""

import json
import sys
from pathlib import Path
from typing import Any

from torchmetrics.functional.text import rouge_score, sacre_bleu_score


def score(references: Path, answers: Path) -> dict[str, float]:
    """Score each answer against all the references for its prompt."""
    by_prompt = {row["prompt"]: row["references"] for row in _rows(references)}
    rows = _rows(answers)
    found, wanted = [row["answer"] for row in rows], [by_prompt[row["prompt"]] for row in rows]
    return {
        "ROUGE-L": 100 * float(rouge_score(found, wanted, rouge_keys="rougeL")["rougeL_fmeasure"]),
        "BLEU": 100 * float(sacre_bleu_score(found, wanted)),
        "% finished": 100 * sum(row["finished"] for row in rows) / len(rows),
    }


def _rows(file: Path) -> list[dict[str, Any]]:
    with file.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for name in sys.argv[2:]:
        print(
            name, *(f"{metric} {value:.1f}" for metric, value in score(Path(sys.argv[1]), Path(name)).items()), sep="  "
        )
