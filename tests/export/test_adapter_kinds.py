"""A new kind of adapter needs only its own classes and an entry in KINDS. A small DoRA is judged by stock PEFT."""

from contextlib import contextmanager
from dataclasses import dataclass

import peft
import pytest
import torch
import torch.nn.functional as F

from lightning_lora import PeftAdapterBundle
from lightning_lora._adapters.base import AdapterLayer
from lightning_lora._adapters.inject import KINDS, inject
from lightning_lora._adapters.lora import A, B, LoRA
from lightning_lora._export.bundle import install, saved_adapters
from lightning_lora._export.peft_check import export_problem
from lightning_lora._export.writer import Export
from lightning_lora.commands import merge, verify
from tests.exports import WEIGHTS, edit_tensors, load, logits

MAGNITUDE = "lora_magnitude_vector"
UP = "model.layers.1.mlp.up_proj"


@dataclass(frozen=True)
class DoRA(LoRA):
    tensor_names = (A, B, MAGNITUDE)
    peft_flags = ("use_dora",)

    def peft_config(self):
        return super().peft_config() | {"use_dora": True}

    def shapes(self, base_layer):
        return super().shapes(base_layer) | {MAGNITUDE: (base_layer.out_features,)}

    def build(self, base_layer, generator=None):
        return DoRALinear(base_layer, self)

    def weight_update(self, weight, tensors):
        direction = F.normalize(weight + super().weight_update(weight, tensors), dim=1)
        return tensors[MAGNITUDE][:, None] * direction - weight

    def factors(self, tensors):
        return [*super().factors(tensors), (tensors[MAGNITUDE][:, None], tensors[MAGNITUDE].new_ones(1, 1))]


class DoRALinear(AdapterLayer):
    """It starts from random tensors, which stand for trained ones."""

    def __init__(self, base_layer, dora):
        super().__init__(base_layer)
        self.dora, self.enabled = dora, True
        self.lora_A = torch.nn.Linear(base_layer.in_features, dora.rank, bias=False)
        self.lora_B = torch.nn.Linear(dora.rank, base_layer.out_features, bias=False)
        self.lora_magnitude_vector = torch.nn.Parameter(torch.rand(base_layer.out_features) + 0.5)

    @property
    def adapter(self):
        return self.dora

    @contextmanager
    def disabled(self):
        self.enabled = False
        yield
        self.enabled = True

    def forward(self, x):
        update = self.dora.weight_update(self.base_layer.weight, self.tensors())
        return self.base_layer(x) + F.linear(x, update) if self.enabled else self.base_layer(x)


@pytest.fixture(autouse=True)
def _listed(monkeypatch):
    monkeypatch.setattr("lightning_lora._adapters.inject.KINDS", [DoRA, *KINDS])


def test_it_exports_loads_merges_and_verifies(base_folder, tmp_path):
    model, folder = load(base_folder), tmp_path / "adapter"
    adapters = {"model.layers.0.self_attn.q_proj": DoRA(4, 8, rslora=True), UP: DoRA(2, 3, rslora=True)}
    inject(model, adapters)
    assert export_problem(model, str(base_folder), None) is None
    Export(model, str(base_folder), None, tokenizer=None, tokenizer_files={}, step=1).write(folder)

    bundle, restored = PeftAdapterBundle.load(folder), load(base_folder)
    assert saved_adapters(bundle, restored) == adapters
    inject(restored, adapters)
    install(bundle, restored)
    merge(folder, tmp_path / "merged")
    expected = logits(peft.PeftModel.from_pretrained(load(base_folder), folder))
    for found in (model, restored, load(tmp_path / "merged")):
        torch.testing.assert_close(logits(found), expected, atol=1e-4, rtol=1e-4)

    assert verify(folder)["passed"] and verify(tmp_path / "merged")["passed"]
    edit_tensors(folder / WEIGHTS, lambda tensors: tensors[f"base_model.model.{UP}.{MAGNITUDE}"].mul_(1.01))
    failed = {check["name"]: check["detail"] for check in verify(folder)["checks"] if check["passed"] is False}
    assert failed["layers"] == f"the update of {UP} is not the trained one"
