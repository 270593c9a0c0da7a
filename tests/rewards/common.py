"""A tiny base whose answers end now and then, prompts for it, and a reward that keeps what it was given."""

import json

import torch

from lightning_lora import InstructionDataModule, LoRAModule
from tests import judge, runs, tiny

SETTINGS = {"objective": "grpo", "num_generations": 4, "max_new_tokens": 6, "dtype": "float32"}
STOP = 256


def model(seed=0):
    built = tiny.model("phi", seed)
    built.lm_head.bias.data[STOP] = 4.0
    return built


def save_base(folder, seed=0):
    model(seed).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def prompts(count):
    """The rewards of every third are all equal."""
    return [
        {"prompt": [{"role": "user", "content": f"Count to {index}." + " Go." * (index % 4)}], "weight_": index % 3}
        for index in range(count)
    ]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def spread(completion_ids, weight_, **_):
    return [weight * (sum(ids) % 7) / 7 for ids, weight in zip(completion_ids, weight_, strict=True)]


def sometimes(completion_ids, weight_, **_):
    return [len(ids) if weight and ids[0] % 2 else None for ids, weight in zip(completion_ids, weight_, strict=True)]


class Recorder:
    """It scores nothing. `samples` has the answers to each prompt in the last call that held it."""

    def __init__(self):
        self.samples = {}

    def __call__(self, prompts, completion_ids, **_):
        found = {}
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            found.setdefault(prompt[-1]["content"], []).append(ids)
        self.samples |= found
        return [None] * len(prompts)


def fit(base, rows, *callbacks, batch_size=6, trainer=None, ckpt_path=None, **arguments):
    """Returns the module, and what each step was given."""
    torch.manual_seed(0)
    module, watch = LoRAModule(base, **SETTINGS | arguments), runs.Watch()
    judge.stir(module.model)
    data = InstructionDataModule(rows, batch_size=batch_size, shuffle=False, val_fraction=0)
    runs.trainer(watch, *callbacks, **trainer or {}).fit(module, data, ckpt_path=ckpt_path)
    return module, watch
