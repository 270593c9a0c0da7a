"""`python -m benchmarks.speed`"""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.speed.options import parse
from benchmarks.speed.table import render
from lightning_lora.cli._failures import reporting_failures
from lightning_lora.errors import UserError


def main(args: list[str] | None = None) -> None:
    with reporting_failures():
        options = parse(args)
        if options.show:
            print(render(_joined(options.show)))
            return
        from benchmarks.speed.schedule import run_all  # importing torch and transformers takes seconds

        results = run_all(options)
    print(render(results))
    if any(run.get("failed") for run in results["runs"]):
        sys.exit(1)


def _joined(paths: list[Path]) -> dict[str, Any]:
    joined: dict[str, Any] = {"runs": []}
    for path in paths:
        try:
            saved = json.loads(path.read_text())
            machine, runs = saved["machine"], saved["runs"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} holds no results of this benchmark: {error!r}") from error
        if joined.setdefault("machine", machine) != machine:
            raise UserError(f"{path} and {paths[0]} differ in hardware, threads, dtype or versions.")
        joined["runs"] += runs
    return joined


if __name__ == "__main__":
    main()
