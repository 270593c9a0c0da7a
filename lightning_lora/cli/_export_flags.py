"""The flags that `generate`, `merge` and `verify` share."""

from lightning_lora.cli._parser import ShortErrors


def export_parser(command: str, description: str, name: str, metavar: str) -> ShortErrors:
    parser = ShortErrors(f"lightning-lora {command}", description=description, allow_abbrev=False)
    parser.add_argument(name, metavar=metavar, help="A folder, the --out of a fit, or a hub id.")
    parser.add_argument("--base", help="Where the base is now, if not where the adapter says.")
    parser.add_argument("--revision", help=f"The branch, tag or commit of {metavar} on the hub.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Let the model run Python code of its own.")
    parser.add_argument("--json", action="store_true", help="Print JSON, and nothing else.")
    if command != "merge":
        parser.add_argument("--allow_pickle", action="store_true", help="Load a base that has only pytorch_model.bin.")
    return parser
