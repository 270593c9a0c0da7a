import json
import shutil
import weakref

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from lightning_lora import LoRAModule
from lightning_lora._export import shards as _shards
from lightning_lora.callbacks import AdapterExport
from lightning_lora.commands import merge, verify
from lightning_lora.errors import UserError
from tests import exports, judge, runs, tiny
from tests.exports import load, logits, trained


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("llama", "qwen2", "gpt2", "gemma3_vision", "gpt_neox", "qwen3_moe")),
        *((name, {"quantize": "nf4"}) for name in ("llama", "gpt2", "gemma3_vision")),
        ("phi3", {"rslora": True, "rank": 4, "alpha": 4}),
    ],
)
def test_the_reloaded_merge_is_the_trained_model_and_not_the_base(name, options, tmp_path):
    run = trained(name, **options)
    merge(run.adapter, tmp_path)
    assert_close(logits(load(tmp_path)), logits(run.module))
    assert (logits(load(run.base)) - logits(run.module)).abs().max() > 1e-2
    assert verify(tmp_path)["passed"] and verify(run.adapter)["passed"]


def test_nf4_merges_into_dequantized_floats_by_default_and_records_the_choice(tmp_path):
    run, drifts = trained(quantize="nf4"), {}
    for into, weights, base in (
        ("auto", "dequantized", judge.round_to_nf4(tiny.model())),
        ("original", "original", tiny.model()),
    ):
        out = tmp_path / into
        merge(run.adapter, out, into=into)
        expected = peft.PeftModel.from_pretrained(base, run.adapter).merge_and_unload()
        torch.testing.assert_close(load(out).state_dict(), expected.state_dict())
        assert json.loads((out / "lightning_lora.json").read_text())["merge"]["weights"] == weights
        assert f"the {weights} weights" in (out / "README.md").read_text()
        drifts[into] = verify(out)["drift"]
    assert drifts["auto"] < 1e-4 < 1e-2 < drifts["original"]
    assert [check["name"] for check in verify(out)["checks"] if check["passed"] is None] == ["outputs"]


def test_a_base_that_is_stored_in_nf4_merges_into_floats(tmp_path):
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    load(trained().base, quantization_config=nf4).save_pretrained(tmp_path / "base")
    module = LoRAModule(tmp_path / "base", lr=1e-2, dtype="float32")
    runs.trainer(AdapterExport(tmp_path / "adapter")).fit(module, runs.loader(tiny.padded(tiny.rows())))
    assert merge(tmp_path / "adapter", tmp_path / "merged")["weights"] == "dequantized"
    assert_close(logits(load(tmp_path / "merged")), logits(module.eval()))
    assert verify(tmp_path / "adapter")["passed"]
    with pytest.raises(UserError, match="is stored in NF4"):
        merge(tmp_path / "adapter", tmp_path / "other", into="original")


def test_a_checkpoint_without_its_models_prefix_merges(tmp_path):
    run = trained("gpt2")
    base = shutil.copytree(run.base, tmp_path / "base")  # as GPT-2's own is
    exports.edit_tensors(
        base / "model.safetensors", lambda t: t.update({k.removeprefix("transformer."): t.pop(k) for k in list(t)})
    )
    merge(run.adapter, tmp_path / "merged", base=base)
    assert_close(logits(load(tmp_path / "merged")), logits(run.module))


def test_tied_embeddings_stay_tied(tmp_path):
    merge(trained("qwen2").adapter, tmp_path)
    model = load(tmp_path)
    assert model.config.tie_word_embeddings and model.lm_head.weight is model.get_input_embeddings().weight
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")


@pytest.mark.parametrize("name", ["qwen2", "gemma3_vision"])
def test_an_adapted_head_is_untied_and_the_embeddings_keep_their_values(name, tmp_path):
    run = trained(name, targets=("lm_head", "up_proj"))
    assert merge(run.adapter, tmp_path)["untied"]
    model = load(tmp_path)
    assert not model.config.tie_word_embeddings
    judge.assert_identical(model.get_input_embeddings().weight, load(run.base).get_input_embeddings().weight)
    assert_close(logits(model), logits(run.module))
    assert verify(run.adapter)["passed"]


def test_it_ships_the_template_that_was_trained_with_and_answers_alike_in_plain_transformers(tmp_path):
    merge(trained(steps=60, chat_template="plain").adapter, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.chat_template != tiny.tokenizer().chat_template
    chat = [{"role": "user", "content": "France?"}]
    assert exports.stock_answer(load(tmp_path), tokenizer, chat, 20) == "Paris"


def test_no_more_than_a_shard_is_held_at_once(tmp_path, monkeypatch):
    alive, most, write = [], [], _shards.write_shards

    def watched(tensors):
        for key, tensor in tensors:
            alive.append(weakref.ref(tensor))
            most.append(sum(ref().nbytes for ref in alive if ref() is not None))
            yield key, tensor

    monkeypatch.setattr("lightning_lora.commands._merging.write_shards", lambda t, *rest: write(watched(t), *rest))
    done = merge(trained().adapter, tmp_path, shard_mb=0.08)
    assert done["shards"] == len(list(tmp_path.glob("model-*.safetensors"))) > 3
    assert max(most) <= 80_000 + tiny.VOCABULARY * 64 * 4 < done["bytes"] / 2
    assert_close(logits(load(tmp_path)), logits(trained().module))


def test_a_narrow_dtype_is_rounded_once_and_the_rounding_is_measured(tmp_path):
    run = trained()
    done = merge(run.adapter, tmp_path, dtype="bfloat16")
    exact = peft.PeftModel.from_pretrained(tiny.model(), run.adapter).merge_and_unload().state_dict()
    base, found = tiny.model().state_dict(), load(tmp_path).state_dict()
    torch.testing.assert_close(found, {key: tensor.bfloat16() for key, tensor in exact.items()})
    error, update = (
        torch.cat([(other[key] - exact[key]).flatten() for key in exact if "proj" in key]).norm()
        for other in (found, base)
    )
    assert done["rounding"] == pytest.approx(float(error / update), rel=1e-2)


def test_a_failure_half_way_leaves_nothing(tmp_path, monkeypatch):
    save = _shards.save_file

    def fill_up(tensors, file, **options):
        if file.name != "part-0":
            raise OSError("No space left on device")
        save(tensors, file, **options)

    monkeypatch.setattr(_shards, "save_file", fill_up)
    with pytest.raises(OSError, match="No space"):
        merge(trained().adapter, tmp_path / "merged", shard_mb=0.08)
    assert not list(tmp_path.iterdir())


def test_mistakes_are_named_and_write_nothing(tmp_path):
    run = trained()
    stray = shutil.copytree(run.adapter, tmp_path / "stray")
    exports.edit_tensors(
        stray / exports.WEIGHTS, lambda t: t.update({k.replace("layers.1", "layers.7"): t.pop(k) for k in list(t)})
    )
    moved = shutil.copytree(run.adapter, tmp_path / "moved")
    exports.edit_json(moved / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    holed = shutil.copytree(run.base, tmp_path / "holed")
    exports.edit_tensors(holed / "model.safetensors", lambda t: t.pop("model.layers.0.mlp.up_proj.weight"))
    for adapter, options, message in [
        (stray, {}, "no linear layer model.layers.7"),
        (run.adapter, {"base": holed}, "no tensor of its own for model.layers.0.mlp.up_proj"),
        (moved, {}, "is gone. Give it with base="),
        (run.base, {}, "not an adapter folder"),
        (tmp_path / "nothing", {}, "There is no folder"),
        (run.adapter, {"into": "dequantized"}, "not on NF4"),
        (run.adapter, {"dtype": "int8"}, "Unknown dtype"),
        (run.adapter, {"out": run.base}, "is not empty"),
        (run.adapter, {"out": run.base / "config.json"}, "is a file"),
    ]:
        with pytest.raises(UserError, match=message):
            merge(adapter, **{"out": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()
