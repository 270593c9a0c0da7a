"""`python -m benchmarks.gpu_check`"""

import signal
import sys

from benchmarks.gpu_check.options import parse
from benchmarks.gpu_check.schedule import run_check
from benchmarks.gpu_check.summary import render
from lightning_lora.cli._console import reporting_failures


def main(args: list[str] | None = None) -> None:
    with reporting_failures():
        options = parse(args)
        results = run_check(options)
    print(f"{render(results)}\nThe details are in {options.out}.")
    if results.failures():
        sys.exit(1)


if __name__ == "__main__":
    # Exiting by exception stops the child processes and deletes the models.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    main()
