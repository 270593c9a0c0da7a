"""The manual's table of models, from the sweep's results. Run `python -m benchmarks.architectures.table --help`."""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

from benchmarks.architectures.check import NOT_BUILT, PASSED, Result
from lightning_lora._system.files import write_text

_HEAD = "| Loads | Trains | Serves | Model types |\n|---|---|---|---|\n"
_TABLE = re.compile(re.escape(_HEAD) + r"(\|.*\n)*")
_TOKENS = {"new tokens": "", "token rows": ", no new tokens"}


def table(results: list[Result]) -> str:
    """In Markdown. Model types with the same results share a row."""
    by_name: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        by_name[result.architecture].append(result)
    groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for name, own in sorted(by_name.items()):
        groups[_cells(own)].append(name)
    rows = sorted(groups.items(), key=lambda row: (-len(row[0][2]), -len(row[1]), row[0]))
    return _HEAD + "".join(f"| {' | '.join(cells)} | {', '.join(names)} |\n" for cells, names in rows)


def _cells(results: list[Result]) -> tuple[str, str, str]:
    """From one model type's results, in each dtype with and without NF4."""
    results = sorted(results, key=lambda result: (result.dtype != "float32", result.nf4))
    plain = results[0]
    if plain.outcome == NOT_BUILT:
        return "untested", "", ""
    if plain.outcome != PASSED:
        return plain.outcome, "", ""
    dtypes = [result.dtype for result in results if not result.nf4]
    working = [result.dtype for result in results if not result.nf4 and result.outcome == PASSED]
    loads = ["multimodal" if plain.is_multimodal else "text"]
    loads += [f"{working[0]} only"] if working != dtypes else []
    has_nf4 = all(result.outcome == PASSED for result in results if result.nf4 and result.dtype in working)
    loads += [] if has_nf4 else ["no NF4"]
    tokens = next((_TOKENS[extra] for extra in plain.extras if extra in _TOKENS), ", no token rows")
    passed = [result for result in results if result.outcome == PASSED]
    serves = [way for way in plain.serves if all(way in result.serves for result in passed)]
    return ", ".join(loads), plain.layout + tokens, ", ".join(serves)


def main(args: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.architectures.table", description="Rewrite a page's table.")
    parser.add_argument("results", nargs="+", type=Path, help="The files of the sweep, in each dtype.")
    parser.add_argument("--page", type=Path, default=Path("docs/models.md"), help="Default: docs/models.md.")
    options = parser.parse_args(args)
    results = [Result(**row) for file in options.results for row in json.loads(file.read_text(encoding="utf-8"))]
    page, count = _TABLE.subn(lambda _: table(results), options.page.read_text(encoding="utf-8"))
    if count != 1:
        parser.error(f"{options.page} must have one table that begins with {_HEAD.splitlines()[0]}")
    write_text(options.page, page)


if __name__ == "__main__":
    main()
