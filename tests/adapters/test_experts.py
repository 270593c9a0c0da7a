import pytest
import torch
import transformers
from bitsandbytes.functional import quantize_4bit

from lightning_lora import LoRAModule, SafeTensorsTeacher, load_base
from lightning_lora._models.experts import routes
from lightning_lora._models.nf4 import tensor as nf4
from lightning_lora._objectives.distillation.teacher import keep_float_experts
from lightning_lora.commands import plan, verify
from lightning_lora.errors import UserError
from tests import judge, runs, tiny
from tests.adapters import stock
from tests.exports import WEIGHTS, edit_tensors, logits

FAMILIES = ["qwen3_moe", "mixtral", "granitemoe", "deepseek_v3", "gpt_oss"]
BOTH = ["all-linear", "experts"]


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("name", FAMILIES)
def test_loss_and_gradients_equal_peft(name, quantize, tmp_path):
    folder = tiny.save_base(tmp_path / "base", name)
    module = LoRAModule(folder, targets=BOTH, rank=4, quantize=quantize, dtype="float32")
    base = stock.with_nf4_experts(tiny.model(name)) if quantize else tiny.model(name)
    stock.check_gradients(module, base, tmp_path / "adapter")
    assert "experts" in module.execution_path()["fused"]


@pytest.mark.parametrize(
    "options",
    [
        {"targets": "experts", "activation_checkpointing": True, "micro_batch_tokens": 30},
        {"targets": ["experts.down_proj", "mlp.gate"], "rslora": True},
        {"targets": ["q_proj", "experts"], "rank_pattern": {"gate_up_proj": 2}, "alpha_pattern": {"down_proj": 3}},
        {"targets": "attention", "quantize": "nf4"},
    ],
)
def test_any_choice_of_targets_equals_peft(options, tmp_path):
    base = stock.with_nf4_experts(tiny.model("mixtral")) if "quantize" in options else tiny.model("mixtral")
    stock.check_gradients(LoRAModule(tiny.model("mixtral"), **options), base, tmp_path)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_grouped_products_equal_peft_even_with_idle_experts(name, tmp_path, monkeypatch):
    monkeypatch.setattr(routes, "has_grouped_products", lambda *_: True)
    many = {"num_experts" if name == "qwen3_moe" else "num_local_experts": 32}
    module = LoRAModule(tiny.model(name, **many), targets=BOTH, rank=3, quantize="nf4")
    stock.check_gradients(module, stock.with_nf4_experts(tiny.model(name, **many)), tmp_path, tiny.rows([5, 4]))


def test_rows_that_round_an_expert_up_count_for_nothing(tmp_path, monkeypatch):
    route = routes.route
    monkeypatch.setattr(routes, "route", lambda chosen, count, _, **how: route(chosen, count, torch.bfloat16, **how))
    stock.check_gradients(LoRAModule(tiny.model("gpt_oss"), targets=BOTH), tiny.model("gpt_oss"), tmp_path)


def test_nothing_of_the_size_of_the_experts_is_saved_for_the_backward_pass():
    module = LoRAModule(tiny.model("mixtral", intermediate_size=512), targets="experts", rank=2, quantize="nf4")
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        module.training_step(tiny.padded(tiny.rows([6])))
    assert 0 < max(sizes) < 64 * 512  # one projection of one expert


def test_quantizing_in_parts_gives_what_bitsandbytes_does(monkeypatch):
    monkeypatch.setattr(nf4, "_VALUES_AT_ONCE", 640)
    weight = torch.randn(5, 66, 70)
    (packed, state), (expected, whole) = (
        nf4.quantize_in_parts(weight),
        quantize_4bit(weight, compress_statistics=True, quant_type="nf4"),
    )
    assert torch.equal(packed, expected) and torch.equal(state.absmax, whole.absmax) and state.offset == whole.offset


def test_experts_that_end_within_a_block_are_read_right():
    odd = {"hidden_size": 40, "moe_intermediate_size": 14, "head_dim": 16}
    base = stock.with_nf4_experts(tiny.model("qwen3_moe", **odd))
    base.set_experts_implementation("eager")
    module = LoRAModule(tiny.model("qwen3_moe", **odd), quantize="nf4")
    torch.testing.assert_close(logits(module), logits(base), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "quantize"), [("qwen3_moe", "nf4"), ("gpt_oss", "nf4"), ("granitemoe", None)])
def test_a_whole_run(name, quantize, tmp_path):
    base = tiny.save_base(tmp_path / "base", name)
    module = stock.check_whole_run(base, tmp_path, targets=BOTH, quantize=quantize)
    held = sum(p.nbytes for p in module.parameters())
    assert module.summary()["memory_bytes"] == pytest.approx(held, rel=0.01)
    assert LoRAModule(base, rank=4, targets=BOTH, quantize=quantize, dtype="float32").summary() == module.summary()

    def swap_two_experts(tensors):
        a, b = (tensors[key] for key in tensors if "layers.1." in key and ".experts.lora_" in key)
        a.copy_(a.unflatten(0, (4, -1))[[1, 0, 2, 3]].flatten(0, 1))
        b.copy_(b.unflatten(1, (-1, 4))[..., [1, 0, 2, 3]].flatten(1))

    edit_tensors(tmp_path / "adapter" / WEIGHTS, swap_two_experts)
    assert "layers" in [check["name"] for check in verify(tmp_path / "adapter")["checks"] if not check["passed"]]


def test_plan_puts_qwen3_30b_on_a_24_gb_card(tmp_path):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
    experts = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    transformers.Qwen3MoeConfig(vocab_size=151936, **sizes, **experts).save_pretrained(tmp_path)
    found = plan(str(tmp_path), quantize="nf4", dtype="bfloat16", memory_bytes=24 * 2**30)
    assert found["fits"] and 16e9 < found["parts"]["base"] < 17e9


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {}, "has no experts that take LoRA"),
        ("llama4", {}, "only the model's own code can run"),
        ("mixtral", {"dropout": 0.1}, "both dropout and LoRA on"),
        ("mixtral", {"dora": True}, "both dora and LoRA on"),
        ("mixtral", {"targets": "attention", "modules_to_save": ["experts"], "quantize": "nf4"}, "in NF4 cannot"),
    ],
)
def test_what_could_not_be_exported_is_refused(name, options, message):
    with pytest.raises(UserError, match=message):
        LoRAModule(tiny.model(name), **{"targets": "experts"} | options)


def test_a_state_dict_with_float_experts_loads_into_a_quantized_base(tmp_path):
    model, expected = (
        load_base(tiny.save_base(tmp_path, "mixtral"), quantize="nf4", dtype="float32"),
        tiny.model("mixtral"),
    )
    state = {key: value for key, value in model.state_dict().items() if ".experts." not in key}
    model.load_state_dict(state | {key: value for key, value in expected.state_dict().items() if ".experts." in key})
    torch.testing.assert_close(logits(model), logits(judge.round_to_nf4(expected)), atol=1e-4, rtol=1e-4)


def test_a_teachers_experts_are_quantized_unless_the_run_began_without_that(base_folder, tmp_path):
    def fit(teacher, steps, **resume):
        trainer = runs.trainer(max_steps=steps)
        trainer.fit(LoRAModule(base_folder, teacher=teacher), runs.loader(*[tiny.padded(tiny.rows())] * 2), **resume)
        return trainer

    folder = tiny.save_base(tmp_path, "mixtral")
    earlier, resumed, fresh = (SafeTensorsTeacher(folder, quantize="nf4", dtype="float32") for _ in range(3))
    keep_float_experts(earlier)
    fit(earlier, 1).save_checkpoint(tmp_path / "a.ckpt")
    fit(resumed, 2, ckpt_path=tmp_path / "a.ckpt")
    for teacher, rounded in ((resumed, judge.round_to_nf4), (fresh, stock.with_nf4_experts)):
        torch.testing.assert_close(logits(teacher.model), logits(rounded(tiny.model("mixtral"))), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"), [("qwen3_moe", {}), ("granitemoe", {"quantize": "nf4"}), ("gpt_oss", {"targets": BOTH})]
)
def test_an_adapter_for_experts_in_bfloat16_is_verified_in_float32(name, options, tmp_path):
    module = LoRAModule(tiny.save_base(tmp_path / "base", name), dtype="bfloat16", **options)
    stock.stir(module.model)
    module.save_adapter(tmp_path / "adapter")
    found = verify(tmp_path / "adapter")
    assert found["passed"] and found["drift"] < found["tolerance"] == 1e-3
