"""`lightning-lora preview` and `plan`, which show what a fit would do."""

import json
import math
from dataclasses import asdict

from rich.console import Console
from rich.text import Text

from lightning_lora._display.console import printable, say, size
from lightning_lora._display.data_summary import print_data_summary
from lightning_lora._display.serving_text import print_serving
from lightning_lora._system.quiet import quiet_libraries
from lightning_lora._system.types import Json
from lightning_lora.cli._config import RunCLI
from lightning_lora.cli._given import Given
from lightning_lora.commands._plan import plan_run
from lightning_lora.commands._preview import Preview, PreviewExample
from lightning_lora.commands._trainers import make_trainer, trainer_arguments
from lightning_lora.data._tokenized import event_wordings

_SEGMENT_CHARACTERS = 1500  # the middle of a longer one is left out
_BAR_WIDTH = 40
_LABELS_AT_EACH_END = 10


def run_preview(given: Given) -> None:
    with quiet_libraries():
        cli = RunCLI("preview", given)
        result = Preview.of(cli.settings())
    print_preview(result, as_json=cli.config.json, examples=cli.config.examples)


def print_preview(result: Preview, *, as_json: bool, examples: int = 3, console: Console | None = None) -> None:
    if as_json:
        for example in result:
            print(json.dumps({"row": example.row} | _as_json(example)))
        return
    console = console or Console()
    coloured = console.color_system is not None and not console.no_color
    say(f"The loss is on the text {'in green' if coloured else 'between [[ and ]]'}.", console=console)
    for index in range(min(examples, len(result))):
        example = result[index]
        if example.rejected is None:
            kind = {None: "", True: ", desirable", False: ", undesirable"}[example.desirable]
            _print_example(result, example, kind, console, coloured)
        else:
            _print_example(result, example, ", chosen", console, coloured)
            _print_example(result, example.rejected, ", rejected", console, coloured)

    say("\nTokens in an example", "bold", console=console)
    histogram = result.histogram()
    tallest = max(count for _, _, count in histogram)
    for shortest, longest, count in histogram:
        bar = "#" * math.ceil(count * _BAR_WIDTH / tallest)
        say(f"{shortest:>7} to {longest:<7}{count:>9,} {bar}", console=console)
    if labels := result.label_counts():
        _print_labels(labels, console)
    console.print()
    print_data_summary(result.description, console)

    for event, rows in result.affected.items():
        shown = rows if event == "skipped" else rows[:10]
        lines = [f"  {place}: {reason}." if reason else f"  {place}" for place, reason in shown]
        if result.description[event] > len(shown):
            lines.append(f"  and {result.description[event] - len(shown):,} more")
        say(f"\nRows {event_wordings()[event]}", "bold", console=console)
        say("\n".join(lines), console=console)


def _print_labels(counts: dict[str, int], console: Console) -> None:
    say(f"\nExamples with each of the {len(counts):,} labels", "bold", console=console)
    lines = [f"{count:>9,}  {' '.join(label.split())}" for label, count in counts.items()]
    if len(lines) > 2 * _LABELS_AT_EACH_END + 1:
        lines[_LABELS_AT_EACH_END:-_LABELS_AT_EACH_END] = [f"{'...':>9}"]
    say("\n".join(lines), console=console)


def _as_json(example: PreviewExample) -> Json:
    found: Json = {"input_ids": example.input_ids, "labels": example.labels}
    found |= {"images": list(map(asdict, example.images))} if example.images else {}
    if example.rejected is not None:
        return found | {"rejected": {"input_ids": example.rejected.input_ids, "labels": example.rejected.labels}}
    return found if example.desirable is None else found | {"desirable": example.desirable}


def _print_example(result: Preview, example: PreviewExample, kind: str, console: Console, coloured: bool) -> None:
    supervised = sum(label >= 0 for label in example.labels)
    say(
        f"\n{example.place}{kind}: {len(example.input_ids):,} tokens, {supervised:,} with loss", "bold", console=console
    )
    text = Text()
    for segment, has_loss in result.segments(example):
        omitted, half = len(segment) - _SEGMENT_CHARACTERS, _SEGMENT_CHARACTERS // 2
        if omitted > 100:
            segment = f"{segment[:half]} ... ({omitted:,} characters) ... {segment[-half:]}"
        if has_loss and not coloured:
            segment = f"[[{segment}]]"
        text.append(printable(segment, console), ("green" if coloured else "") if has_loss else "dim")
    console.print(text, soft_wrap=True)


def run_plan(given: Given) -> None:
    with quiet_libraries():
        cli = RunCLI("plan", given)
        settings = cli.settings()
        trainer = make_trainer(settings, trainer_arguments(settings) | {"logger": False, "callbacks": []})
        memory = None if cli.config.memory_gb is None else int(cli.config.memory_gb * 1e9)
        result = plan_run(settings, trainer, memory)
    if cli.config.json:
        print(json.dumps(result))
    else:
        _print_plan(result)


def _print_plan(result: Json) -> None:
    dtype = f"NF4 and {result['dtype']}" if result["nf4"] else result["dtype"]
    rows = "the longest row has" if result["from_data"] else "with no --data.train, every row is taken to have"
    checkpointing = "with" if result["activation_checkpointing"] else "without"
    extras = {"tiled_mlp": ", with tiled MLPs", "offload_activations": ", with the blocks' inputs in host memory"}
    say(f"{dtype} on {result['device']}; {rows} {result['longest']:,} tokens.")
    usual, most = result["target_tokens"], result["micro_batch_tokens"]
    to_share = f" ({most:,} to share a prefix)" if most > usual else ""
    say(
        f"Micro-batches of up to {usual:,} tokens{to_share}, or one longer row, "
        f"{checkpointing} activation checkpointing{''.join(text for key, text in extras.items() if key in result)}.\n"
    )
    for name, count in (result["parts"] | {"peak": result["peak_memory_bytes"]}).items():
        say(f"{name:<13}{size(count):>10}")
    margin = "" if result["fits"] else ", as 15% of what the weights and the runtime leave is kept in reserve"
    verdict = "fits" if result["fits"] else "does not fit safely"
    say(f"\nIt {verdict} in the {size(result['available_bytes'])} available{margin}.")
    if result["advice"]:
        advice = result["advice"].items()
        flags = " ".join(f"--{'data' if key == 'max_length' else 'model'}.{key} {to}".lower() for key, to in advice)
        say(f"It would fit, in {size(result['advice_peak_memory_bytes'])}, with: {flags}")
    elif not result["fits"]:
        more = "more memory" if result["device"] == "cpu" else "several GPUs with --trainer.strategy fsdp2"
        say(f"No setting makes it fit. Use a smaller model, or {more}.")
    say("")
    print_serving(result["serving"])
    if not result["serving"]["vllm-adapter"]:
        say(f"{'':<10}If fit finds untrained tokens in the data, vLLM and llama.cpp will need the merged model.")
