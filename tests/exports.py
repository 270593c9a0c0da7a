"""Tiny trained exports, made once, and stock libraries' view of them."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora.callbacks import AdapterExport
from lightning_lora.cli import main
from tests import runs, tiny

IDS = tiny.rows()[0][0][None]
WEIGHTS = "adapter_model.safetensors"
CAPITALS = {"France?": "Paris", "And Peru?": "Lima", "Japan?": "東京"}


class Trained(NamedTuple):
    base: Path
    adapter: Path
    module: Any


@functools.cache
def trained(name="llama", steps=2, chat_template=None, **options):
    """Shared between tests, so copy a folder before changing it. Some 60 steps learn CAPITALS by heart."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    base = tiny.save_base(folder / "base", name)
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in CAPITALS.items()]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = LoRAModule(base, **{"lr": 1e-2, "dtype": "float32"} | options)
    data = InstructionDataModule(rows, val_fraction=0, chat_template=chat_template)
    runs.trainer(AdapterExport(folder / "adapter"), max_steps=steps).fit(module, data)
    return Trained(base, folder / "adapter", module.eval())


def by_peft(folder, base, **options):
    """An adapter that stock PEFT made and saved, with random matrices. Returns PEFT's model."""
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 2, "task_type": "CAUSAL_LM", "init_lora_weights": False} | options
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = peft.get_peft_model(load(base), config).eval()
    model.save_pretrained(folder)
    return model


def load(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits.float()


def stock_answer(model, tokenizer, messages, count, **options):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=count, pad_token_id=0, **options)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]).removesuffix(tokenizer.eos_token)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(file, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file, metadata={"format": "pt"})


def cli(capsys, *args, status=0):
    """What the command printed, on standard output and standard error."""
    capsys.readouterr()
    if status:
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, args)))
        assert stop.value.code == status
    else:
        main(list(map(str, args)))
    return capsys.readouterr()
