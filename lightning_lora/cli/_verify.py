"""`lightning-lora verify`"""

import json
import sys

from lightning_lora import commands
from lightning_lora.cli._console import say
from lightning_lora.cli._parser import export_parser
from lightning_lora.cli._process import quiet_libraries

_MARKS = {True: ("ok", "green"), False: ("FAILED", "bold red"), None: ("skipped", "yellow")}


def run(args: list[str]) -> None:
    parser = export_parser("verify", "export", "ADAPTER_OR_MERGED", "Exits with 1 on a mismatch.")
    parser.add_argument("--tolerance", type=float, help="The largest drift that passes. Default: set by the dtypes.")
    options = vars(parser.parse_args(args))
    as_json = options.pop("json")
    quiet_libraries()
    result = commands.verify(**options)
    if as_json:
        print(json.dumps(result))
    else:
        for check in result["checks"]:
            mark, style = _MARKS[check["passed"]]
            say(f"{mark:<9}{check['name']:<12}{check['detail']}", style)
        compared = any(check["name"] == "outputs" and check["passed"] for check in result["checks"])
        verdict = "is the model that was trained" if compared else "shows no fault, but its outputs were not compared"
        say(f"\n{result['export']} {verdict if result['passed'] else 'FAILED the check'}.")
    if not result["passed"]:
        sys.exit(1)
