import json

import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora._chat.tokenizer import byte_tokenizer
from lightning_lora.callbacks import AdapterExport
from lightning_lora.cli import main
from lightning_lora.commands import generate, plan, verify
from lightning_lora.errors import UserError
from tests import judge, runs, tiny
from tests.adapters import stock
from tests.exports import WEIGHTS, edit_tensors, load, logits

END, USER, ASSISTANT = 256, 257, 258
NEW = [f"<new{number}>" for number in range(14)]  # the base has 12 rows to spare
TAGGED = [row | {"completion": f"{NEW[0]}{row['completion']}{NEW[-1]}"} for row in stock.ROWS]


def rows_with(*ids):
    rows = tiny.rows()
    for tokens, labels in rows[::2]:
        tokens[-len(ids) - 1 : -1] = labels[-len(ids) - 1 : -1] = torch.tensor(ids)
    return rows


def base_model(folder, name="llama"):
    """As after pretraining that never saw the chat markers."""
    model = tiny.model(name)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[END:] = layer.weight.data[END] + 1e-3 * layer.weight.data[END:]
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def fit(module, rows=stock.ROWS, *callbacks, **data):
    runs.trainer(*callbacks).fit(module, InstructionDataModule(rows, val_fraction=0, **data))
    return module.eval()


def trained_ids(module):
    return [ids.tolist() for key, ids in module.state_dict().items() if key.endswith("_extra_state")]


@pytest.mark.parametrize("name", ["llama", "qwen2", "phi", "gemma2", "granite", "gpt2", "gemma3_vision"])
def test_loss_and_gradients_equal_peft(name, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_lora._objectives.chunked.chunk_positions", lambda *_: 7)
    module = LoRAModule(tiny.model(name), train_tokens=[END, 7, 260], micro_batch_tokens=40)
    twin = stock.check_gradients(module, tiny.model(name), tmp_path, rows_with(260, 7, END, 7))
    assert module.execution_path()["chunked_loss"]
    torch.testing.assert_close(logits(module), logits(twin), atol=1e-4, rtol=1e-4)
    with module.adapter_disabled():
        torch.testing.assert_close(logits(module), logits(tiny.model(name)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_a_base_model_gets_rows_for_the_chat_markers_and_says_so(name, tmp_path, caplog):
    module = stock.check_whole_run(base_model(tmp_path / "base", name), tmp_path, quantize="nf4")
    assert trained_ids(module) == [[END, USER, ASSISTANT]] * (2 if name == "llama" else 1)
    assert "never learned: '<|end|>', '<|user|>', '<|assistant|>'" in caplog.text
    assert "vLLM and llama.cpp need a merged model" in caplog.text

    edit_tensors(tmp_path / "adapter" / WEIGHTS, lambda t: next(v for k, v in t.items() if "delta" in k)[0].mul_(1.01))
    assert "modules" in [check["name"] for check in verify(tmp_path / "adapter")["checks"] if not check["passed"]]


def test_a_model_that_knows_its_tokens_stays_plain_lora(base_folder, tmp_path, caplog):
    fit(LoRAModule(base_folder), stock.ROWS, AdapterExport(tmp_path))
    assert all("lora_" in key for key in load_file(tmp_path / WEIGHTS))
    assert "trainable_token_indices" not in json.loads((tmp_path / "adapter_config.json").read_text())
    assert "merged model" not in caplog.text


def test_a_run_without_rows_resumes_without_them_and_verify_knows_that_it_cannot_stop(tmp_path, caplog):
    base = base_model(tmp_path / "base")
    first = fit(LoRAModule(base, train_tokens=None), stock.ROWS, AdapterExport(tmp_path / "adapter"))
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    module = LoRAModule(base)
    runs.trainer(max_epochs=2).fit(
        module, InstructionDataModule(stock.ROWS, val_fraction=0), ckpt_path=tmp_path / "a.ckpt"
    )
    assert module.state_dict().keys() == first.state_dict().keys() and "never learned" not in caplog.text
    assert [check["name"] for check in verify(tmp_path / "adapter")["checks"] if not check["passed"]] == ["stop token"]


def test_a_state_dict_brings_its_rows_to_a_fresh_module(tmp_path):
    trained, fresh = fit(LoRAModule(base_model(tmp_path), lr=0.01)), LoRAModule(tmp_path)
    fresh.load_state_dict(trained.state_dict())
    assert torch.equal(logits(fresh.eval()), logits(trained))


def test_a_users_own_loader_is_told_which_tokens_to_name(tmp_path, caplog):
    runs.trainer().fit(LoRAModule(base_model(tmp_path)), runs.loader(*[tiny.padded(rows_with(END))] * 2))
    assert caplog.text.count("train_tokens=['<|end|>']") == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [("phi", {"quantize": "nf4"}), ("qwen2", {}), ("qwen2", {"modules_to_save": ["embed_tokens", "lm_head"]})],
)
def test_new_tokens_grow_the_vocabulary(name, options, tmp_path):
    base = tiny.save_base(tmp_path / "base", name)
    module = stock.check_whole_run(base, tmp_path, TAGGED, new_tokens=NEW, **options)
    assert module.vocab_size == len(transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")) > 272
    assert f"base.resize_token_embeddings({module.vocab_size})" in (tmp_path / "adapter" / "README.md").read_text()
    answers = [generate(tmp_path / kind, NEW[-1], max_new_tokens=3, compare=True) for kind in ("adapter", "merged")]
    assert answers[0][0]["answer"] == answers[1][0]["answer"] == module.generate(NEW[-1], max_new_tokens=3)
    assert plan(str(base), TAGGED, new_tokens=NEW, **options)["fits"]
    if not options:
        auto = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
        torch.testing.assert_close(logits(auto), logits(module), atol=1e-4, rtol=1e-4)
        merged, original = (model.lm_head.weight for model in (load(tmp_path / "merged"), load(base)))
        assert torch.equal(merged[:260], original[:260])


def test_a_new_row_starts_as_the_mean_of_its_spelling(base_folder):
    module, spelling = LoRAModule(base_folder, new_tokens=["<ab>"], dtype="float32"), tiny.tokenizer().encode("<ab>")
    assert module.tokenize("<ab>") == [260]
    module.configure_model()
    for layer, path in (
        (tiny.model().model.embed_tokens, "model.model.embed_tokens"),
        (tiny.model().lm_head, "model.lm_head"),
    ):
        rows = module.state_dict()[f"{path}.token_adapter.trainable_tokens_delta"]
        torch.testing.assert_close(rows, layer.weight[spelling].mean(0, keepdim=True))


def test_a_new_stop_token_starts_as_the_bases_end_of_text_in_the_head(base_folder):
    module = fit(
        LoRAModule(base_folder, new_tokens=["<|im_start|>", "<|im_end|>"], lr=0, dtype="float32"),
        chat_template="chatml",
    )
    head = module.state_dict()["model.lm_head.token_adapter.trainable_tokens_delta"]
    assert torch.equal(head[1], tiny.model().lm_head.weight[END]) and not torch.equal(head[0], head[1])


def test_rows_that_a_saved_adapter_has_learned_are_not_started_again(base_folder, tmp_path):
    for name, options in {"rows": {}, "whole": {"modules_to_save": ["embed_tokens", "lm_head"]}}.items():
        first = fit(LoRAModule(base_folder, new_tokens=NEW, lr=0.01, **options), TAGGED, AdapterExport(tmp_path / name))
        for again in ({}, {"new_tokens": NEW}):
            second = fit(LoRAModule(base_folder, adapter=tmp_path / name, lr=0, **again), TAGGED)
            judge.assert_identical(runs.weights(second), runs.weights(first))


def test_rows_that_a_saved_adapter_was_trained_beside_start_as_they_were(tmp_path):
    base = base_model(tmp_path / "base")
    first = fit(
        LoRAModule(base, train_tokens=None, lr=0.01, dtype="float32"), stock.ROWS, AdapterExport(tmp_path / "a")
    )
    second, ids = fit(LoRAModule(base, adapter=tmp_path / "a", lr=0, dtype="float32")), torch.tensor([[USER, 5, END]])
    assert trained_ids(second)
    torch.testing.assert_close(second(ids).logits, first(ids).logits)


def larger_tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(NEW)
    return tokenizer


def test_a_larger_tokenizer_grows_the_vocabulary_only_if_the_data_needs_it(base_folder, tmp_path):
    module = stock.check_whole_run(base_folder, tmp_path, TAGGED, data={"tokenizer": larger_tokenizer()})
    assert module.vocab_size == 274 and trained_ids(module) == [[260, 272, 273]] * 2
    plain = fit(LoRAModule(base_folder, tokenizer=larger_tokenizer()))
    assert plain.vocab_size == 272 and not trained_ids(plain)


def test_a_model_that_the_user_resized_keeps_its_new_rows(base_folder, tmp_path):
    def resized():
        (model := load(base_folder)).resize_token_embeddings(280, mean_resizing=False)
        return LoRAModule(model, tokenizer=larger_tokenizer())

    (first := fit(resized(), TAGGED)).trainer.save_checkpoint(tmp_path / "a.ckpt")
    module, data = resized(), InstructionDataModule(TAGGED, val_fraction=0)
    assert not torch.equal(logits(module), logits(first))
    runs.trainer(AdapterExport(tmp_path), max_epochs=2).fit(module, data, ckpt_path=tmp_path / "a.ckpt")
    (base := load(base_folder)).resize_token_embeddings(280)
    torch.testing.assert_close(logits(stock.in_peft(base, tmp_path)), logits(module), atol=1e-4, rtol=1e-4)
    assert verify(tmp_path)["passed"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"new_tokens": "<a>,<b>"}, "one token or a list"),
        ("llama", {"new_tokens": ["<a>", ""]}, "an empty token"),
        ("llama", {"train_tokens": ["<absent>"]}, "Add it with new_tokens"),
        ("llama", {"train_tokens": [272]}, "no token of this model"),
        ("llama", {"new_tokens": [5]}, "one token or a list"),
        ("llama", {"new_tokens": ["<a>"], "targets": ["qv", "lm_head"]}, "lm_head has LoRA"),
        ("qwen2", {"new_tokens": ["<a>"], "modules_to_save": ["lm_head"]}, "both embed_tokens and lm_head"),
        ("gemma4", {"new_tokens": NEW}, "new rows of model.embed_tokens_per_layer"),
    ],
)
def test_what_could_not_be_exported_is_refused(name, options, message):
    with pytest.raises(UserError, match=message):
        LoRAModule(tiny.model(name), tokenizer=tiny.tokenizer(), **options)


def test_the_data_must_have_the_new_tokens(base_folder):
    with pytest.raises(UserError, match="lacks the new token '<a>'"):
        fit(LoRAModule(base_folder, new_tokens=["<a>"]), tokenizer=tiny.tokenizer())


def test_likely_mistakes_are_named_before_training(base_folder, caplog):
    fit(LoRAModule(base_folder, new_tokens=["Count", "<unused>"]))
    assert "If you meant [Count]" in caplog.text and "never uses the new token '<unused>'." in caplog.text
    with pytest.raises(UserError, match="the model would read nonsense"):
        fit(LoRAModule(base_folder, tokenizer=byte_tokenizer()), chat_template="plain")
    fit(LoRAModule(base_folder, tokenizer=byte_tokenizer(), modules_to_save="embed_tokens"), chat_template="plain")


@pytest.mark.parametrize(
    ("flag", "value", "parsed"),
    [
        ("new_tokens", "<a>", "<a>"),
        ("new_tokens", '["[A]", "<b>"]', ["[A]", "<b>"]),
        ("train_tokens", '["<|end|>", 7]', ["<|end|>", 7]),
        ("train_tokens", "null", None),
    ],
)
def test_flags_keep_the_tokens_as_typed(flag, value, parsed, capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--model.base", "b", "--data.train", "t", f"--model.{flag}", value, "--print_config"])
    assert yaml.safe_load(capsys.readouterr().out)["model"][flag] == parsed


@pytest.mark.parametrize("train_tokens", ["auto", "None", [NEW[-1]]])
def test_embeddings_that_a_stock_adapter_stores_stay_as_they_are(train_tokens, base_folder, tmp_path):
    (model := load(base_folder)).resize_token_embeddings(274, mean_resizing=False)
    theirs = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    theirs.save_pretrained(tmp_path, save_embedding_layers=True)
    larger_tokenizer().save_pretrained(tmp_path)
    module = fit(LoRAModule(base_folder, adapter=tmp_path, train_tokens=train_tokens, lr=0, dtype="float32"), TAGGED)
    ids = torch.tensor([[260, 273, 5]])
    torch.testing.assert_close(module(ids).logits, theirs(ids).logits, atol=1e-5, rtol=1e-5)
    assert bool(trained_ids(module)) == isinstance(train_tokens, list)
