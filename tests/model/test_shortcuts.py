import pytest
import torch
from transformers.models.llama import modeling_llama

from lightning_lora import LoRAModule
from lightning_lora._forward import runner as _runner
from lightning_lora._forward.kernels import varlen
from lightning_lora._forward.kernels.find_fusions import find_shortcuts
from tests import judge, tiny
from tests.model.test_parity import check_one_step


def fused(model):
    block = LoRAModule(model).model.model.layers[0]
    names = {module: name for name, module in block.named_modules()}
    return {names.get(swap.owner, "rotary") for swap in find_shortcuts(block)}


def test_the_usual_parts_are_fused():
    norms = {"input_layernorm", "post_attention_layernorm", "self_attn"}
    assert fused(tiny.model()) == {*norms, "mlp", "rotary"}
    assert fused(tiny.model("gemma2")) > {*norms, "mlp", "rotary"}
    assert fused(tiny.model("cohere")) == {"mlp", "self_attn"}  # it centres its norms and interleaves its rotation


class ClampedMLP(modeling_llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=100)) * self.up_proj(x))


class DroppingMLP(modeling_llama.LlamaMLP):
    def forward(self, x):
        return torch.nn.functional.dropout(super().forward(x), 0.1, self.training)


class LateEpsRMSNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


@pytest.mark.parametrize(
    ("part", "kind"), [("mlp", ClampedMLP), ("mlp", DroppingMLP), ("input_layernorm", LateEpsRMSNorm)]
)
def test_a_part_that_only_looks_usual_is_left_alone(part, kind):
    model = tiny.model()
    getattr(model.model.layers[0], part).__class__ = kind
    assert part not in fused(model)


@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_fused_norms_use_their_weights(name):
    def model():
        built = tiny.model(name)
        for path, weight in built.named_parameters():
            if "norm" in path:
                weight.data += torch.linspace(-0.5, 0.5, len(weight))
        return built

    check_one_step(LoRAModule(model()), model(), tiny.rows())


def test_layers_that_are_computed_together_may_differ_in_rank_scale_and_input():
    patterns = {"rank_pattern": {"k_proj": 3, "up_proj": 5}, "alpha_pattern": {"v_proj": 7}}
    module, base = LoRAModule(tiny.model("qwen2"), **patterns), tiny.model("qwen2")
    judge.stir(module.model)
    twin = judge.peft_twin(base, module.model, **patterns)
    for side in (module.model, base):
        side.model.layers[1].self_attn.k_proj.register_forward_pre_hook(lambda _, args: args[0] * 2)
    module.training_step(tiny.padded(tiny.rows())).backward()
    judge.mean_loss(twin, tiny.rows()).backward()
    judge.assert_same(judge.gradients(module.model), judge.gradients(twin))


def test_a_norm_that_the_caller_unfreezes_gets_its_gradient():
    module = LoRAModule(tiny.model())
    twin = judge.peft_twin(tiny.model(), module.model)
    ours, theirs = (
        m.model.layers[0].input_layernorm.weight.requires_grad_() for m in (module.model, twin.base_model.model)
    )
    module.training_step(tiny.padded(tiny.rows())).backward()
    judge.mean_loss(twin, tiny.rows()).backward()
    torch.testing.assert_close(ours.grad, theirs.grad)


def test_after_a_pass_the_model_is_the_stock_one_again():
    stock, module = modeling_llama.apply_rotary_pos_emb, LoRAModule(tiny.model(), activation_checkpointing=True)
    module.training_step(tiny.padded(tiny.rows())).backward()
    assert modeling_llama.apply_rotary_pos_emb is stock
    assert not [part for part in module.modules() if "forward" in vars(part)]


@pytest.mark.parametrize("lengths", [(23, 5, 14, 31), (4,)])
def test_filling_a_pass_up_for_bf16_kernels_changes_nothing(lengths, monkeypatch):
    monkeypatch.setattr(_runner, "matmul_dtype", lambda _: torch.bfloat16)
    module, widths = LoRAModule(tiny.model("gpt2")), []
    module.model.get_input_embeddings().register_forward_hook(lambda _, args, __: widths.append(args[0].shape[1]))
    check_one_step(module, tiny.model("gpt2"), tiny.rows(lengths, prefix=3))
    assert {width % 32 for width in widths} == {0}


def varlen_kernel(aligned_at_end):
    """As torch describes its CUDA kernel."""

    def kernel(query, key, value, query_ends, key_ends, most_queries, most_keys, *, scale, window_size):
        assert window_size == (-1, 0) and query_ends.dtype == torch.int32
        assert (most_queries, most_keys) == (query_ends.diff().max(), key_ends.diff().max())
        rows = []
        for q, k, v in zip(
            query.split(query_ends.diff().tolist()),
            *(x.split(key_ends.diff().tolist()) for x in (key, value)),
            strict=True,
        ):
            future = torch.full((len(q), len(k)), -torch.inf).triu(1 + aligned_at_end * (len(k) - len(q)))
            rows.append(
                torch.einsum("hqk,khd->qhd", (torch.einsum("qhd,khd->hqk", q, k) * scale + future).softmax(-1), v)
            )
        return torch.cat(rows)

    return kernel


@pytest.mark.parametrize("right", [True, False])
def test_a_variable_length_kernel_is_used_only_if_it_is_right(right, monkeypatch, caplog):
    monkeypatch.setattr(pytest.importorskip("torch.nn.attention.varlen"), "varlen_attn", varlen_kernel(right))
    module = LoRAModule(tiny.model(), activation_checkpointing=True)
    exact = varlen.cache(varlen.is_exact.__wrapped__)
    monkeypatch.setattr(
        varlen, "serves", lambda query, _: torch.is_grad_enabled() and exact(query.device, query.dtype, 16)
    )
    check_one_step(module, tiny.model(), tiny.rows(prefix=12))
    assert ("row by row" not in caplog.text) == right == exact(torch.device("cpu"), torch.float32, 16)
