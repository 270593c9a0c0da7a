"""Compare `plan`'s estimate with the measured peak memory of short `fit` runs, each in its own process.

python -m benchmarks.memory --data gsm8k.jsonl [CASE ...]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
TINY_GEMMA = "a random Gemma 3"
CHECKPOINTED = "--model.activation_checkpointing true"
# Each case is a model, a row length (None uses --data as it is) and extra flags.
CASES: dict[str, tuple[str, int | None, str]] = {
    "135M": (SMALL, None, ""),
    "135M-checkpointed": (SMALL, None, CHECKPOINTED),
    "135M-bf16-nf4-checkpointed": (SMALL, None, f"--model.dtype bfloat16 --model.quantize nf4 {CHECKPOINTED}"),
    "135M-rank-128": (SMALL, None, "--model.rank 128 --data.batch_size 4"),
    "135M-800-tokens": (SMALL, 800, ""),
    "135M-8000-tokens": (SMALL, 8000, ""),
    "135M-8000-tokens-checkpointed": (SMALL, 8000, CHECKPOINTED),
    "135M-taught-by-360M": (SMALL, None, f"--model.teacher {LARGER} --data.batch_size 2"),
    "360M-nf4": (LARGER, None, "--model.quantize nf4 --data.batch_size 2"),
    "gemma3-20000-tokens": (TINY_GEMMA, 20000, "--model.dtype bfloat16 --model.activation_checkpointing false"),
    "distilgpt2": ("distilbert/distilgpt2", None, ""),
}


def command(*args: str) -> str:
    return subprocess.run(
        [sys.executable, "-m", "lightning_lora", *args], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def long_rows(path: Path, length: int) -> Path:
    """Write plain text, which the data module splits into rows of exactly `max_length` tokens."""
    words = random.Random(0).choices(["the", "of", "and", "water", "house", "green", "seven"], k=3 * length)
    path.write_text(json.dumps({"text": " ".join(words)}) + "\n")
    return path


def tiny_gemma(folder: Path) -> str:
    """Four narrow layers with a sliding window, whose memory is nearly all activations."""
    import transformers  # slow to import

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": len(tokenizer)}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "sliding_window": 512}
    transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**sizes, **attention)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def measure(case: str, data: Path, folder: Path) -> tuple[int, int]:
    model, length, own = CASES[case]
    if model == TINY_GEMMA:
        model = tiny_gemma(folder / "base")
    flags = ["--model.base", model, "--data.val_fraction", "0", *own.split()]
    flags += ["--trainer.max_steps", "3" if length is None or length < 4000 else "1"]
    if length is None:
        flags += ["--data.train", str(data)]
    else:
        flags += ["--data.train", str(long_rows(folder / "rows.jsonl", length)), "--data.max_length", str(length)]
        flags += ["--data.batch_size", "1", "--data.shuffle", "false"]
    planned = json.loads(command("plan", *flags, "--json"))["peak_memory_bytes"]
    command("fit", *flags, "--out", str(folder / "run"))
    return planned, json.loads((folder / "run/summary.json").read_text())["peak_memory_bytes"]


def plan_error(planned: int, measured: int) -> float:
    """The estimate's relative error. Positive means an overestimate, which is the safe side."""
    return planned / measured - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="Training rows, such as GSM8K's.")
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"Default: {', '.join(CASES)}.")
    args = parser.parse_args()
    print(f"{'':<32}{'planned GB':>12}{'measured GB':>13}{'error':>8}")
    for case in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            planned, measured = measure(case, args.data, Path(folder))
        error = plan_error(planned, measured)
        print(f"{case:<32}{planned / 1e9:>12.2f}{measured / 1e9:>13.2f}{error:>+8.0%}", flush=True)


if __name__ == "__main__":
    main()
