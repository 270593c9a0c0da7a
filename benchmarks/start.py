"""Seconds from the start of a process to its first training step, from raw rows and with warm caches.

    python -m benchmarks.start gsm8k_train_2000.jsonl

The rows have a `question` and an `answer`. Both tools run at their defaults, in turns. The first round is not timed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

_MARK = "the first step begins"


def ours(model: str, data: str, out: str) -> None:
    from lightning import Callback

    from lightning_lora import cli

    class Stop(Callback):
        def on_train_batch_start(self, *_: object) -> None:
            stop()

    Stop.__qualname__ = "Stop"
    globals()["Stop"] = Stop  # where the command line looks for it
    cli.main(["fit", "--model.base", model, "--data.train", data, "--out", out, "--trainer.callbacks+=__main__.Stop"])


def trl(model: str, data: str, out: str) -> None:
    import datasets
    import peft
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Stop(TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            stop()

    def as_chat(row: dict[str, str]) -> dict[str, object]:
        turns = {"prompt": ("user", row["question"]), "completion": ("assistant", row["answer"])}
        return {name: [{"role": role, "content": text}] for name, (role, text) in turns.items()}

    rows = datasets.load_dataset("json", data_files=data, split="train").map(as_chat)
    lora = peft.LoraConfig(r=16, target_modules="all-linear")
    SFTTrainer(model, SFTConfig(out, use_cpu=True), train_dataset=rows, peft_config=lora, callbacks=[Stop()]).train()


def stop() -> None:
    print(_MARK, flush=True)
    os._exit(0)


def seconds(tool: str, model: str, data: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, "-m", __spec__.name, data, "--model", model, "--child", tool, f"{folder}/run"]
        ended = subprocess.run(command, capture_output=True, text=True)
        if _MARK not in ended.stdout:
            sys.exit(ended.stderr)
        return time.perf_counter() - began


def main() -> None:
    tools = {"ours": ours, "trl": trl}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return tools[options.child[0]](options.model, options.data, options.child[1])
    _, *rounds = [{tool: seconds(tool, options.model, options.data) for tool in tools} for _ in range(4)]
    for tool in tools:
        found = [one[tool] for one in rounds]
        print(f"{tool}: {median(found):.1f} s ({min(found):.1f} to {max(found):.1f})")


if __name__ == "__main__":
    main()
