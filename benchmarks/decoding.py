"""Decoding speed, against stock transformers' `generate` on the merged model.

    python -m benchmarks.decoding instruction-data.json

The file is a JSON list of rows with `instruction`, `input` and `output`. The adapter has rank 16 on all linear layers,
with small random weights. Three things are timed, in turns:

- One prompt, whose answer has a fixed length. The rate is that of the whole call where the model is loaded already,
  and that from the first token to the last for `commands.generate`, which loads it.
- Eight samples for each of 16 prompts, against one batch of PEFT's unmerged model.
- Many prompts after one system prompt of examples. The commands' time includes loading, and stock's does not.

A random model, such as `--model random-1b`, downloads nothing. One token in 50 ends its answers. It writes no text, so
only the first two are timed, as whole calls.
"""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import peft
import torch
import transformers
from transformers.generation import BaseStreamer

from benchmarks.speed.models import SHAPES, model_folder
from lightning_lora import LoRAModule, commands
from lightning_lora._chat.prompter import Prompter
from lightning_lora._generation.complete import complete
from lightning_lora._generation.request import Sampling
from lightning_lora._system.devices import DTYPES
from lightning_lora._system.quiet import quiet_libraries
from lightning_lora.cli._failures import reporting_failures
from lightning_lora.errors import UserError, check_number

STORY = "Write a long story about a lighthouse keeper."
_SAMPLES = 8
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
Chat = list[dict[str, str]]


class Answers(NamedTuple):
    seconds: float
    texts: list[str]


class Clock(BaseStreamer):
    """Notes when each piece of an answer comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Stock:
    """The merged model. It saves the adapter that was merged."""

    def __init__(self, base: str, dtype: str, device: str, adapter: Path) -> None:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype, device_map=device)
        tuned = peft.get_peft_model(model, config)
        for name, parameter in tuned.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.005)
        tuned.save_pretrained(adapter)
        self.model = tuned.merge_and_unload().eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(base, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def generate(self, chats: list[Chat], **options: object) -> list[str]:
        inputs = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(self.model.device)
        output = self.model.generate(**inputs, do_sample=False, pad_token_id=self.tokenizer.pad_token_id, **options)
        texts = self.tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :])
        return [text.partition(self.tokenizer.eos_token)[0] for text in texts]


def time_one_prompt(stock: Stock, adapter: Path, options: argparse.Namespace) -> None:
    count, chat = options.tokens, [{"role": "user", "content": STORY}]
    never_stopping = shutil.copytree(adapter, adapter.with_name("never-stopping"))
    transformers.GenerationConfig(min_new_tokens=count).save_pretrained(never_stopping)

    def whole_call(generate: Callable[[], object]) -> float:
        start = time.perf_counter()
        generate()
        return count / (time.perf_counter() - start)

    def stock_streaming() -> float:
        stock.generate([chat], max_new_tokens=count, min_new_tokens=count, streamer=(clock := Clock()))
        return (count - 1) / (clock.times[-1] - clock.times[1])  # the prompt comes first

    def command(quantize: str) -> float:
        clock, loading = Clock(), {"quantize": quantize, "dtype": options.dtype, "device": options.device}
        commands.generate(never_stopping, chat, max_new_tokens=count, on_text=clock.put, **loading)
        return (count - 1) / (clock.times[-1] - clock.times[0])

    def live(quantize: str | None) -> Callable[[], float]:
        module = LoRAModule(options.model, adapter=adapter, quantize=quantize, dtype=options.dtype).to(options.device)
        module.model.generation_config.min_new_tokens = count
        module.generate(chat, max_new_tokens=4)
        return partial(whole_call, partial(module.generate, chat, max_new_tokens=count))

    stock.generate([chat], max_new_tokens=2)
    stock_call = partial(whole_call, partial(stock.generate, [chat], max_new_tokens=count, min_new_tokens=count))
    tables = {
        "whole call": {"stock": stock_call, "LoRAModule.generate": live(None), "LoRAModule.generate, NF4": live("nf4")},
        "first token to last": {
            "stock": stock_streaming,
            "commands.generate": partial(command, "none"),
            "commands.generate, NF4": partial(command, "nf4"),
        },
    }
    if options.is_random:
        del tables["first token to last"]
    for span, contenders in tables.items():
        rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(options.repeats)]
        print(f"\n| One prompt, {count} new tokens, {span} | Tokens/s (range) | Times stock |\n|---|---|---|")
        for name in contenders:
            rates = [one[name] for one in rounds]
            ratio = median(one[name] / one["stock"] for one in rounds)
            print(f"| {name} | {spread(rates)} | {ratio:.2f} |", flush=True)


def time_many_prompts(stock: Stock, adapter: Path, rows: list[dict[str, str]], options: argparse.Namespace) -> None:
    examples = [f"{question(row)}\n{row['output']}" for row in rows[-options.examples :]]
    system = {"role": "system", "content": "\n\n".join(["Answer briefly, as in these examples.", *examples])}
    asked = rows[: options.prompts]
    chats = [[system, {"role": "user", "content": question(row)}] for row in asked]
    size, length = options.batch_size, options.max_new_tokens
    shared = {"max_new_tokens": length, "dtype": options.dtype, "device": options.device}

    def by_stock() -> list[str]:
        batches = [chats[start : start + size] for start in range(0, len(chats), size)]
        return [text for batch in batches for text in stock.generate(batch, max_new_tokens=length)]

    def by_generate(**given: int) -> list[str]:
        return [row["answer"] for row in commands.generate(adapter, prompts=chats, **shared, **given)]

    def by_evaluate() -> list[str]:
        replies = [{"role": "assistant", "content": row["output"]} for row in asked]
        data = [{"messages": [*chat, reply]} for chat, reply in zip(chats, replies, strict=True)]
        with tempfile.TemporaryDirectory() as folder:  # or it would take the answers of the round before
            out = Path(folder) / "answers.jsonl"
            commands.evaluate(adapter, data=data, max_rows=len(data), out=out, compare=False, batch_size=size, **shared)
            written = [json.loads(line) for line in out.read_text().splitlines()]
        by_question = {row["prompt"][-1]["content"]: row["answer"] for row in written}
        return [by_question[question(row)] for row in asked]

    contenders = {
        f"stock, batches of {size}": by_stock,
        "commands.generate, default batch size": by_generate,
        f"commands.evaluate, batches of {size}": by_evaluate,
    }
    rounds = [[timed(answer) for answer in contenders.values()] for _ in range(options.batch_repeats)]
    expected = rounds[0][0].texts
    lengths = sorted(len(stock.tokenizer.tokenize(text)) for text in expected)
    print(f"\nThe system prompt has {len(stock.tokenizer.tokenize(system['content']))} tokens.")
    print(f"The answers have {lengths[0]} to {lengths[-1]} tokens, with a median of {median(lengths):g}.")
    print(f"\n| {len(chats)} prompts | Seconds (range) | Times stock | Answers equal to stock's |\n|---|---|---|---|")
    for column, name in enumerate(contenders):
        ratio = median(one[0].seconds / one[column].seconds for one in rounds)
        equal = min(sum(map(str.__eq__, one[column].texts, expected)) for one in rounds)
        print(f"| {name} | {spread([one[column].seconds for one in rounds])} | {ratio:.2f} | {equal} |")


def time_samples(stock: Stock, adapter: Path, rows: list[dict[str, str]], options: argparse.Namespace) -> None:
    """The two draw other tokens, so each is credited with those of its own answers."""
    chats = [[{"role": "user", "content": question(row)}] for row in rows[: options.groups]]
    inputs = stock.tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    prompts = [ids[mask.bool()].tolist() for ids, mask in zip(inputs.input_ids, inputs.attention_mask, strict=True)]
    base = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=options.dtype, device_map=options.device
    )
    inputs = inputs.to(options.device)
    unmerged = peft.PeftModel.from_pretrained(base, adapter)
    module = LoRAModule(options.model, adapter=adapter, dtype=options.dtype).to(options.device)
    stop = stock.tokenizer.eos_token_id

    def by_peft(length: int, seed: int) -> list[int]:
        torch.manual_seed(seed)
        sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": _SAMPLES, "pad_token_id": stop}
        output = unmerged.generate(**inputs, max_new_tokens=length, **sampling)[:, inputs.input_ids.shape[1] :]
        ends = torch.isin(output, torch.tensor(base.generation_config.eos_token_id, device=output.device))
        return ((ends.cumsum(1) == 0).sum(1) + 1).clamp_max(length).tolist()

    def by_ours(length: int, seed: int) -> list[int]:
        each = [ids for ids in prompts for _ in range(_SAMPLES)]
        sampling = Sampling(length, temperature=1, seed=seed * len(each))
        found = complete(module.model, Prompter(module.tokenizer), each, sampling, with_log_probs=True)
        return [len(one.tokens) for one in found]

    contenders = {"stock, with PEFT": by_peft, "lightning-lora, with log-probabilities": by_ours}
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    lengths: list[int] = []
    for sample in contenders.values():
        sample(4, 0)
    for seed, (name, sample) in product(range(options.repeats), contenders.items()):
        start = time.perf_counter()
        counts = sample(options.sample_tokens, seed)
        rates[name].append(sum(counts) / (time.perf_counter() - start))
        lengths += counts
    print(f"\nThe samples have {min(lengths)} to {max(lengths)} tokens, with a median of {median(lengths):g}.")
    print(f"\n| {_SAMPLES} samples of {len(chats)} prompts | Tokens/s (range) | Times stock |\n|---|---|---|")
    for name, own in rates.items():
        ratio = median(rate / peer for rate, peer in zip(own, rates["stock, with PEFT"], strict=True))
        print(f"| {name} | {spread(own)} | {ratio:.2f} |", flush=True)


def random_base(name: str, scratch: Path, rows: list[dict[str, str]], device: str) -> str:
    folder = model_folder(name, scratch, rows, torch.device(device))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    stops = list(range(1, SHAPES[name][0], 50))
    transformers.GenerationConfig(eos_token_id=stops).save_pretrained(folder)
    return str(folder)


def question(row: Mapping[str, str]) -> str:
    return f"{row['instruction']}\n{row['input']}".strip()


def timed(answer: Callable[[], list[str]]) -> Answers:
    start = time.perf_counter()
    texts = answer()
    return Answers(time.perf_counter() - start, texts)


def spread(values: list[float]) -> str:
    return f"{median(values):.1f}" + (f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else "")


@quiet_libraries()
def main(args: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=DTYPES)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parts = ("one", "samples", "many")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="What to time. Default: all.")
    counts = {
        "tokens": (48, "The length of the answer to one prompt."),
        "repeats": (3, "Rounds with one prompt, and of samples."),
        "groups": (16, "How many prompts are sampled from."),
        "sample_tokens": (64, "The most tokens in a sample."),
        "prompts": (200, "How many prompts share the system prompt."),
        "examples": (10, "Rows in the system prompt."),
        "max_new_tokens": (48, "The most tokens in the answers to those."),
        "batch_size": (32, "Of stock transformers and of evaluate."),
        "batch_repeats": (1, "Rounds with many prompts."),
    }
    for name, (default, meaning) in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} Default: {default}.")
    options = parser.parse_args(args)
    for name in counts:
        check_number(f"--{name}", getattr(options, name), at_least=2 if name == "tokens" else 1)
    rows = json.loads(options.data.read_text())
    if len(rows) < (needed := options.prompts + options.examples):
        raise UserError(f"{options.data} has {len(rows)} rows, and --prompts and --examples need {needed}.")

    with tempfile.TemporaryDirectory() as folder:
        adapter = Path(folder) / "adapter"
        options.is_random = options.model in SHAPES
        if options.is_random:
            options.model = random_base(options.model, Path(folder), rows, options.device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new length
        stock = Stock(options.model, options.dtype, options.device, adapter)
        if "one" in options.only:
            time_one_prompt(stock, adapter, options)
        if "samples" in options.only:
            time_samples(stock, adapter, rows, options)
        if "many" in options.only and not options.is_random:
            time_many_prompts(stock, adapter, rows, options)


if __name__ == "__main__":
    with reporting_failures():
        main()
