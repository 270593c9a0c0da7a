"""`python -m benchmarks.architectures`"""

import argparse
import json
import shutil
import sys
import warnings
from dataclasses import asdict
from pathlib import Path

import torch
import transformers

from benchmarks.architectures.check import FAILED, PASSED, Result, check_architecture
from benchmarks.architectures.small import ARCHITECTURES
from benchmarks.architectures.table import table
from lightning_lora._export.gguf.families import FAMILIES
from lightning_lora._system.files import write_text
from lightning_lora._system.quiet import quiet_libraries


@quiet_libraries()
def main(args: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.architectures",
        description="Run fit, PEFT, generate, merge, GGUF export and verify on small random models, unquantized "
        "and in NF4. Exits with status 1 if a model fails. Being refused before training is not a failure.",
    )
    parser.add_argument("names", nargs="*", default=ARCHITECTURES, metavar="MODEL_TYPE", help="Default: all.")
    parser.add_argument("--out", type=Path, default=Path("runs/architectures.json"), help="Updated after each model.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="Default: float32.")
    parser.add_argument("--half", type=int, choices=[0, 1], help="Every other model, to run two sweeps at once.")
    options = parser.parse_args(args)
    if unknown := [name for name in options.names if name not in transformers.CONFIG_MAPPING]:
        parser.error(f"transformers has no model type {unknown[0]!r}")
    if not shutil.which("llama-server") and FAMILIES.keys() & set(options.names):
        parser.error("the GGUF files need llama.cpp's llama-server on the PATH")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # the models are too small to gain from more

    results: list[Result] = []
    names = options.names if options.half is None else options.names[options.half :: 2]
    for name in names:
        for result in check_architecture(name, options.dtype):
            results.append(result)
            print(f"{name}{' in NF4' * result.nf4}: {_outcome(result)}", file=sys.stderr, flush=True)
        write_text(options.out, json.dumps([asdict(result) for result in results], indent=1))
    print(table(results))
    if any(result.outcome == FAILED for result in results):
        sys.exit(1)


def _outcome(result: Result) -> str:
    if result.outcome == PASSED:
        return f"passed, {result.layout}" + "".join(f", {extra}" for extra in [*result.extras, *result.serves])
    return f"{result.outcome} at {result.stage}: {result.detail}"


if __name__ == "__main__":
    main()
