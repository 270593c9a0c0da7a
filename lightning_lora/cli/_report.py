"""`lightning-lora report`"""

from lightning_lora import commands
from lightning_lora.cli._console import say
from lightning_lora.cli._parser import command_parser


def run(args: list[str]) -> None:
    parser = command_parser("report", "A run need not have finished.")
    parser.add_argument("runs", nargs="+", metavar="DIR", help="The --out folder of a fit.")
    parser.add_argument("--out", help="The HTML file. Default: DIR/report.html; for several runs, comparison.html.")
    options = parser.parse_args(args)
    say(str(commands.report(*options.runs, out=options.out)))
