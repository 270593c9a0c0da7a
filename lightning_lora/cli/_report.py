"""`lightning-lora report`"""

from rich.console import Console

from lightning_lora.cli._console import say
from lightning_lora.cli._parser import ShortErrors


def run(args: list[str]) -> None:
    description = "Draw the report of a run, finished or not, or of several runs over each other."
    parser = ShortErrors("lightning-lora report", description=description, allow_abbrev=False)
    parser.add_argument("runs", nargs="+", metavar="DIR", help="The --out folder of a fit.")
    parser.add_argument("--out", help="The HTML file. Default: DIR/report.html; for several runs, comparison.html.")
    given = parser.parse_args(args)
    from lightning_lora.commands import report

    say(Console(), str(report(*given.runs, out=given.out)))
