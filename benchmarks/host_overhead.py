"""Time a pass through a deep, thin model, ours against PEFT's. Its arithmetic is tiny, so this is the host's time.

python -m benchmarks.host_overhead
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import peft
import torch
import transformers

from benchmarks.speed.contenders.stock import lora_config
from lightning_lora import LoRAModule


def thin_model(layers: int, dtype: str) -> transformers.PreTrainedModel:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=layers, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def passes(layers: int, rows: int, length: int, dtype: str) -> dict[str, Callable[[], None]]:
    ids = torch.randint(256, (rows, length), generator=torch.Generator().manual_seed(0))
    ours = LoRAModule(thin_model(layers, dtype), dtype=dtype).train()
    theirs = peft.get_peft_model(thin_model(layers, dtype), lora_config()).train()
    return {
        "lightning-lora": lambda: ours.training_step({"input_ids": ids}).backward(),
        "PEFT": lambda: theirs(input_ids=ids, labels=ids, use_cache=False).loss.backward(),
    }


def main(args: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host_overhead", description=__doc__)
    for name, default in {"layers": 32, "rows": 2, "length": 16, "repeats": 40}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"Default: {default}.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="Default: float32.")
    options = parser.parse_args(args)
    runs = passes(options.layers, options.rows, options.length, options.dtype)
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(options.repeats + 1):
        for name, run in runs.items():
            began = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - began)
    for name, (_, *seconds) in times.items():
        print(f"{name}: {1e3 * median(seconds):.1f} ms")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
