"""The overhead of PhaseProfiler, as a share of a training step.

    python benchmarks/profiler_overhead.py

The overhead is far below the noise in a real step's time. It depends on the number of layers and not on their
width, so it is measured on a very narrow model of the same depth, in short runs that alternate with and without
the profiler. The result is divided by the real model's step time. On a CPU the clock is the main thread's CPU
time, which other processes do not affect.
"""

import argparse
import copy
import time
from itertools import pairwise
from statistics import median, quantiles
from typing import Any

import torch
import transformers
from lightning import Callback, Trainer
from torch.utils.data import DataLoader

from lightning_lora import LoRAModule
from lightning_lora._hub.source import ModelSource
from lightning_lora._system.heap import keep_freed_memory
from lightning_lora._system.quiet import quiet_libraries
from lightning_lora.callbacks import PhaseProfiler
from lightning_lora.cli._failures import reporting_failures
from lightning_lora.errors import check_number

NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}


class StepClock(Callback):
    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.strategy.root_device.type == "cpu":
            self.starts.append(time.thread_time())
        else:
            torch.accelerator.synchronize()
            self.starts.append(time.perf_counter())


def step_seconds(module: LoRAModule, steps: int, rows: int, length: int, *callbacks: Callback) -> float:
    """The median time of `steps` steps, after one untimed warmup step."""
    examples: Any = [{"input_ids": ids} for ids in torch.randint(64, ((steps + 2) * rows, length))]
    quiet: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    clock = StepClock()
    trainer = Trainer(devices=1, max_epochs=1, callbacks=[clock, *callbacks], enable_model_summary=False, **quiet)
    trainer.fit(module, DataLoader(examples, rows))
    return median(end - start for start, end in pairwise(clock.starts[1:]))


def narrow_copy(config: Any) -> LoRAModule:
    config = copy.deepcopy(config)
    config.update(NARROW | {"head_dim": 16, "vocab_size": 64, "pad_token_id": None})
    return LoRAModule(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))


@quiet_libraries()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=64, help="Tokens in each of the real step's 8 rows.")
    parser.add_argument("--pairs", type=int, default=12, help="Pairs of runs with and without the profiler.")
    options = parser.parse_args()
    check_number("--length", options.length, at_least=2)
    check_number("--pairs", options.pairs, at_least=2)
    keep_freed_memory()

    narrow, added = narrow_copy(ModelSource(options.model).config()), []
    for pair in range(options.pairs):
        fits = [("without", []), ("with", [PhaseProfiler(report_interval=0)])][:: -1 if pair % 2 else 1]
        seconds = {name: step_seconds(narrow, 8, 1, 8, *callbacks) for name, callbacks in fits}
        added.append(seconds["with"] - seconds["without"])
    low, middle, high = quantiles(added, n=4)
    step = step_seconds(LoRAModule(options.model), 2, 8, options.length)
    print(f"The profiler adds {middle * 1e3:.1f} ms to a step (quartiles {low * 1e3:.1f} to {high * 1e3:.1f}).")
    print(f"A step of {options.model} on 8 rows of {options.length} tokens takes {step * 1e3:,.0f} ms.")
    print(f"That is {middle / step:.2%} of it ({low / step:.2%} to {high / step:.2%}).")


if __name__ == "__main__":
    with reporting_failures():
        main()
