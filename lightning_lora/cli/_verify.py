"""`lightning-lora verify`"""

import json
import sys

from rich.console import Console

from lightning_lora import commands
from lightning_lora.cli._console import say
from lightning_lora.cli._export_flags import export_parser
from lightning_lora.cli._process import quiet_libraries

_MARKS = {True: ("ok", "green"), False: ("FAILED", "bold red"), None: ("skipped", "yellow")}


def run(args: list[str]) -> None:
    description = "Check an export with stock transformers and PEFT. Exits with 1 on a mismatch."
    parser = export_parser("verify", description, "export", "ADAPTER_OR_MERGED")
    parser.add_argument("--tolerance", type=float, help="The most drift that passes. Default: by the dtypes involved.")
    options = vars(parser.parse_args(args))
    as_json = options.pop("json")
    quiet_libraries()
    found = commands.verify(**options)
    if as_json:
        print(json.dumps(found))
    else:
        console = Console()
        for check in found["checks"]:
            mark, style = _MARKS[check["passed"]]
            say(console, f"{mark:<9}{check['name']:<12}{check['detail']}", style)
        compared = any(check["name"] == "outputs" and check["passed"] for check in found["checks"])
        verdict = "is the model that was trained" if compared else "shows no fault, but its outputs are not proved"
        say(console, f"\n{found['export']} {verdict if found['passed'] else 'FAILED the check'}.")
    if not found["passed"]:
        sys.exit(1)
