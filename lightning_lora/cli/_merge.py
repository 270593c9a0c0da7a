"""`lightning-lora merge`"""

import json
import shlex

from lightning_lora import commands
from lightning_lora.cli._console import plural, say, size
from lightning_lora.cli._parser import export_parser
from lightning_lora.cli._process import quiet_libraries

_WARN_ABOVE_ROUNDING = 0.5


def run(args: list[str]) -> None:
    parser = export_parser("merge", "adapter", "ADAPTER", "The result is a plain transformers model.")
    add = parser.add_argument
    add("--out", required=True, help="A new or empty folder.")
    add("--into", default="auto", help="Which weights: dequantized or original. Default: those that training saw.")
    add("--dtype", default="auto", help="float32, bfloat16 or float16. Default: as trained.")
    add("--shard_mb", type=float, default=2000, help="The size of a shard, which bounds memory. Default: 2000.")
    options = vars(parser.parse_args(args))
    as_json = options.pop("json")
    quiet_libraries()
    result = commands.merge(**options)
    if as_json:
        print(json.dumps(result))
        return
    dtype = result["dtype"]
    say(f"Merged {result['layers']} layers into the {result['weights']} weights of {result['base']}.")
    say(f"{result['out']} holds {size(result['bytes'])} of {dtype} in {plural(result['shards'], 'shard')}.")
    if result["untied"]:
        say("The head has an adapter, so it is no longer tied to the embeddings.")
    if result["trained_on_nf4"] and result["weights"] == "original":
        say("Training saw the weights only in NF4, so this is not the model that was trained.", "yellow")
    if result["rounding"] > _WARN_ABOVE_ROUNDING and dtype != "float32":
        lost = f"{dtype}'s rounding error is {result['rounding']:.0%} of the adapter's update"
        say(f"{lost}. --dtype float32 keeps all of it.", "yellow")
    say(f"Check it: lightning-lora verify {shlex.quote(result['out'])}")
