import json

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lightning_lora import LoRAModule, apply_lora, load_base
from lightning_lora.errors import UserError
from tests import judge, runs, tiny

pytestmark = pytest.mark.slow


def test_a_checkpoint_that_is_already_nf4_trains_like_one_quantized_here(base_folder, tmp_path):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    stock = transformers.AutoModelForCausalLM.from_pretrained(base_folder, quantization_config=config, device_map="cpu")
    stock.save_pretrained(tmp_path)
    expected = judge.mean_loss(judge.round_to_nf4(tiny.model()), tiny.rows()).item()
    for module in (LoRAModule(tmp_path, dtype="float32"), LoRAModule(stock)):
        assert module.summary()["nf4"]
        assert module.summary()["total_parameters"] == tiny.model().num_parameters() + module.num_trainable_parameters
        assert module.training_step(tiny.padded(tiny.rows())).item() == pytest.approx(expected, rel=1e-5)


def test_load_base_gives_a_frozen_nf4_model_in_training_mode(base_folder):
    model = load_base(base_folder, quantize="nf4", dtype="float32", device="cpu")
    assert model.training and not any(p.requires_grad for p in model.parameters())
    assert model.model.layers[0].mlp.up_proj.weight.nbytes == 64 * 96 // 2
    expected = judge.mean_loss(judge.round_to_nf4(tiny.model()), tiny.rows()).item()
    assert judge.mean_loss(apply_lora(model), tiny.rows()).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": 0}, "rank must be a whole number at least 1"),
        ({"dropout": 1.0}, "dropout must be"),
        ({"dtype": "half"}, "Unknown dtype 'half'"),
        ({"quantize": "int8"}, "Unknown quantize"),
        ({"optimizer": "sgd"}, "Unknown optimizer"),
        ({"lr": float("nan")}, "lr must be"),
        ({"micro_batch_tokens": 0}, "micro_batch_tokens must be"),
        ({"targets": ["q_proj", "query"]}, "'query' matches no layer.*q_proj, k_proj"),
        ({"targets": []}, "matches no layer"),
        ({"adapter": "nowhere"}, "not an adapter folder"),
    ],
)
def test_bad_arguments_are_named_before_any_weights_load(arguments, message, tmp_path):
    tiny.model().config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        runs.trainer().fit(LoRAModule(tmp_path, **arguments), runs.loader(tiny.padded(tiny.rows())))


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def drop_a_weight(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")


def pickle_the_weights(folder):
    torch.save(tiny.model().state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def ask_for_remote_code(folder):
    (folder / "custom.py").write_text("raise SystemExit('ran')")
    edit_config(folder, model_type="custom", auto_map={"AutoConfig": "custom.Config"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "Cannot load the weights"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "hqq"}), "quantized with hqq"),
        (lambda folder: transformers.T5Config().save_pretrained(folder), "t5 model, not a causal"),
        (drop_a_weight, "lacks 1 weights.*model.norm.weight"),
        (pickle_the_weights, "only as a pickle"),
        (ask_for_remote_code, "trust_remote_code"),
    ],
)
def test_a_folder_that_cannot_be_trained_says_why(damage, message, tmp_path):
    damage(tiny.save_base(tmp_path))
    with pytest.raises(UserError, match=message):
        LoRAModule(tmp_path).configure_model()


def test_a_pickle_loads_when_asked_for(tmp_path):
    pickle_the_weights(tiny.save_base(tmp_path))
    judge.assert_identical(
        load_base(tmp_path, allow_pickle=True, dtype="float32").state_dict(), tiny.model().state_dict()
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_sees_later_tokens_is_refused(dtype):
    config = transformers.BertConfig(vocab_size=99, hidden_size=24, num_hidden_layers=1, intermediate_size=8)
    with pytest.raises(UserError, match="not a causal model"):
        LoRAModule(transformers.BertLMHeadModel(config).to(dtype))


def test_a_model_whose_longer_rows_fail_in_bfloat16_is_refused():
    sizes = {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2, "num_hidden_layers": 1, "num_blocks": 1}
    model = transformers.xLSTMForCausalLM(transformers.xLSTMConfig(vocab_size=99, **sizes))
    with pytest.raises(UserError, match=r"(?s)does not run in .*bfloat16.*Set dtype to float32"):
        LoRAModule(model.bfloat16())


def test_a_model_with_adapters_is_not_adapted_twice():
    with pytest.raises(UserError, match="already has LoRA layers"):
        LoRAModule(apply_lora(tiny.model()))


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's memory maps")
def test_a_model_that_is_quantized_while_loading_is_never_resident_as_a_whole(tmp_path):
    tiny.save_base(tmp_path, hidden_size=512, intermediate_size=2048, num_hidden_layers=10)
    file, resident = str(tmp_path / "model.safetensors"), []

    def look(_, name, weight):
        if name == "weight" and weight.dtype == torch.uint8:
            resident.append(sum(m.rss for m in psutil.Process().memory_maps() if m.path == file))

    with torch.nn.modules.module.register_module_parameter_registration_hook(look):
        load_base(tmp_path, quantize="nf4", dtype="float32", device="cpu")
    assert 0 < max(resident) < (tmp_path / "model.safetensors").stat().st_size / 3
