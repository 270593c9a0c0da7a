"""The time and memory that lightning-lora and TRL take to tokenize a JSONL file of conversations.

    python benchmarks/prepare_data.py --rows 100000 1000000

Each measurement is a fresh process with an empty cache. Imports and loading the tokenizer are not counted.
"""

import argparse
import itertools
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import psutil

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = "the ferry leaves at noon when a strong tide runs past old harbour walls and gulls wait for fish"


def write_rows(path: Path, count: int, messages: int) -> None:
    draw, words = random.Random(0), SENTENCE.split()
    with path.open("w", encoding="utf-8") as file:
        for index in range(count):
            turns = []
            for _ in range(messages // 2):
                question, answer = (" ".join(draw.choices(words, k=draw.randint(5, most))) for most in (25, 55))
                turns += [
                    {"role": "user", "content": f"{index}. {question}?"},
                    {"role": "assistant", "content": answer},
                ]
            file.write(json.dumps({"messages": turns}) + "\n")


def lightning_lora_job(path: str, tokenizer: Any) -> Callable[[], int]:
    from lightning_lora.data import InstructionDataModule

    def job() -> int:
        data = InstructionDataModule(path, tokenizer=tokenizer, val_fraction=0, max_length=2048)
        data.setup()
        description = data.describe()
        return description["tokens"]

    return job


def trl_job(path: str, tokenizer: Any) -> Callable[[], int]:
    """TRL's defaults compute the loss on every token, so it builds no loss mask."""
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    sizes: Any = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    config = SFTConfig(os.environ["HF_DATASETS_CACHE"], max_length=2048, use_cpu=True, bf16=False, report_to="none")

    def job() -> int:
        rows = datasets.Dataset.from_json(path)
        trainer: Any = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
        return trainer.train_dataset.data["input_ids"].combine_chunks().offsets[-1].as_py()

    return job


JOBS = {"lightning-lora": lightning_lora_job, "trl": trl_job}


def measure(tool: str, path: str, template: str) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    if template:
        tokenizer.chat_template = (resources.files("trl") / "chat_templates" / f"{template}.jinja").read_text("utf-8")
    job = JOBS[tool](path, tokenizer)
    memory, wall, cpu = psutil.Process().memory_info().rss, time.perf_counter(), time.process_time()
    tokens = job()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f" {tokens:,} | {wall:.1f} | {cpu:.2f} | {(peak - memory) / 1e6:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--messages", type=int, nargs="+", default=[2], help="in each row")
    parser.add_argument("--template", default="", help="one that trl ships, such as qwen3")
    parser.add_argument("--tools", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(*arguments.measure, arguments.template)
        return
    print("| Tool | Rows | Messages | Tokens | Wall s | CPU s | Peak MB beyond the imports |\n" + "|---" * 7 + "|")
    for count, messages in itertools.product(arguments.rows, arguments.messages):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            write_rows(path, count, messages)
            caches = {"LIGHTNING_LORA_CACHE": f"{folder}/tokens", "HF_DATASETS_CACHE": f"{folder}/datasets"}
            for tool in arguments.tools:
                command = [sys.executable, __file__, "--measure", tool, path, "--template", arguments.template]
                figures = subprocess.check_output(command, env=os.environ | caches, text=True).splitlines()[-1]
                print(f"| {tool} | {count:,} | {messages} |{figures}", flush=True)


if __name__ == "__main__":
    main()
