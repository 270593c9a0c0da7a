import pytest
import torch
import torch.nn.functional as F

from benchmarks.architectures.check import _run_model_card
from lightning_lora import LoRAModule, apply_lora
from lightning_lora.commands import verify
from lightning_lora.errors import UserError
from tests import judge, runs, tiny
from tests.adapters import stock
from tests.exports import WEIGHTS, edit_tensors, logits


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"activation_checkpointing": True, "micro_batch_tokens": 30}),
        ("llama", {"quantize": "nf4", "rslora": True, "rank_pattern": {"up_proj": 2}}),
        ("qwen2", {"targets": ["attention", "lm_head"]}),  # with biases, and tied
        ("gpt2", {}),
        ("falcon", {}),  # whose layers are no plain Linear
    ],
)
def test_loss_and_gradients_equal_peft(name, options, tmp_path):
    base = judge.round_to_nf4(tiny.model(name)) if "quantize" in options else tiny.model(name)
    stock.check_gradients(LoRAModule(tiny.model(name), dora=True, **options), base, tmp_path)


def test_it_starts_as_the_base_stays_fused_and_can_be_disabled():
    module, expected = LoRAModule(tiny.model("qwen2"), dora=True), logits(tiny.model("qwen2"))
    torch.testing.assert_close(logits(module), expected)
    assert module.execution_path() == LoRAModule(tiny.model("qwen2")).execution_path()
    stock.stir(module.model)
    with module.adapter_disabled():
        torch.testing.assert_close(logits(module), expected)
    assert not torch.allclose(logits(module), expected, atol=0.01)


def test_dropout_drops_what_peft_does(tmp_path, monkeypatch):
    def every_other_feature(x, p=0.5, training=True, inplace=False):
        return x * (torch.arange(x.shape[-1]) % 2) / (1 - p) if p and training else x

    monkeypatch.setattr(F, "dropout", every_other_feature)
    stock.check_gradients(LoRAModule(tiny.model("qwen2"), dora=True, dropout=0.25), tiny.model("qwen2"), tmp_path)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_are_near_peft_in_float32(dtype, tmp_path):
    stock.check_gradients(LoRAModule(tiny.model(), dora=True, dtype=dtype), tiny.model(), tmp_path, tolerance=0.12)


def test_a_row_of_zeros_stays_finite():
    model = torch.nn.Sequential(torch.nn.Linear(8, 4, bias=False))
    model[0].weight.data[1] = 0
    out = apply_lora(model, rank=2, dora=True)(torch.ones(3, 8))
    out.sum().backward()
    assert out.isfinite().all() and all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_a_whole_run_in_nf4(base_folder, tmp_path, caplog):
    stock.check_whole_run(base_folder, tmp_path, dora=True, quantize="nf4")
    assert "DoRA's magnitudes. PEFT loads that; vLLM and llama.cpp need a merged model" in caplog.text

    up = "model.layers.1.mlp.up_proj"
    edit_tensors(tmp_path / "adapter" / WEIGHTS, lambda t: t[f"base_model.model.{up}.lora_magnitude_vector"].mul_(1.01))
    failed = {check["name"]: check["detail"] for check in verify(tmp_path / "adapter")["checks"] if not check["passed"]}
    assert failed["layers"] == f"the update of {up} is not the trained one"
    with pytest.raises(UserError, match="dora"):
        module = LoRAModule(base_folder, rank=4, quantize="nf4")
        runs.trainer().fit(module, runs.loader(tiny.padded(tiny.rows())), ckpt_path=tmp_path / "1.ckpt")


def test_the_cards_code_gives_the_trained_model_on_an_nf4_base(tmp_path):
    module = LoRAModule(
        tiny.save_base(tmp_path / "base", intermediate_size=128), dora=True, quantize="nf4", dtype="float32"
    )
    stock.stir(module.model)
    module.save_adapter(tmp_path / "adapter")
    torch.testing.assert_close(
        logits(_run_model_card(tmp_path / "adapter")), logits(module.eval()), atol=1e-3, rtol=1e-3
    )
