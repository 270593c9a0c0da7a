"""`lightning-lora merge`"""

import json
import shlex

from rich.console import Console

from lightning_lora import commands
from lightning_lora.cli._console import say, size
from lightning_lora.cli._export_flags import export_parser
from lightning_lora.cli._process import quiet_libraries

_MUCH_ROUNDING = 0.5


def run(args: list[str]) -> None:
    parser = export_parser(
        "merge", "Fold an adapter into its base, as a plain transformers model.", "adapter", "ADAPTER"
    )
    parser.add_argument("--out", required=True, help="A new or empty folder.")
    parser.add_argument("--into", default="auto", help="dequantized or original weights. Default: what training saw.")
    parser.add_argument("--dtype", default="auto", help="float32, bfloat16 or float16. Default: that of training.")
    parser.add_argument(
        "--shard_mb", type=float, default=2000, help="A shard's size, which bounds memory. Default: 2000."
    )
    options = vars(parser.parse_args(args))
    as_json = options.pop("json")
    quiet_libraries()
    done = commands.merge(**options)
    if as_json:
        print(json.dumps(done))
        return
    console, shards = Console(), f"{done['shards']} shard{'s' * (done['shards'] > 1)}"
    say(console, f"Merged {done['layers']} layers into the {done['weights']} weights of {done['base']}.")
    say(console, f"{done['out']} holds {size(done['bytes'])} of {done['dtype']} in {shards}.")
    if done["untied"]:
        say(console, "The head has an adapter, so it is no longer tied to the embeddings.")
    if done["trained_on_nf4"] and done["weights"] == "original":
        say(console, "Training saw the weights only in NF4, so this is not the model that was trained.", "yellow")
    if done["rounding"] > _MUCH_ROUNDING and done["dtype"] != "float32":
        lost = f"{done['dtype']}'s rounding error is {done['rounding']:.0%} of the adapter's update"
        say(console, f"{lost}. --dtype float32 keeps all of it.", "yellow")
    say(console, f"Check it: lightning-lora verify {shlex.quote(done['out'])}")
