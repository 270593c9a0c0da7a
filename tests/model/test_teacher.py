import pickle

import pytest
import torch
import transformers
from safetensors import safe_open
from torch.profiler import ProfilerActivity, profile

from lightning_lora import apply_lora
from lightning_lora._forward.select_path import select_path
from lightning_lora._models import base as _base
from lightning_lora._objectives.distillation.teacher import SafeTensorsTeacher
from lightning_lora.errors import UserError
from tests import judge, tiny

BATCH = {key: value for key, value in tiny.padded(tiny.rows()).items() if key != "labels"}
IDS = BATCH["input_ids"]


def stock(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False)


def held_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "gemma3_vision", "qwen3_moe", "bloom", "falcon", "lfm2"])
def test_outputs_equal_stock_transformers(tmp_path, name):
    tiny.model(name).save_pretrained(tmp_path)
    teacher = SafeTensorsTeacher(tmp_path, device="cpu")
    expected = stock(tmp_path)(**BATCH, output_hidden_states=True)
    weights = stock(tmp_path, attn_implementation="eager")(**BATCH, output_attentions=True).attentions
    torch.testing.assert_close(teacher.attentions(**BATCH), weights)
    judge.assert_identical(teacher(**BATCH), expected.logits)  # to the bit only if the implementation was put back
    judge.assert_identical(teacher.hidden_states(**BATCH), expected.hidden_states)


def test_facts_need_no_weights(tmp_path, monkeypatch):
    tiny.save_base(tmp_path, "qwen2")
    monkeypatch.setattr(_base, "load_weights", lambda *_, **__: pytest.fail("loaded the weights"))
    teacher, model = SafeTensorsTeacher(tmp_path), stock(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert teacher.tensor_names == sorted(file.keys())
    assert (teacher.num_layers, teacher.hidden_size, teacher.num_parameters) == (2, 64, model.num_parameters())
    assert teacher.weight_bytes() == held_bytes(model) == 2 * teacher.weight_bytes(torch.bfloat16)
    assert teacher.estimate_memory(2, 8) > held_bytes(model)
    assert teacher.tokenizer.eos_token == "<|end|>"


@pytest.mark.parametrize("given", [False, True])
def test_nf4_equals_stock_transformers_on_rounded_weights(base_folder, given):
    teacher = SafeTensorsTeacher(stock(base_folder) if given else base_folder, quantize="nf4", device="cpu")
    predicted = teacher.weight_bytes()
    torch.testing.assert_close(teacher(IDS), judge.round_to_nf4(stock(base_folder))(IDS).logits, atol=1e-4, rtol=1e-4)
    assert predicted == teacher.weight_bytes() == held_bytes(teacher.model)
    assert teacher.num_parameters == stock(base_folder).num_parameters()


def test_a_parent_neither_holds_nor_trains_it():
    parent = torch.nn.Linear(1, 1)
    parent.teacher = SafeTensorsTeacher(tiny.model("gpt2", resid_pdrop=0.5).train())
    first = parent.teacher(IDS)
    parent.train().double()
    judge.assert_identical(parent.teacher(IDS), first)
    assert list(parent.state_dict()) == ["weight", "bias"]
    assert not first.requires_grad and not any(p.requires_grad for p in parent.teacher.model.parameters())


def test_the_student_itself_is_refused():
    teacher = SafeTensorsTeacher(model := tiny.model())
    apply_lora(model)
    with pytest.raises(UserError, match="being trained"):
        teacher.load()
    assert any(parameter.requires_grad for parameter in model.parameters())


def test_a_checkpoint_stored_in_nf4_is_sized_and_run_as_such(base_folder, tmp_path):
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    stock(base_folder, quantization_config=nf4).save_pretrained(tmp_path)
    teacher = SafeTensorsTeacher(tmp_path)
    assert teacher.num_parameters == stock(base_folder).num_parameters()
    assert teacher.weight_bytes() == held_bytes(teacher.model)
    torch.testing.assert_close(teacher(IDS), SafeTensorsTeacher(base_folder, quantize="nf4")(IDS))


def test_dtype_is_its_own_then_the_offered_then_the_stored(tmp_path, base_folder):
    assert SafeTensorsTeacher(base_folder, dtype="float32").load("cpu", torch.bfloat16).dtype == torch.float32
    tiny.model().bfloat16().save_pretrained(tmp_path)
    assert SafeTensorsTeacher(tmp_path).model.dtype == torch.bfloat16
    teacher = SafeTensorsTeacher(base_folder)
    model = teacher.load("cpu", torch.bfloat16)
    assert model.dtype == torch.bfloat16 and teacher.load("cpu") is model
    teacher.load("cpu", torch.float32)
    judge.assert_identical(teacher(IDS), stock(base_folder)(IDS).logits)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_load_moves_a_loaded_model(base_folder, quantize):
    teacher = SafeTensorsTeacher(base_folder, quantize=quantize)
    model = teacher.load("cpu")
    assert teacher.load("meta") is model and all(parameter.is_meta for parameter in model.parameters())


def test_a_pickle_of_it_holds_no_weights_and_works_from_another_folder(base_folder, monkeypatch, tmp_path):
    monkeypatch.chdir(base_folder.parent)
    teacher = SafeTensorsTeacher(base_folder.name)
    before = pickle.dumps(teacher)
    monkeypatch.chdir(tmp_path)
    expected = teacher(IDS)
    for data in (before, pickle.dumps(teacher)):
        assert len(data) < 5000
        judge.assert_identical(pickle.loads(data)(IDS), expected)


def test_loading_draws_no_random_numbers(base_folder):
    state = torch.get_rng_state()
    SafeTensorsTeacher(base_folder).load()
    assert torch.equal(torch.get_rng_state(), state)


def test_it_still_takes_padded_batches_when_set_up_for_packed_ones(base_folder):
    teacher = SafeTensorsTeacher(base_folder, device="cpu")
    assert select_path(teacher.model).layout == "packed"
    packed = teacher.model.config._attn_implementation
    judge.assert_identical(teacher(**BATCH), stock(base_folder)(**BATCH).logits)
    assert teacher.model.config._attn_implementation == packed


def test_pickled_weights_need_consent(tmp_path):
    model = tiny.model()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    for use in (lambda teacher: teacher.tensor_names, lambda teacher: teacher(IDS)):
        with pytest.raises(UserError, match="pickle"):
            use(SafeTensorsTeacher(tmp_path))
    teacher = SafeTensorsTeacher(tmp_path, allow_pickle=True, device="cpu")
    assert teacher.tensor_names == sorted(model.state_dict())
    torch.testing.assert_close(teacher(IDS), model(IDS).logits)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (("hello",), "token ids"),
        (([1, 2],), r"shape \(rows, length\)"),
        (([[1.0]],), "integers"),
        (([[1, 272]],), "id 272 is not among"),
        (([[1, 2]], [[1]]), "attention_mask has shape"),
        (([[1] * 9],), "at most 8 tokens, not 9"),
    ],
)
def test_bad_inputs_are_named(inputs, message):
    with pytest.raises(UserError, match=message):
        SafeTensorsTeacher(tiny.model("gpt2", n_positions=8))(*inputs)


def allocated_peak(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max())


@pytest.mark.parametrize("method", ["__call__", "hidden_states", "attentions"])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"vocab_size": 4000}),
        ("llama", {"intermediate_size": 512}),
        ("gpt2", {}),
        ("gemma2", {"vocab_size": 4000}),
    ],
)
def test_estimate_is_near_the_peak_that_the_allocator_saw(name, changes, method):
    teacher = SafeTensorsTeacher(tiny.model(name, **changes))
    ids, weights = torch.zeros(8, 128, dtype=torch.long), held_bytes(teacher.model)
    mask = torch.ones_like(ids).tril(100)
    estimate = teacher.estimate_memory(8, 128, **{method: True} if method != "__call__" else {})
    assert 0.95 <= (estimate - weights) / allocated_peak(lambda: getattr(teacher, method)(ids, mask)) <= 1.4
