import copy
import pickle
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama

from lightning_lora import LoRAModule, apply_lora, lora_state_dict
from lightning_lora._forward import runner as _runner
from lightning_lora._forward.kernels import rope, varlen
from tests import judge, runs, tiny
from tests.model.test_parity import check_one_step


def fused(model):
    """The parts of a block that run fused. Layers that run together count as their parent."""
    block = LoRAModule(model).model.model.layers[0]
    patches = {path: vars(part).get("forward") for path, part in block.named_modules() if path}
    return {"rotary" if patch.name == "rotary" else path.split(".")[0] for path, patch in patches.items() if patch}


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


def forwards(model):
    return [vars(part).get("forward") for part in model.modules()]


def test_a_pass_rewrites_no_forward_and_nothing_in_transformers():
    stock, module = modeling_llama.apply_rotary_pos_emb, LoRAModule(tiny.model(), activation_checkpointing=True)
    installed, seen = forwards(module), []

    def look(*_):
        seen.append((modeling_llama.apply_rotary_pos_emb is stock, forwards(module) == installed))

    module.model.model.layers[0].self_attn.k_proj.register_forward_hook(look)
    module.training_step(tiny.padded(tiny.rows())).backward()
    look()
    assert seen == [(True, True)] * 3  # in the pass, in its recomputation, and after it


def test_outside_a_pass_the_model_gives_the_stock_bits_even_while_another_thread_is_in_one():
    module, ids = LoRAModule(tiny.model().bfloat16()), tiny.rows()[0][0][None]
    stock = apply_lora(tiny.model().bfloat16())
    during = []

    def call_from_another_thread(*_):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                during.append(pool.submit(lambda: module(ids).logits).result())

    judge.stir(module.model)
    stock.load_state_dict(lora_state_dict(module.model), strict=False)
    with module.model.model.layers[1].self_attn.k_proj.register_forward_hook(call_from_another_thread):
        loss = module.training_step(tiny.padded(tiny.rows()))
    judge.assert_identical([*during, module(ids).logits], [stock(ids).logits] * 2)
    assert loss == module.training_step(tiny.padded(tiny.rows()))


def test_the_fused_rotation_is_the_one_that_runs(monkeypatch):
    module, calls, rotary = LoRAModule(tiny.model()), [], rope.rotary
    monkeypatch.setattr(rope, "rotary", lambda *args: calls.append(1) or rotary(*args))
    module.training_step(tiny.padded(tiny.rows()))
    assert len(calls) == 2, "transformers' attention no longer rotates as _system/transformers_internals.py expects"


def test_compiled_blocks_give_the_same_gradients():
    plain, batch = LoRAModule(tiny.model()), tiny.padded(tiny.rows((9,)))
    judge.stir(plain.model)
    compiled = copy.deepcopy(plain)
    for block in compiled.model.model.layers:
        block.self_attn.compile(backend="eager")
    for module in (plain, compiled):
        module.training_step(batch).backward()
    judge.assert_same(judge.gradients(compiled.model), judge.gradients(plain.model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_after_a_run_trains_its_own_weights(duplicate):
    module = LoRAModule(tiny.model(), activation_checkpointing=True)
    runs.trainer().fit(module, runs.loader(tiny.padded(tiny.rows())))
    module.zero_grad()
    twin = duplicate(module)
    twin.training_step(tiny.padded(tiny.rows())).backward()
    assert all(parameter.grad is None for parameter in module.parameters())
    module.training_step(tiny.padded(tiny.rows())).backward()
    judge.assert_identical(judge.gradients(twin.model), judge.gradients(module.model))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_that_was_turned_on_in_transformers_is_taken_over(reentrant):
    module = LoRAModule(tiny.model())
    module.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_one_step(module, tiny.model(), tiny.rows())
    assert module.memory_settings["activation_checkpointing"] is True


@pytest.mark.parametrize("lengths", [(23, 5, 14, 31), (4,)])
def test_filling_a_pass_up_for_bf16_kernels_changes_nothing(lengths, monkeypatch):
    monkeypatch.setattr(_runner, "matmul_dtype", lambda _: torch.bfloat16)
    module, widths = LoRAModule(tiny.model("gpt2")), []

    def note_width(_, args, __):
        if module.model.training:  # the plain pass of the check is not filled up
            widths.append(args[0].shape[1])

    module.model.get_input_embeddings().register_forward_hook(note_width)
    check_one_step(module, tiny.model("gpt2"), tiny.rows(lengths, prefix=3))
    assert {width % 32 for width in widths} == {0}


def varlen_kernel(aligned_at_end):
    """As torch describes its CUDA kernel."""

    def kernel(query, key, value, query_ends, key_ends, most_queries, most_keys, *, scale, window_size):
        assert window_size[1] == 0 and query_ends.dtype == torch.int32
        assert (most_queries, most_keys) == (query_ends.diff().max(), key_ends.diff().max())
        rows = []
        for q, k, v in zip(
            query.split(query_ends.diff().tolist()),
            *(x.split(key_ends.diff().tolist()) for x in (key, value)),
            strict=True,
        ):
            future = torch.full((len(q), len(k)), -torch.inf).triu(1 + aligned_at_end * (len(k) - len(q)))
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
            if window_size[0] >= 0:
                future += torch.full_like(future, -torch.inf).tril(len(k) - len(q) - window_size[0] - 1)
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
        varlen, "is_usable", lambda query, _: torch.is_grad_enabled() and exact(query.device, query.dtype, 16)
    )
    check_one_step(module, tiny.model(), tiny.rows(prefix=12))
    assert ("row by row" not in caplog.text) == right == exact(torch.device("cpu"), torch.float32, 16)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_sliding_window_takes_the_variable_length_kernel(checkpointing, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torch.nn.attention.varlen"), "varlen_attn", varlen_kernel(True))
    module = LoRAModule(tiny.model("mistral"), activation_checkpointing=checkpointing)
    monkeypatch.setattr(varlen, "is_usable", lambda *_: True)
    check_one_step(module, tiny.model("mistral"), tiny.rows(prefix=12))
    assert module.execution_path()["attention"] == ["varlen"]


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu2"])
@pytest.mark.parametrize("targets", ["all-linear", "down_proj"])
def test_a_gate_with_any_activation_equals_peft(activation, targets):
    module = LoRAModule(tiny.model(hidden_act=activation), targets=targets, activation_checkpointing=True)
    check_one_step(module, tiny.model(hidden_act=activation), tiny.rows())


def test_a_hook_may_change_the_output_of_a_norm_or_a_projection_in_place():
    module, base = LoRAModule(tiny.model()), tiny.model()
    judge.stir(module.model)
    twin = judge.peft_twin(base, module.model)
    for block in (module.model.model.layers[1], base.model.layers[1]):
        for part in (block.input_layernorm, block.self_attn.o_proj, block.mlp.down_proj):
            part.register_forward_hook(lambda _, __, output: output.mul_(2))
    module.training_step(tiny.padded(tiny.rows())).backward()
    judge.mean_loss(twin, tiny.rows()).backward()
    judge.assert_same(judge.gradients(module.model), judge.gradients(twin))


class BaseProducts(TorchDispatchMode):
    """The names of the base's layers, each time that one's weight is multiplied."""

    def __init__(self, model):
        super().__init__()
        self.names, self.used = {p.data_ptr(): name for name, p in model.named_parameters() if not p.requires_grad}, []

    def __torch_dispatch__(self, func, types, args, kwargs=None):
        if "mm" in str(func) and args[-1].data_ptr() in self.names:
            self.used.append(self.names[args[-1].data_ptr()].replace(".base_layer", "").split(".")[-2])
        return func(*args, **kwargs or {})


def products_of_backward(module):
    loss = module.training_step(tiny.padded(tiny.rows()))
    with BaseProducts(module.model) as products:
        loss.backward()
    return Counter(products.used)


def test_recomputing_a_block_leaves_out_its_last_product():
    plain, recomputed = (
        products_of_backward(LoRAModule(tiny.model(), activation_checkpointing=on)) for on in (False, True)
    )
    assert recomputed - plain == {f"{name}_proj": 2 for name in ("q", "k", "v", "o", "gate", "up")}


def test_no_gradient_is_taken_below_the_first_adapter():
    assert products_of_backward(LoRAModule(tiny.model(), targets="layers.1.self_attn.o_proj")).keys() == {
        "gate_proj",
        "up_proj",
        "down_proj",
    }
