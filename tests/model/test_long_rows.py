"""Long rows and long shared prefixes: the right gradients, in memory that grows with the tokens computed."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.masking_utils import create_causal_mask
from transformers.models.llama import modeling_llama

from lightning_lora import LoRAModule
from lightning_lora._forward.kernels import tiling
from lightning_lora._system.heap import HEAP
from lightning_lora.errors import UserError
from tests import judge, tiny
from tests.model.test_parity import check_one_step

pytestmark = pytest.mark.slow


class Memory(TorchDispatchMode):
    """The bytes of the tensors that are made inside."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self.largest = {}, 0, 0

    def __torch_dispatch__(self, func, types, args, kwargs=None):
        result = func(*args, **kwargs or {})
        given = {id(x.untyped_storage()) for x in tree_leaves(args) if isinstance(x, torch.Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if id(storage) not in given | self.live.keys():
                self.live[id(storage)] = storage.nbytes()
                self.largest = max(self.largest, storage.nbytes())
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def memory_of(module, rows):
    module.execution_path()
    with Memory() as memory:
        loss = module.training_step(tiny.padded(rows))
        memory.kept = sum(memory.live.values())
        loss.backward()
    return memory


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("mistral", {}),
        ("mistral", {"sliding_window": 530}),
        ("gemma2", {"sliding_window": 530}),
        ("gpt_oss", {"sliding_window": 40}),
        ("llama4", {"attention_chunk_size": 530}),
    ],
)
def test_windows_and_chunks_over_several_blocks_of_queries_equal_peft(name, config):
    module = LoRAModule(tiny.model(name, **config), micro_batch_tokens=4096)
    check_one_step(module, tiny.model(name, **config), tiny.rows((1100, 9), prefix=20) + tiny.rows((40, 9), prefix=540))


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss", "llama4", "gemma4", "gemma3_vision"])
def test_no_tensor_and_no_peak_grows_faster_than_the_length(name):
    wide = {"attention_chunk_size": 300} if name == "llama4" else {}
    module = LoRAModule(tiny.model(name, **wide), activation_checkpointing=False, tiled_mlp=False)
    short, long = (memory_of(module, tiny.rows([length])) for length in (1025, 3073))
    assert long.largest <= 3.1 * short.largest and long.largest != 3072**2
    assert long.peak < 3.2 * short.peak and long.kept < 3.2 * short.kept


def test_the_windows_of_a_row_share_one_gradient_of_its_keys():
    def whole_row_gradients(length):
        loss = LoRAModule(tiny.model("mistral")).training_step(tiny.padded(tiny.rows([length])))
        with torch.profiler.profile() as profile:
            loss.backward()
        return sum(event.name == "aten::slice_backward" for event in profile.events())

    assert whole_row_gradients(3073) == whole_row_gradients(1025)


@pytest.mark.parametrize(("length", "least", "most"), [(500, 0, 0), (4200, 2 * 2 + 12, 2 * 2 + 17)])
def test_only_a_long_pass_gives_back_the_heaps_gaps(length, least, most, monkeypatch):
    """In both directions of each block, and after the chunks of logits."""
    module, trims = LoRAModule(tiny.model("mistral"), activation_checkpointing=False), []
    module.training_step(tiny.padded(tiny.rows([9])))
    monkeypatch.setattr("lightning_lora._objectives.chunked.chunk_positions", lambda *_: 256)
    monkeypatch.setattr(HEAP, "trim_if_grown", lambda: trims.append(1))
    ids = torch.arange(length) % 200
    module.training_step(tiny.padded([(ids, ids)])).backward()
    assert least <= len(trims) <= most


def test_a_shared_prefix_keeps_its_keys_and_values_once():
    module = LoRAModule(tiny.model())
    rows = [(ids, ids.masked_fill(torch.arange(len(ids)) < 300, -100)) for ids, _ in tiny.rows([4] * 12, prefix=300)]
    assert memory_of(module, rows).kept < 1.2 * memory_of(module, rows[:2]).kept


@pytest.mark.parametrize("name", ["llama", "gemma2", "phi3", "gpt2", "qwen3_moe", "gpt_oss", "bloom"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_tiles_change_no_gradient(name, checkpointing, monkeypatch):
    monkeypatch.setattr(tiling, "TILE", 16)
    module = LoRAModule(tiny.model(name), tiled_mlp=True, activation_checkpointing=checkpointing)
    check_one_step(module, tiny.model(name), tiny.rows())


def test_tiles_keep_their_dropout_masks_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(tiling, "TILE", 16)
    module = LoRAModule(tiny.model(), tiled_mlp=True, activation_checkpointing=True, dropout=0.3).train()
    judge.stir(module.model)
    weight = module.model.model.layers[0].mlp.up_proj.lora_B.weight

    def loss():
        torch.manual_seed(0)
        return module.training_step(tiny.padded(tiny.rows()))

    (before := loss()).backward()
    weight.data += 0.01 * weight.grad / weight.grad.norm()
    assert (loss() - before).item() == pytest.approx(0.01 * weight.grad.norm().item(), rel=0.05)


@pytest.mark.parametrize(("name", "width"), [("llama", "intermediate_size"), ("qwen3_moe", "moe_intermediate_size")])
def test_tiles_take_the_width_of_the_mlp_out_of_the_peak(name, width, monkeypatch):
    monkeypatch.setattr(tiling, "TILE", 64)
    modules = (
        LoRAModule(tiny.model(name, **{width: 1024}), activation_checkpointing=True, tiled_mlp=on)
        for on in (False, True)
    )
    whole, tiled = (memory_of(module, tiny.rows([1000])).peak for module in modules)
    assert tiled < 0.4 * whole


def test_an_mlp_that_mixes_tokens_is_not_tiled(caplog):
    class MixingMLP(type(tiny.model().model.layers[0].mlp)):
        def forward(self, x):
            return super().forward(x.cumsum(1))

    model = tiny.model()
    for block in model.model.layers:
        block.mlp.__class__ = MixingMLP
    LoRAModule(model, tiled_mlp=True).training_step(tiny.padded(tiny.rows()))
    assert "no MLP that can be tiled" in caplog.text


def test_offloading_needs_checkpointing():
    assert LoRAModule(tiny.model(), offload_activations=True).memory_settings["activation_checkpointing"]
    with pytest.raises(UserError, match="needs that on"):
        LoRAModule(tiny.model(), offload_activations=True, activation_checkpointing=False)


def test_reused_buffers_leave_the_gradients_and_what_a_hook_keeps_as_they_are():
    module, kept = LoRAModule(tiny.model(intermediate_size=256)), []
    mlp = module.model.model.layers[0].mlp
    for part in (mlp.up_proj, mlp.down_proj):
        part.register_forward_hook(lambda _, __, out: kept.append((out.detach()[0, 1:], out[0, 1:].detach().clone())))
    check_one_step(module, tiny.model(intermediate_size=256), tiny.rows((600, 590, 300, 280)))
    assert len(kept) > 8 and all(torch.equal(*pair) for pair in kept)


@pytest.mark.parametrize("blind_to", [-1, 600])
def test_a_pattern_that_the_model_lays_over_its_mask_is_followed_and_kept_whole_only_if_it_hides_more(
    blind_to, monkeypatch
):
    def with_pattern(**given):
        return create_causal_mask(
            **given, and_mask_function=lambda _, __, query, key: (query != blind_to) | (key > 300)
        )

    monkeypatch.setattr(modeling_llama, "create_causal_mask", with_pattern)
    module, rows = LoRAModule(tiny.model()), tiny.rows([1101])
    check_one_step(module, tiny.model(), rows)
    assert (memory_of(module, rows).largest >= 1100**2) == (blind_to == 600)
