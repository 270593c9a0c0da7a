"""A new objective and a new adapter kind are each one class and one line in a table, and need no other change."""

import json
from dataclasses import dataclass, replace

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightning_lora
from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora._adapters.kinds import ADAPTER_KINDS
from lightning_lora._adapters.lora import A, B, LoRA, LoRALinear
from lightning_lora._context import ExampleNeeds
from lightning_lora._objectives.base import Objective
from lightning_lora._objectives.table import OBJECTIVES
from lightning_lora.errors import UserError
from tests import judge, runs, tiny

BIAS = "lora_B.bias"
ROWS = [{"prompt": f"Say {n}", "completion": "x" * (n % 5 + 1), "weight": n % 3 + 0.5} for n in range(24)]


class Weighted(Objective):
    """Each row's log-probability counts by its `weight`, a name that would otherwise mark rows to leave out."""

    needs = ExampleNeeds(columns=("weight",))

    def __call__(self, forward, rows):
        log_probs = forward.scores(rows).log_probs.split([len(row.supervised) for row in rows])
        return {"loss": -sum(row.extras.get("weight", 0) * own.sum() for row, own in zip(rows, log_probs, strict=True))}


class TokenWeighted(Objective):
    needs = ExampleNeeds(token_columns=("advantages",))

    def __call__(self, forward, rows):
        weights = np.concatenate([row.extras["advantages"][row.supervised + 1] for row in rows])
        return {"loss": -(torch.from_numpy(weights) * forward.scores(rows).log_probs).sum()}


class Doubled(Weighted):
    """It makes its rows, as a sampler would."""

    def prepare(self, batch, forward):
        return batch.with_rows([*batch.rows, *(replace(row, extras={"weight": 0.0}) for row in batch.rows)])


@dataclass(frozen=True)
class Biased(LoRA):
    """B has a bias, as with PEFT's `lora_bias`."""

    tensor_names = (A, B, BIAS)
    peft_flags = ("lora_bias",)
    beyond_lora = "biases"

    def peft_config(self):
        return super().peft_config() | {"lora_bias": True}

    def shapes(self, base_layer):
        shapes = super().shapes(base_layer)
        return shapes | {BIAS: shapes[B][:1]}

    def build(self, base_layer, generator=None):
        return BiasedLinear(base_layer, self, generator)

    def weight_update(self, weight, tensors):
        raise UserError("A bias cannot be merged into a weight.")


class BiasedLinear(LoRALinear):
    def __init__(self, base_layer, lora, generator):
        super().__init__(base_layer, lora, generator)
        self.lora_B.bias = nn.Parameter(torch.zeros_like(self.lora_B.weight[:, 0]))

    def forward(self, x):
        return super().forward(x) + (self.scale * self.lora_B.bias).to(x.dtype)


@pytest.fixture(autouse=True)
def _in_the_tables():
    objectives = {"weighted": Weighted, "token_weighted": TokenWeighted, "doubled": Doubled}
    for name, objective in objectives.items():
        OBJECTIVES.add(name, objective)
    ADAPTER_KINDS.add("biased", Biased)
    yield
    for name in objectives:
        OBJECTIVES.remove(name)
    ADAPTER_KINDS.remove("biased")


class StopError(Exception):
    pass


def stop_at_step_4(trainer, *_):
    if trainer.global_step == 4:
        raise StopError


@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
@pytest.mark.parametrize(
    ("options", "other"),
    [({"objective": "weighted"}, {"objective": "sft"}), ({"adapter_kind": "biased"}, {"adapter_kind": "lora"})],
    ids=["objective", "adapter kind"],
)
def test_a_toy_fits_resumes_exports_and_generates(options, other, base_folder, tmp_path):
    rows = ROWS if "objective" in options else [row | {"weight": 1} for row in ROWS]
    settings = options | {"lr": 0.01, "batch_size": 3, "dtype": "float32", "micro_batch_tokens": 40}
    trainer = {"accelerator": "cpu", "max_epochs": 1}
    whole = lightning_lora.fit(base_folder, rows, out=tmp_path / "whole", trainer=trainer, **settings)
    stopping = trainer | {"callbacks": [LambdaCallback(on_train_batch_start=stop_at_step_4)]}
    with pytest.raises(StopError):
        lightning_lora.fit(base_folder, rows, out=tmp_path / "cut", trainer=stopping, **settings)
    with pytest.raises(UserError, match=f"{next(iter(other))} was"):
        lightning_lora.fit(out=tmp_path / "cut", resume=True, **other)
    resumed = lightning_lora.fit(out=tmp_path / "cut", resume=True)

    exported = lightning_lora.load(resumed.path / "checkpoints" / "last.ckpt").export(tmp_path / "exported")["out"]
    weights = load_file(whole.path / "adapter" / "adapter_model.safetensors")
    judge.assert_identical(load_file(f"{exported}/adapter_model.safetensors"), weights)
    biases = [tensor for name, tensor in weights.items() if name.endswith(BIAS)]
    assert bool(biases) == ("adapter_kind" in options) and all(bias.any() for bias in biases)

    stock = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base_folder), exported)
    tokenizer, expected = AutoTokenizer.from_pretrained(exported), []
    for prompt in ("Say 3", "Say something else"):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        stops = json.loads((tmp_path / "exported" / "generation_config.json").read_text())["eos_token_id"]
        answer = stock.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=stops)
        expected.append(tokenizer.decode(answer[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    assert resumed.generate(["Say 3", "Say something else"], max_new_tokens=6) == expected
    assert resumed.verify()["passed"]


def plain_gradients(module, rows, weights, tokens):
    twin = judge.peft_twin(tiny.model(), module.model)
    losses = (F.cross_entropy(twin(input_ids=ids[None]).logits[0, :-1], to[1:], reduction="none") for ids, to in rows)
    (sum((weight * loss).sum() for weight, loss in zip(weights, losses, strict=True)) / tokens).backward()
    return judge.gradients(twin)


@pytest.mark.parametrize("objective", ["weighted", "token_weighted", "doubled"])
@pytest.mark.parametrize("loader", ["ours", "padded"])
def test_extras_reach_the_objective_through_the_cache_packing_and_passes(objective, loader):
    rows = tiny.rows((9, 30, 14, 8), prefix=5)
    for_tokens = [torch.arange(len(ids)) / 7 + number for number, (ids, _) in enumerate(rows)]
    for_rows = [0.5, 2.0, 0.0, -1.0]
    if loader == "ours":
        records = [
            {"input_ids": ids.tolist(), "labels": labels.tolist()}
            | ({"advantages": each.tolist()} if objective == "token_weighted" else {"weight": weight})
            for (ids, labels), each, weight in zip(rows, for_tokens, for_rows, strict=True)
        ]
        data = InstructionDataModule(records, tokenizer=tiny.tokenizer(), val_fraction=0)
    else:
        advantages = nn.utils.rnn.pad_sequence(for_tokens, batch_first=True)
        data = runs.loader(tiny.padded(rows) | {"weight": torch.tensor(for_rows), "advantages": advantages})
    module, watch = (
        LoRAModule(tiny.model(), objective=objective, micro_batch_tokens=30, train_tokens=None),
        runs.Watch(),
    )
    judge.stir(module.model)
    weights = [each[1:] for each in for_tokens] if objective == "token_weighted" else for_rows
    tokens = sum(int((labels[1:] != -100).sum()) for _, labels in rows) * (1 + (objective == "doubled"))
    expected = plain_gradients(module, rows, weights, tokens)
    runs.trainer(watch).fit(module, data)
    judge.assert_same(watch.gradients[0], expected)


def test_a_row_without_the_objectives_column_is_named(base_folder):
    data = InstructionDataModule([*ROWS, {"prompt": "Hi", "completion": "Hello"}])
    with pytest.raises(UserError, match=r'train\[24\]: the row has no "weight"'):
        runs.trainer().fit(LoRAModule(base_folder, objective="weighted"), data)
