import json
import shutil

import pytest
import torch

from lightning_lora._adapters.lora import LoRALinear
from lightning_lora._models.nf4.linear import NF4Linear
from lightning_lora.commands import merge, verify
from lightning_lora.errors import UserError
from tests import tiny
from tests.exports import WEIGHTS, edit_json, edit_tensors, trained

B = "base_model.model.model.layers.1.self_attn.k_proj.lora_B.weight"


def failed(folder, **options):
    found = verify(folder, **options)
    names = {check["name"] for check in found["checks"] if check["passed"] is False}
    assert found["passed"] == (not names)
    json.dumps(found, allow_nan=False)
    return names


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "bfloat16"}, {"quantize": "nf4"}, {"dtype": "bfloat16", "quantize": "nf4"}], ids=str
)
def test_an_honest_export_passes_every_check_with_none_of_our_layers(options, tmp_path, monkeypatch):
    adapter = trained(**options).adapter
    merge(adapter, tmp_path)
    for layer in (LoRALinear, NF4Linear):
        monkeypatch.delattr(layer, "forward")
    for folder in (adapter, tmp_path):
        found = verify(folder)
        assert all(check["passed"] for check in found["checks"])
        assert found["drift"] < found["tolerance"] / 5 and found["drift"] < found["effect"] / 10


def tensors(change):
    return lambda folder: edit_tensors(folder / WEIGHTS, change)


def config(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


def replace_in(name, old, new):
    def damage(folder):
        text = (folder / name).read_text()
        assert old in text
        (folder / name).write_text(text.replace(old, new))

    return damage


def swap_two_tokens(folder):
    content = json.loads((folder / "tokenizer.json").read_text())
    words = content["model"]["vocab"]
    words["q"], words["z"] = words["z"], words["q"]
    edit_json(folder / "tokenizer.json", **content)


def compiled_keys(stored):
    stored.update({key.replace("model.layers", "_orig_mod.model.layers"): stored.pop(key) for key in list(stored)})


DAMAGE = {
    "keys of torch.compile": (tensors(compiled_keys), {"keys", "outputs", "effect"}),
    "a lost key": (tensors(lambda t: t.pop(B)), {"keys", "layers"}),
    "a stray key": (tensors(lambda t: t.update({B.replace("layers.1", "layers.9"): t[B].clone()})), {"keys"}),
    "one layer a little off": (tensors(lambda t: t[B].mul_(1.01)), {"layers"}),
    "a NaN": (tensors(lambda t: t[B].fill_(torch.nan)), {"layers", "outputs"}),
    "untrained matrices": (tensors(lambda t: [v.zero_() for k, v in t.items() if "lora_B" in k]), {"effect"}),
    "another alpha": (config(lora_alpha=16), {"layers", "outputs"}),
    "rsLoRA turned on": (config(use_rslora=True), {"layers", "outputs"}),
    "fewer targets": (config(target_modules=["q_proj"]), {"keys", "layers", "outputs"}),
    "another rank": (config(r=8), {"keys"}),
    "a cut file": (lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-9]), {"keys"}),
    "only a pickle": (lambda f: (f / WEIGHTS).rename(f / "adapter_model.bin"), {"keys"}),
    "another template": (replace_in("chat_template.jinja", "{{ m.content }}", " {{ m.content }}"), {"template"}),
    "no template": (lambda f: (f / "chat_template.jinja").unlink(), {"template"}),
    "another vocabulary": (swap_two_tokens, {"tokenizer"}),
    "no tokenizer": (lambda f: [file.unlink() for file in f.glob("tokenizer*")], {"tokenizer"}),
    "another stop token": (lambda f: edit_json(f / "generation_config.json", eos_token_id=1), {"stop token"}),
    "no probe": (lambda f: (f / "probe.json").unlink(), {"probe"}),
    "a cut probe": (lambda f: edit_json(f / "probe.json", tuned=[[0.0]]), {"probe"}),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_quiet_damage_to_an_adapter_is_caught(name, tmp_path):
    damage, expected = DAMAGE[name]
    damage(folder := shutil.copytree(trained().adapter, tmp_path / "adapter"))
    assert failed(folder) >= expected


def test_another_base_of_the_same_shape_is_caught_and_a_moved_one_passes(tmp_path):
    run = trained()
    assert "base" in failed(run.adapter, base=tiny.save_base(tmp_path / "other", seed=1))
    assert not failed(run.adapter, base=shutil.copytree(run.base, tmp_path / "moved"))


def test_quiet_damage_to_a_merged_model_is_caught(tmp_path):
    run, weights = trained(), "model.safetensors"
    merge(run.adapter, tmp_path / "merged")
    for number, (damage, expected) in enumerate(
        [
            (lambda f: shutil.copy(run.base / weights, f), {"files", "outputs", "effect"}),
            (lambda f: edit_tensors(f / weights, lambda t: t["lm_head.weight"][5, 5].add_(1e-4)), {"files"}),
            (lambda f: edit_tensors(f / weights, lambda t: t.pop("model.norm.weight")), {"files", "keys"}),
            (lambda f: (f / weights).unlink(), {"files", "keys"}),
            (lambda f: edit_json(f / "config.json", rms_norm_eps=0.01), {"outputs"}),
            (lambda f: (f / "generation_config.json").unlink(), {"stop token"}),
            (lambda f: (f / "chat_template.jinja").unlink(), {"template"}),
        ]
    ):
        damage(folder := shutil.copytree(tmp_path / "merged", tmp_path / str(number)))
        assert failed(folder) >= expected, number


def test_a_run_that_learned_nothing_fails():
    assert failed(trained(lr=0.0).adapter) == {"effect"}


def test_the_probe_holds_nothing_of_the_data():
    ids = json.loads((trained().adapter / "probe.json").read_text())["input_ids"]
    text = tiny.tokenizer().decode(ids)
    assert "Name a river" in text and "France" not in text


def test_a_plain_model_has_nothing_to_check():
    with pytest.raises(UserError, match="nothing to check"):
        verify(trained().base)
