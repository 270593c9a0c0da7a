import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_lora import LoRAModule
from lightning_lora._forward.kernels import padded_attention
from lightning_lora._forward.packing import gather_tokens
from lightning_lora._memory.activations import estimate_activations
from tests import tiny
from tests.model.test_parity import check_one_step


@pytest.fixture
def as_on_an_older_gpu(monkeypatch):
    monkeypatch.setattr(padded_attention, "is_usable", lambda _, packing: len(packing.lengths) > 1)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("prefix", [0, 12])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_attention_in_padded_batches_equals_peft(name, prefix, checkpointing, as_on_an_older_gpu):
    module = LoRAModule(tiny.model(name), activation_checkpointing=checkpointing)
    rows = tiny.rows((23, 5, 14, 31, 90, 6), prefix=prefix)
    check_one_step(module, tiny.model(name), [*rows, rows[0]])
    assert module.execution_path()["attention"] == ["sdpa_batched"]


def test_sinks_in_padded_batches_equal_peft(as_on_an_older_gpu):
    module = LoRAModule(tiny.model("gpt_oss"))
    check_one_step(module, tiny.model("gpt_oss"), tiny.rows(prefix=12))
    assert "sdpa_batched" in module.execution_path()["attention"]


def test_padded_batches_need_no_mask_and_no_call_for_each_row(as_on_an_older_gpu, monkeypatch):
    module = LoRAModule(tiny.model(), micro_batch_tokens=4096)
    calls, stock = [], torch.nn.functional.scaled_dot_product_attention

    def watched(*tensors, **options):
        calls.append((len(tensors), options.get("attn_mask"), tensors[0].shape[0] * tensors[0].shape[2]))
        return stock(*tensors, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    lengths = [*range(10, 50), 400]
    module.training_step(tiny.padded(tiny.rows(lengths)))
    in_one_layer = calls[: len(calls) // 2]
    assert len(in_one_layer) <= 4 and {call[:2] for call in calls} == {(3, None)}
    assert sum(tokens for *_, tokens in in_one_layer) <= 1.5 * sum(lengths)


def test_gradients_of_a_shared_prefix_are_summed_in_fp32():
    class Additions(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args, kwargs=None):
            if "index_add" in str(func):
                dtypes.append(args[0].dtype)
            return func(*args, **kwargs or {})

    module, dtypes = LoRAModule(tiny.model(), dtype="bfloat16"), []
    loss = module.training_step(tiny.padded(tiny.rows(prefix=30)))
    with Additions():
        loss.backward()
    assert set(dtypes) == {torch.float32}


def test_a_token_that_is_gathered_many_times_gets_all_of_its_gradient():
    x = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True)
    gather_tokens(x, 0, torch.zeros(1024, dtype=torch.long)).backward(torch.ones(1024, 3, dtype=torch.bfloat16))
    assert x.grad.tolist() == [[1024] * 3, [0] * 3]  # in bf16 the sum would stop at 256


def test_the_plan_knows_where_attention_keeps_its_weights():
    def needs(name, device):
        return estimate_activations(tiny.model(name), {}, torch.float32, torch.device(device), nf4=False)

    assert not needs("llama", "cuda").temporary_pair and not needs("lfm2", "cuda").saved_pair
    assert (
        needs("llama", "mps").temporary_pair and not needs("llama", "mps").saved_pair
    )  # one block of queries at a time
    assert not needs("gpt_oss", "cuda").saved_pair
    assert needs("bloom", "cuda").saved_pair == 4 * 4  # transformers' own attention: four heads in fp32
