"""Stock AutoTokenizer, on an adapter's folder or a merged model, tokenizes as training did."""

import io
import json
import shutil
from importlib import resources

import pytest
import sentencepiece
import tokenizers
import transformers
from transformers import AutoTokenizer

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora._export.tokenizer_files import save_tokenizer, tokenizer_files
from lightning_lora.callbacks import AdapterExport
from lightning_lora.commands import merge, verify
from lightning_lora.errors import UserError
from tests import runs, tiny
from tests.exports import by_peft

TEXTS = ["the cat sat", " on the Mat", "<s>the cat</s>sat</s> on", "line\n\n two  é 東", "ﬁ e\u0301"]
ROWS = [{"prompt": "the cat", "completion": "sat on the mat"}]


def ids(tokenizer):
    return [tokenizer.encode(text, add_special_tokens=marked) for text in TEXTS for marked in (True, False)]


def train_pieces(words):
    model = io.BytesIO()
    options = {"vocab_size": 285, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([words] * 9), model_writer=model, **options)
    return model.getvalue()


@pytest.fixture(scope="module")
def pieces():
    return train_pieces("the cat sat on the mat and the rat ran")


@pytest.fixture
def llama(tmp_path, pieces):
    def make(name="base", pieces=pieces, with_json=True, **settings):
        tiny.model(vocab_size=300).save_pretrained(folder := tmp_path / name)
        (folder / "tokenizer.model").write_bytes(pieces)
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", **settings}))
        if with_json:
            AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
        return folder

    return make


def exported(base, out, **options):
    """The tokenizer of training, the adapter's folder and the merged one."""
    module = LoRAModule(base, dtype="float32", lr=1e-2, **options)
    data = InstructionDataModule(ROWS, val_fraction=0, chat_template="plain")
    runs.trainer(AdapterExport(out / "adapter"), max_steps=1).fit(module, data)
    merge(out / "adapter", out / "merged")
    return module.tokenizer, out / "adapter", out / "merged"


@pytest.mark.parametrize("way", ["folder", "hub", "object", "object from the hub"])
def test_a_legacy_llama_keeps_its_flag_and_its_sentencepiece_file(way, llama, pieces, hub, tmp_path):
    hub.publish("org/llama", base := llama(legacy=True))
    name = "org/llama" if "hub" in way else base
    options = {"tokenizer": AutoTokenizer.from_pretrained(name)} if "object" in way else {}
    used, *folders = exported(name, tmp_path, **options)
    assert ids(used) == ids(AutoTokenizer.from_pretrained(base)) != ids(AutoTokenizer.from_pretrained(llama("new")))
    for folder in folders:
        loaded = AutoTokenizer.from_pretrained(folder)
        assert ids(loaded) == ids(used) and type(loaded) is type(used) and loaded.legacy
        assert (folder / "tokenizer.model").read_bytes() == pieces and not (folder / "tokenizer.model").is_symlink()
        assert verify(folder)["passed"]


@pytest.mark.parametrize("with_json", [True, False])
@pytest.mark.parametrize(
    "settings",
    [{"add_prefix_space": False}, {"add_bos_token": True}, {"add_eos_token": True}, {"split_special_tokens": True}],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_survives(settings, with_json, llama, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(llama(with_json=with_json, **settings))
    save_tokenizer(tokenizer, tmp_path / "out")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert ids(loaded) == ids(tokenizer) != ids(AutoTokenizer.from_pretrained(llama("plain")))
    assert type(loaded) is type(tokenizer)


def test_readers_of_the_sentencepiece_file_learn_what_it_lacks(llama, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(llama(add_bos_token=True))
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    save_tokenizer(tokenizer, tmp_path / "out")
    settings = json.loads((tmp_path / "out" / "tokenizer_config.json").read_text())
    assert (settings["add_bos_token"], settings["add_eos_token"]) == (True, False)
    assert settings["added_tokens_decoder"]["285"]["content"] == "<|end|>"
    assert (tmp_path / "out" / "tokenizer.model").is_file()


def test_rules_that_were_changed_in_memory_survive(llama, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(base := llama())
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    _, *folders = exported(base, tmp_path, tokenizer=tokenizer)
    assert ids(tokenizer) != ids(AutoTokenizer.from_pretrained(base))
    assert all(ids(AutoTokenizer.from_pretrained(folder)) == ids(tokenizer) for folder in folders)


def test_a_tokenizer_written_in_python_survives(tmp_path):
    tokenizer = transformers.ByT5Tokenizer(extra_ids=3)
    save_tokenizer(tokenizer, tmp_path)
    assert ids(AutoTokenizer.from_pretrained(tmp_path)) == ids(tokenizer)


def test_a_byte_level_tokenizer_keeps_its_vocabulary_files(tmp_path):
    (base := tmp_path / "base").mkdir()
    tiny.tokenizer().backend_tokenizer.model.save(str(base))
    (base / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true}')
    save_tokenizer(tokenizer := AutoTokenizer.from_pretrained(base), out := tmp_path / "out")
    assert ids(AutoTokenizer.from_pretrained(out)) == ids(tokenizer)
    assert all((out / name).read_bytes() == (base / name).read_bytes() for name in ("vocab.json", "merges.txt"))


@pytest.mark.parametrize("own", ["none", "the base's", "another"])
def test_merge_takes_the_bases_sentencepiece_file_only_for_the_bases_vocabulary(own, llama, pieces, tmp_path):
    by_peft(adapter := tmp_path / "adapter", base := llama())
    if own != "none":
        origin = base if own == "the base's" else llama("other", train_pieces("big dogs dig up bogs quickly by day"))
        AutoTokenizer.from_pretrained(origin).save_pretrained(adapter)
    merge(adapter, tmp_path / "merged")
    kept = [file.read_bytes() for file in (tmp_path / "merged").glob("tokenizer.model")]
    assert kept == ([] if own == "another" else [pieces])


def test_a_sentencepiece_file_whose_tokenizer_was_replaced_is_left_out(llama, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(base := llama())
    shutil.copytree(llama("other", train_pieces("big dogs dig up bogs quickly by day")), base, dirs_exist_ok=True)
    save_tokenizer(tokenizer, tmp_path / "out")
    assert ids(AutoTokenizer.from_pretrained(tmp_path / "out")) == ids(tokenizer)
    assert not (tmp_path / "out" / "tokenizer.model").exists()


class Shouting(transformers.ByT5Tokenizer):
    def _tokenize(self, text):
        return super()._tokenize(text.upper())


def test_what_no_file_can_hold_is_refused():
    with pytest.raises(UserError, match="Shouting cannot be saved faithfully: loaded from the adapter's folder"):
        tokenizer_files(Shouting(extra_ids=0))


def test_a_tokenizer_that_the_merged_model_would_override_is_warned_of_and_not_merged(llama, tmp_path, caplog):
    base = tiny.save_base(tmp_path / "qwen", "qwen2", vocab_size=300)  # transformers insists on Qwen2Tokenizer there
    module = LoRAModule(base, tokenizer=AutoTokenizer.from_pretrained(llama()), modules_to_save="embed_tokens")
    trainer = runs.trainer(AdapterExport(tmp_path / "adapter"), max_steps=1)
    trainer.fit(module, InstructionDataModule(ROWS, val_fraction=0, chat_template="plain"))
    assert "can be exported, but not merged" in caplog.text
    with pytest.raises(UserError, match="cannot be saved faithfully: loaded from a merged qwen2 model"):
        merge(tmp_path / "adapter", tmp_path / "merged")


def test_a_mistral_repository_keeps_its_chat_template_beside_mistral_common(tmp_path):
    tiny.save_base(tmp_path, "mistral")
    shutil.copyfile(resources.files("mistral_common") / "data/tekken_240911.json", tmp_path / "tekken.json")
    assert type(transformers.AutoTokenizer.from_pretrained(tmp_path)).__name__ == "MistralCommonBackend"
    module, chats = LoRAModule(tmp_path), tiny.write_chats(tmp_path / "chats.jsonl", 4)
    runs.trainer(AdapterExport(tmp_path / "adapter")).fit(module, InstructionDataModule(chats, val_fraction=0))
    merge(tmp_path / "adapter", tmp_path / "merged")
    assert module.tokenize("Count") == tiny.tokenizer().encode("Count") and verify(tmp_path / "merged")["passed"]
