import json

import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lightning_lora import load_base
from lightning_lora._adapters.targets import select_layers
from lightning_lora._models.structure import leaf
from lightning_lora.commands import inspect
from lightning_lora.errors import UserError
from tests import tiny

BERT = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 40}
T5 = {"vocab_size": 50, "d_model": 32, "d_kv": 5, "d_ff": 40, "num_layers": 3, "num_decoder_layers": 4, "num_heads": 2}
ENCODERS = {
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**BERT)),
    "t5": lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(**T5)),
}


def build(name):
    return ENCODERS[name]() if name in ENCODERS else tiny.model(name)


def facts(found):
    return found["parameters"], found["layers"], found["hidden_size"]


def stock_facts(model):
    config = model.config.get_text_config()
    return model.num_parameters(), config.num_hidden_layers, config.hidden_size


def save_every_tensor(model, folder, extra=None):
    """As converters from pickles do: tied weights twice, and buffers."""
    tensors = model.state_dict() | dict(model.named_buffers()) | (extra or {})
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, folder / "model.safetensors")
    model.config.save_pretrained(folder)


@pytest.mark.parametrize("name", [*tiny.CONFIGS, *ENCODERS])
def test_facts_equal_transformers_with_and_without_a_config(tmp_path, name):
    model = build(name)
    model.save_pretrained(tmp_path)
    found = inspect(tmp_path)
    assert facts(found) == stock_facts(model) and not found["notes"]
    if name in tiny.CONFIGS:
        assert set(found["targets"]) == {leaf(path) for path in select_layers(model, "all-linear")}
    (tmp_path / "config.json").unlink()
    assert facts(inspect(tmp_path)) == stock_facts(model)


@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2", "bert", "t5"])
def test_tied_copies_and_buffers_are_not_counted(tmp_path, name):
    model = build(name)
    save_every_tensor(model, tmp_path, {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8)} if name == "gpt2" else {})
    assert inspect(tmp_path)["parameters"] == model.num_parameters()
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("tie_word_embeddings")
    (tmp_path / "config.json").write_text(json.dumps(config))
    as_read = type(model)(transformers.AutoConfig.from_pretrained(tmp_path))
    assert inspect(tmp_path)["parameters"] == as_read.num_parameters()


def test_a_head_that_may_be_tied_is_counted_with_a_note(base_folder, tmp_path):
    save_file(load_file(base_folder / "model.safetensors"), tmp_path / "weights.safetensors")
    assert "Both are counted" in inspect(tmp_path)["notes"][0]


@pytest.mark.parametrize(
    ("model_id", "auto_class"),
    [
        (tiny.SMOL, transformers.AutoModelForCausalLM),
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
        ("google-bert/bert-base-uncased", transformers.AutoModelForPreTraining),  # its file has both heads
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
    ],
)
def test_published_models_equal_transformers(model_id, auto_class):
    with torch.device("meta"):
        model = auto_class.from_config(transformers.AutoConfig.from_pretrained(model_id))
    assert facts(inspect(model_id)) == stock_facts(model)


def test_tensors_equal_safetensors_and_shards_equal_one_file(base_folder, tmp_path):
    tiny.model().save_pretrained(tmp_path, max_shard_size="100KB")
    whole, sharded = inspect(base_folder), inspect(tmp_path)
    with safe_open(base_folder / "model.safetensors", "pt") as file:
        expected = {
            key: (file.get_slice(key).get_dtype(), file.get_slice(key).get_shape()) for key in file.offset_keys()
        }
    assert {t["name"]: (t["dtype"], t["shape"]) for t in whole["tensors"]} == expected
    assert len(sharded["files"]) > 2 and sharded["tensors"] == whole["tensors"]
    assert facts(inspect(tmp_path / "model.safetensors.index.json")) == facts(whole)
    assert "one shard" in inspect(tmp_path / sharded["files"][0])["notes"][-1]
    (tmp_path / "model.safetensors.index.json").unlink()
    (tmp_path / "config.json").unlink()
    assert facts(inspect(tmp_path)) == facts(whole)
    assert all(inspect(tmp_path / file)["layers"] is None for file in sharded["files"])


@pytest.mark.parametrize(("name", "storage"), [("llama", "uint8"), ("llama", "bfloat16"), ("gpt2", "uint8")])
def test_nf4_counts_at_its_real_size(tmp_path, name, storage):
    model = tiny.model(name)
    model.save_pretrained(tmp_path / "plain")
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_quant_storage=storage
    )
    type(model).from_pretrained(tmp_path / "plain", quantization_config=nf4).save_pretrained(tmp_path / "nf4")
    (tmp_path / "nf4" / "config.json").unlink()
    found, plain = inspect(tmp_path / "nf4"), inspect(tmp_path / "plain")
    assert facts(found) == stock_facts(model) and found["targets"] == plain["targets"]
    assert {t["role"] for t in found["tensors"]} == {"parameter", "nf4", "quantization"}
    loaded = {
        "float32": model,
        "float16": load_base(tmp_path / "plain", dtype="float16"),
        "nf4": load_base(tmp_path / "plain", dtype="float16", quantize="nf4"),
    }
    held = {key: sum(p.nbytes for p in twin.parameters()) for key, twin in loaded.items()}
    assert found["memory_bytes"] == plain["memory_bytes"] == held


@pytest.mark.parametrize(("name", "targets"), [("qwen3", ["q_proj", "v_proj"]), ("gpt2", ["c_attn", "c_proj"])])
def test_adapter_equals_peft(base_folder, tmp_path, name, targets):
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, fan_in_fan_out=name == "gpt2")
    model = tiny.model(name)
    model.name_or_path = str(base_folder)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    found = inspect(tmp_path)
    assert facts(found) == (adapted.get_nb_trainable_parameters()[0], 2, 64)
    assert (found["base_model"], found["rank"], found["alpha"], found["targets"]) == (str(base_folder), 4, 6, targets)
    (tmp_path / "adapter_config.json").unlink()
    assert inspect(tmp_path) == found | {"base_model": None, "alpha": None}


@pytest.mark.parametrize("stack", ["layers", "layer", "h", "block", "a.layers", "a.b.h"])
def test_layers_and_width_come_from_names_and_a_query_that_is_not_square(tmp_path, stack):
    save_file({f"{stack}.{n}.attn.q_proj.weight": torch.zeros(6, 4) for n in range(11)}, tmp_path / "w.safetensors")
    assert facts(inspect(tmp_path / "w.safetensors")) == (264, 11, 4)


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({"branch.3.w": torch.zeros(3, 5)}, (15, None, None)),
        ({"h.0.q.weight": torch.zeros(1, 2), "h.2.q.weight": torch.zeros(1, 3)}, (5, None, None)),
        ({"h.0.q_proj.qweight": torch.zeros(3, 5, dtype=torch.int32)}, (None, 1, None)),
    ],
)
def test_what_cannot_be_told_is_unknown(tmp_path, tensors, expected):
    save_file(tensors, tmp_path / "w.safetensors")
    assert facts(inspect(tmp_path)) == expected


def test_a_config_that_contradicts_the_tensors_is_pointed_out(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    tiny.model(num_hidden_layers=5).config.save_pretrained(tmp_path)
    assert inspect(tmp_path)["notes"] == ["The config gives layers as 5, but the tensors suggest 2."]


@pytest.mark.parametrize("value", ["2", 2.5, True, 0, [2]])
def test_a_config_value_of_the_wrong_kind_is_named(tmp_path, value):
    save_file({"w": torch.zeros(1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"n_layer": value}))
    with pytest.raises(UserError, match='"n_layer" must be a whole number'):
        inspect(tmp_path)
