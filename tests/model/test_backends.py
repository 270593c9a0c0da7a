"""What goes wrong on GPUs that no test has run on, with their faults put into a CPU's kernels."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_lora import LoRAModule
from lightning_lora._adapters import lora_matmul
from lightning_lora._forward.kernels import attention
from lightning_lora._hub.source import ModelSource
from lightning_lora._models import hybrid_kernels
from lightning_lora._models.experts import routes
from lightning_lora._models.load import load_weights
from lightning_lora._models.nf4.tensor import NF4Tensor
from lightning_lora._objectives import chunked
from lightning_lora._system import devices, products
from lightning_lora._training import auto_settings
from lightning_lora.callbacks import GracefulCheckpoint
from lightning_lora.errors import UserError
from tests import judge, runs, tiny

ROWS = tiny.rows(prefix=12)


def fit(module, *callbacks):
    runs.trainer(*callbacks).fit(module, runs.loader(tiny.padded(ROWS)))


class IgnoringSlices(TorchDispatchMode):
    """As on macOS 14, a matmul writes nothing into a part of another tensor."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        out = (kwargs or {}).get("out", args[0] if operation is torch.ops.aten.addmm_.default else None)
        is_matmul = operation.overloadpacket.__name__ in ("mm", "addmm", "addmm_", "bmm")
        if is_matmul and out is not None and (out.storage_offset() or not out.is_contiguous()):
            return out.zero_()
        return operation(*args, **kwargs or {})


def test_no_matmul_writes_into_a_slice(monkeypatch):
    monkeypatch.setattr(chunked, "chunk_positions", lambda *_: 16)
    module = LoRAModule(tiny.model())
    judge.stir(module.model)
    with IgnoringSlices():
        module.training_step(tiny.padded(ROWS)).backward()
    twin = judge.peft_twin(tiny.model(), module.model)
    judge.mean_loss(twin, ROWS).backward()
    judge.assert_same(judge.gradients(module.model), judge.gradients(twin))


def losing_a_gradient(function, index):
    def backward(*args):
        gradients = list(function(*args))
        gradients[index] = torch.zeros_like(gradients[index])
        return tuple(gradients)

    return backward


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", ["adapter", "head", "experts"])
def test_a_backward_pass_that_is_wrong_on_the_device_stops_the_run_before_its_first_step(fault, dtype, monkeypatch):
    if fault == "adapter":
        wrong = losing_a_gradient(lora_matmul._LoRAMatmul.backward, 3)
        monkeypatch.setattr(lora_matmul._LoRAMatmul, "backward", staticmethod(wrong))
    elif fault == "head":
        monkeypatch.setattr(chunked.Logits, "backward_", losing_a_gradient(chunked.Logits.backward_, 0))
    else:
        monkeypatch.setattr(routes.OneExpert, "outer", lambda _, left, right: 0.5 * left.T @ right)
    model, watch = tiny.model("mixtral", num_hidden_layers=4), runs.Watch()
    with pytest.raises(UserError, match=rf"On cpu in {dtype}, the gradient of model\.layers\.[01]\..* is \d+% away"):
        fit(LoRAModule(model, targets=["all-linear", "experts"], dtype=dtype), watch)
    assert not watch.gradients


def test_the_check_leaves_the_weights_and_the_generator_as_they_were():
    module = LoRAModule(tiny.model(num_hidden_layers=3), lr=0, dropout=0.1)
    before, state = runs.weights(module), torch.get_rng_state()
    runs.trainer(limit_train_batches=0).fit(module, runs.loader(tiny.padded(ROWS)))
    judge.assert_identical(runs.weights(module), before)
    assert torch.equal(torch.get_rng_state(), state) and all(p.grad is None for p in module.parameters())


def test_a_trial_that_fails_in_our_own_code_is_not_blamed_on_the_model(monkeypatch):
    def broken(*_):
        raise NotImplementedError("no such operator on this device")

    monkeypatch.setattr(attention, "_attend_packed", broken)
    why = LoRAModule(tiny.model()).execution_path()["slower_because"]
    assert "no such operator on this device" in why and "mixes tokens" not in why


@pytest.mark.parametrize("name", ["llama", "opt"])
def test_cudnn_is_kept_out_of_passes_recomputation_and_decoding(name, tmp_path, monkeypatch):
    sdpa, allowed = F.scaled_dot_product_attention, []

    def watched(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    module = LoRAModule(tiny.save_base(tmp_path, name), activation_checkpointing=True)
    fit(module)
    in_training = len(allowed)
    module.generate("Hi", max_new_tokens=2)
    runs.trainer().predict(module, runs.loader(["Hi", "Ho"]))
    assert 0 < in_training < len(allowed) and not any(allowed)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("major", "is_fused"), [(8, False), (9, True), (10, True), (12, False)])
def test_experts_are_grouped_only_where_torch_has_one_kernel_for_it(major, is_fused, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    assert devices.has_fused_grouped_mm(torch.device("cuda")) == is_fused


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_a_decoded_token_dequantizes_only_its_own_experts(name, monkeypatch):
    many = {"num_experts" if name == "qwen3_moe" else "num_local_experts": 32}
    module = LoRAModule(tiny.model(name, **many), targets=["q_proj", "experts"], quantize="nf4")
    judge.stir(module.model)
    ids, sizes, blocks = torch.tensor([[5, 9]]), [], NF4Tensor._blocks
    with torch.no_grad():
        expected = module(input_ids=ids).logits
        monkeypatch.setattr(routes, "has_grouped_products", lambda *_: True)
        monkeypatch.setattr(NF4Tensor, "_blocks", lambda *a: sizes.append(2 * a[1].numel()) or blocks(*a))
        torch.testing.assert_close(module(input_ids=ids).logits, expected, atol=1e-5, rtol=1e-4)
    one_expert = module.model.model.layers[0].mlp.experts.gate_up_proj.base_layer.shape[1:].numel()
    assert max(sizes) == 2 * 2 * one_expert  # two tokens, with two choices each


def test_token_counts_are_rounded_on_mps_in_any_dtype():
    assert devices.compiles_each_shape(torch.device("mps"), torch.float32)
    assert not devices.compiles_each_shape(torch.device("cuda"), torch.bfloat16)


def test_a_hybrid_that_loads_through_the_host_gets_the_kernels_of_its_device(tmp_path, monkeypatch):
    chosen, kind = [], transformers.PreTrainedModel
    monkeypatch.setattr(kind, "use_kernels", True)
    monkeypatch.setattr(kind, "set_use_kernels", lambda *_, **options: chosen.append(options.get("device_map")))
    source = ModelSource(str(tiny.save_base(tmp_path, "qwen3_5")))
    load_weights(source, None, torch.float32, torch.device("cuda", 1), on_host=True)
    assert {"": torch.device("cuda", 1)} in chosen


def test_on_a_gpu_training_hears_that_a_hybrid_lacks_its_kernels(monkeypatch):
    heard, logger = [], transformers.logging.get_logger("transformers.integrations.hub_kernels")
    module = LoRAModule(tiny.model("qwen3_5"))
    monkeypatch.setattr(hybrid_kernels, "device_of", lambda _: torch.device("cuda"))
    monkeypatch.setattr(logger, "handle", lambda record: heard.append(record.getMessage()))
    fit(module)
    assert any("falling back to its reference PyTorch implementation" in message for message in heard)


def test_onednn_gives_the_gradients_of_mkl_and_a_resume_keeps_the_choice(monkeypatch, tmp_path):
    monkeypatch.setattr(products, "_SMALLEST_WEIGHT", 1)
    calls, convolve = [], F.conv_transpose2d
    monkeypatch.setattr(F, "conv_transpose2d", lambda *args: calls.append(1) or convolve(*args))

    def train(is_faster, *callbacks, steps=2, **options):
        monkeypatch.setattr(auto_settings, "is_onednn_faster", lambda _: is_faster)
        calls.clear()
        torch.manual_seed(0)
        module, watch = LoRAModule(tiny.model("qwen2"), lr=1e-2), runs.Watch()
        trainer = runs.trainer(watch, *callbacks, max_steps=steps)
        trainer.fit(module, runs.loader(*[tiny.padded(ROWS)] * 2), **options)
        return watch.gradients[-1], runs.weights(module), bool(calls)

    mkl, onednn = train(False), train(True)
    judge.assert_same(onednn[0], mkl[0], 1e-3)
    train(True, GracefulCheckpoint(tmp_path), steps=1)
    resumed = train(False, ckpt_path=tmp_path / "last.ckpt")
    judge.assert_identical(resumed[1], onednn[1])
    assert (mkl[2], onednn[2], resumed[2]) == (False, True, True)
