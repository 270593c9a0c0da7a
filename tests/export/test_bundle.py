import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from lightning_lora import PeftAdapterBundle, apply_lora
from lightning_lora.errors import UserError
from tests import judge, tiny

PATH = "model.layers.1.self_attn.k_proj"


def test_raw_matrices_load_in_peft_and_come_back(tmp_path):
    a, b = torch.randn(64, 4).T.bfloat16(), torch.randn(32, 4).numpy()
    bundle = PeftAdapterBundle(4, 12, "some/base")
    bundle.add_raw(PATH, a, b)
    bundle.save(tmp_path)
    delta = peft.PeftModel.from_pretrained(tiny.model(), tmp_path).model.get_submodule(PATH).get_delta_weight("default")
    torch.testing.assert_close(delta, 3 * torch.from_numpy(b) @ a.float())
    loaded = PeftAdapterBundle.load(tmp_path)
    assert (len(loaded), loaded.rank, loaded.alpha, loaded.base_model) == (1, 4, 12, "some/base")
    judge.assert_identical(loaded[PATH][:2], (a.float(), torch.from_numpy(b)))


def test_a_layer_keeps_its_own_scale(tmp_path):
    model, bundle = apply_lora(tiny.model(), rank=4, alpha=5, rslora=True, targets=[PATH]), PeftAdapterBundle(4, 32)
    judge.stir(model)
    bundle.add(PATH, model.get_submodule(PATH))
    loaded = peft.PeftModel.from_pretrained(tiny.model(), bundle.save(tmp_path))
    assert judge.mean_loss(loaded, tiny.rows()).item() == pytest.approx(judge.mean_loss(model, tiny.rows()).item())


def test_an_empty_bundle_saves_both_files(tmp_path):
    PeftAdapterBundle(8, 16).save(tmp_path / "new")
    assert load_file(tmp_path / "new/adapter_model.safetensors") == {}
    assert json.loads((tmp_path / "new/adapter_config.json").read_text())["r"] == 8
    assert len(PeftAdapterBundle.load(tmp_path / "new")) == 0


@pytest.mark.parametrize(("a", "b"), [((64, 4), (32, 4)), ((4, 64), (4, 32)), ((4,), (32, 4)), ((8, 64), (32, 8))])
def test_a_wrong_shape_is_refused(a, b):
    bundle = PeftAdapterBundle(4, 8)
    with pytest.raises(UserError, match=r"A must have shape \[4, d_in\]"):
        bundle.add_raw(PATH, torch.ones(a), torch.ones(b))
    assert len(bundle) == 0
