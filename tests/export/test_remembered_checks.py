"""The slow checks of an export run once for the same facts, and again when any of them changes."""

import peft
import pytest
import transformers

from lightning_lora import apply_lora
from lightning_lora._export.peft_check import export_problem
from lightning_lora._export.tokenizer_files import tokenizer_files
from lightning_lora._system import verdicts
from tests import tiny


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_LORA_CACHE", str(tmp_path / "cache"))


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(1) or function(*args, **kwargs))
    return calls


def test_peft_is_tried_again_for_another_adapter_model_or_release(monkeypatch):
    def tries(name="llama", **adapter):
        calls.clear()
        apply_lora(model := tiny.model(name), **adapter)
        assert export_problem(model, None, None) is None
        return len(calls)

    calls = count_calls(monkeypatch, peft, "get_peft_model")
    assert [tries(), tries(), tries(rank=4), tries(targets=["q_proj"]), tries("mistral"), tries()] == [1, 0, 1, 1, 1, 0]
    monkeypatch.setattr(verdicts, "_versions", lambda: ["99"])
    assert tries() == 1


def test_a_tokenizer_is_loaded_back_again_once_it_has_changed(monkeypatch):
    calls, tokenizer = count_calls(monkeypatch, transformers.AutoTokenizer, "from_pretrained"), tiny.tokenizer()
    assert tokenizer_files(tokenizer) == tokenizer_files(tokenizer) and len(calls) == 1
    tokenizer.add_tokens(["<new>"])
    tokenizer_files(tokenizer)
    assert len(calls) == 2


def test_a_fault_is_remembered_and_an_unwritable_cache_changes_nothing(tmp_path, monkeypatch):
    assert [verdicts.remembered_fault("a", lambda fault=fault: fault) for fault in ("it differs", None)] == [
        "it differs"
    ] * 2
    (tmp_path / "file").touch()
    monkeypatch.setenv("LIGHTNING_LORA_CACHE", str(tmp_path / "file"))
    assert verdicts.remembered_fault("a", lambda: None) is None
