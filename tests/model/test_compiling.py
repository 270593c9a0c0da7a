"""Compiled kernels are checked on first use. The tests trace them as torch.compile does, but generate no code."""

from functools import partial

import pytest
import torch

from lightning_lora import LoRAModule
from lightning_lora._forward.kernels.compiling import Compiler
from lightning_lora._training.auto_settings import MemoryConfig
from tests import judge, tiny
from tests.model.test_parity import check_one_step

pytestmark = pytest.mark.slow


@pytest.fixture
def compile_with(monkeypatch):
    return lambda compile: monkeypatch.setattr(Compiler, "default", lambda: Compiler(compile))


def test_traced_kernels_equal_peft_under_checkpointing(compile_with, caplog):
    torch.compiler.reset()
    compile_with(partial(torch.compile, dynamic=True, fullgraph=True, backend="aot_eager"))
    module = LoRAModule(tiny.model("gemma2"), compile_kernels=True, activation_checkpointing=True)
    check_one_step(module, tiny.model("gemma2"), tiny.rows(prefix=5))
    assert "Compiling the" in caplog.text and "uncompiled" not in caplog.text


@pytest.mark.parametrize("name", ["qwen3", "granite", "phi"])
def test_the_kernels_for_compiling_equal_peft(name, compile_with):
    compiled = []
    compile_with(lambda kernel: compiled.append(kernel.__name__) or kernel)
    check_one_step(LoRAModule(tiny.model(name), compile_kernels=True), tiny.model(name), tiny.rows())
    assert "_fused_cross_entropy" in compiled


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"train_tokens": list(range(256))}])
def test_the_fused_loss_equals_the_plain_one(options, compile_with):
    compile_with(lambda kernel: kernel)
    plain, fused = (LoRAModule(tiny.model(), compile_kernels=on, **options) for on in (False, True))
    judge.stir(plain.model)
    fused.load_state_dict(plain.state_dict())
    for module in (plain, fused):
        module.training_step(tiny.padded(tiny.rows())).backward()
    found, expected = ({n: p.grad for n, p in m.named_parameters() if p.requires_grad} for m in (fused, plain))
    judge.assert_same(found, expected, 1e-2 if "dtype" in options else 1e-5)


def failing(kernel):
    def run(*_):
        raise RuntimeError("Failed to find C compiler.\nMore lines")

    return run


def wrong_in_backward(kernel):
    return (lambda *args: kernel(*args) * 1.01) if kernel.__name__ == "_input_gradient" else kernel


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("compile", "cause"), [(failing, "Failed to find C compiler"), (wrong_in_backward, "input_gradient differs")]
)
def test_a_kernel_that_fails_or_is_wrong_is_named_and_never_used(compile, cause, checkpointing, compile_with, caplog):
    compile_with(compile)
    module = LoRAModule(tiny.model(), compile_kernels=True, activation_checkpointing=checkpointing)
    check_one_step(module, tiny.model(), tiny.rows())
    assert cause in caplog.text and "More lines" not in caplog.text


def test_auto_compiles_only_on_cuda_and_not_for_a_small_model():
    config = MemoryConfig("auto", "auto", True, "auto", "auto", "auto")
    small, wide = tiny.model(), tiny.model(hidden_size=1024, num_hidden_layers=1)
    cases = [(wide, "cuda"), (small, "cuda"), (wide, "cpu"), (wide, "mps")]
    assert [config.compiles(model, torch.device(device)) for model, device in cases] == [True, False, False, False]


def test_a_failure_on_a_gpu_lets_a_checkpointed_pass_end_on_the_kernels_that_it_began_with(compile_with, monkeypatch):
    compile_with(failing)
    module = LoRAModule(tiny.model(), compile_kernels=True, activation_checkpointing=True)
    judge.stir(module.model)
    twin = judge.peft_twin(tiny.model(), module.model)
    judge.mean_loss(twin, tiny.rows()).backward()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    for _ in range(2):
        module.zero_grad()
        module.training_step(tiny.padded(tiny.rows())).backward()
        judge.assert_same(judge.gradients(module.model), judge.gradients(twin))


def test_passes_of_other_lengths_compile_nothing_more(compile_with):
    torch.compiler.reset()
    graphs = []
    compile_with(partial(torch.compile, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph))
    module, counts = LoRAModule(tiny.model("qwen3"), compile_kernels=True), []
    for lengths in [(23, 14), (50, 9, 41), (80, 51)]:
        module.training_step(tiny.padded(tiny.rows(lengths))).backward()
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0
