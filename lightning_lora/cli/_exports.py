"""`lightning-lora export`, `merge`, `verify` and `report`, which work on what a run has left."""

import json
import sys

from lightning_lora import commands
from lightning_lora._display.console import plural, say, size
from lightning_lora._system import shell
from lightning_lora._system.quiet import quiet_libraries
from lightning_lora._system.types import Json
from lightning_lora.cli._signatures import parser_for
from lightning_lora.commands._merge import MAX_ROUNDING

_MARKS = {True: ("ok", "green"), False: ("FAILED", "bold red"), None: ("skipped", "yellow")}


def run_export(args: list[str]) -> None:
    options, as_json = parser_for(commands.export).parse_options(args)
    with quiet_libraries():
        result = commands.export(**options)
    if as_json:
        print(json.dumps(result))
        return
    if result["format"] != "peft":
        _print_gguf(result, options["source"], options["converter"])
        return
    step = "" if result["step"] is None else f" of step {result['step']:,}"
    say(f"{result['out']} holds the adapter{step}, with {plural(result['layers'], 'layer')}.")
    _print_contents(result)
    say(f"Check it: lightning-lora verify {shell.command(result['out'])}")


def _print_contents(result: Json) -> None:
    from lightning_lora._export.contents import contents_text

    say(contents_text(result["includes"]))


def _print_gguf(result: Json, source: str, converter: str | None) -> None:
    base, is_adapter = result["base"], result["format"] == "gguf-adapter"
    if is_adapter:
        content = f"the adapter's {plural(result['layers'], 'layer')}"
    elif result["layers"]:
        weights = "dequantized NF4 weights" if result["trained_on_nf4"] else "weights"
        content = f"{plural(result['layers'], 'layer')} merged into the {weights} of {base}"
    else:
        content = base
    say(f"{result['file']} holds {content}: {size(result['bytes'])} of {result['quantize']}.")
    if is_adapter:
        say(f"BASE.gguf is any GGUF file of {base}. To make one:")
        say(f"  lightning-lora export {shell.command(base)} --format gguf --out base")
    _print_contents(result)
    check = f"lightning-lora verify {shell.command(result['file'])}"
    if converter is not None:
        say("llama.cpp's converter made it. Before any quantization:")
        _print_checks(result)
        check += f" --converter {shell.command(converter)}"
    if result["layers"]:
        say(f"Check it: {check}{' --base BASE.gguf' * is_adapter}")
    else:
        say(f"Check it: {check} --run {shell.command(source)}")
    say("Serve it:")
    for command in result["serve"]:
        say(f"  {command}")
    if result["serve_constrained"]:
        say(f"Or to allow only training's labels or JSON schema:\n  {result['serve_constrained']}")


def run_merge(args: list[str]) -> None:
    options, as_json = parser_for(commands.merge).parse_options(args)
    with quiet_libraries():
        result = commands.merge(**options)
    if as_json:
        print(json.dumps(result))
        return
    dtype = result["dtype"]
    say(f"Merged {result['layers']} layers into the {result['weights']} weights of {result['base']}.")
    say(f"{result['out']} holds {size(result['bytes'])} of {dtype} in {plural(result['shards'], 'shard')}.")
    if result["untied"]:
        say("The adapter changes the head or the embeddings, so the two are no longer tied.")
    if result["trained_on_nf4"] and result["weights"] == "original":
        say("Training saw the weights only in NF4, so this is not the model that was trained.", "yellow")
    if result["rounding"] > MAX_ROUNDING and dtype != "float32":
        lost = f"{dtype}'s rounding error is {result['rounding']:.0%} of the adapter's update"
        say(f"{lost}. --dtype float32 keeps all of it.", "yellow")
    _print_contents(result)
    say(f"Check it: lightning-lora verify {shell.command(result['out'])}")


def run_verify(args: list[str]) -> None:
    options, as_json = parser_for(commands.verify).parse_options(args)
    with quiet_libraries():
        result = commands.verify(**options)
    if as_json:
        print(json.dumps(result))
    else:
        _print_checks(result)
        say(f"\n{result['export']} {_verdict(result)}.")
    if not result["passed"]:
        sys.exit(1)


def _print_checks(result: Json) -> None:
    for check in result["checks"]:
        mark, style = _MARKS[check["passed"]]
        say(f"{mark:<9}{check['name']:<12}{check['detail']}", style)


def _verdict(result: Json) -> str:
    if any(check["passed"] is False for check in result["checks"]):
        return "FAILED the check"
    if not result["passed"]:
        return "is NOT VERIFIED: it shows no fault, but its outputs could not be compared with the trained model's"
    is_rounded = result.get("quantize", "f32") != "f32"
    return "is the model that was trained" + (f", rounded to {result['quantize']}" if is_rounded else "")


def run_report(args: list[str]) -> None:
    options, _ = parser_for(commands.report, has_json=False).parse_options(args)
    say(str(commands.report(*options["runs"], out=options["out"])))
