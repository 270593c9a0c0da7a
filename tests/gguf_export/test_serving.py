"""What `plan` and `fit` say about serving, judged by what `export` then does."""

import pytest
from tokenizers.normalizers import Normalizer

from lightning_lora import commands
from lightning_lora.errors import UserError
from tests import exports, tiny
from tests.gguf_export import models

pytestmark = pytest.mark.slow

GGUF = {"gguf", "ollama", "gguf-adapter"}
ADAPTERS = {"vllm-adapter", "gguf-adapter"}


def exported_ways(adapter, out):
    ways = set()
    for format in ("gguf", "gguf-adapter"):
        try:
            result = commands.export(adapter, out / format, format=format)
        except UserError:
            continue
        ways |= {format, "ollama"} if result["modelfile"] else {format}
    return ways


@pytest.mark.parametrize(
    ("name", "tokens", "options", "lacking"),
    [
        ("llama", None, {}, set()),
        ("llama", None, {"dora": True}, ADAPTERS),
        ("llama", None, {"train_tokens": ["<|end|>"]}, ADAPTERS),
        ("llama", "unknown", {}, {"gguf", "ollama"}),
        ("granitemoe", None, {"quantize": "nf4"}, ADAPTERS | {"peft"}),
        ("mistral", None, {}, GGUF),  # its rows are longer than its sliding window
        ("gemma4", None, {}, {"ollama", "gguf-adapter"}),
        ("gpt2", None, {}, GGUF),
    ],
)
def test_plan_names_the_ways_that_export_then_has(name, tokens, options, lacking, tmp_path):
    tokens = tokens and models.byte_level(tokens, chat_template=tiny.tokenizer().chat_template, eos="<|end|>")
    adapter = models.train(tmp_path, name, tokens=tokens, stir=False, **options)
    serving = commands.plan(str(tmp_path / "base"), models.ROWS, val_fraction=0, **options)["serving"]
    assert {way for way, reason in serving.items() if reason} == lacking
    assert exported_ways(adapter, tmp_path) == GGUF - lacking


def test_a_tokenizer_that_cannot_be_described_does_not_stop_the_run(tmp_path):
    class Whole:
        def normalize(self, text):
            pass

    tokens = tiny.tokenizer()
    tokens.backend_tokenizer.normalizer = Normalizer.custom(Whole())
    serving = commands.plan(str(tiny.save_base(tmp_path / "base")), tokenizer=tokens)["serving"]
    assert "export would fail" in serving["gguf"] and serving["merged"] is None


def test_fit_says_so_before_it_trains_and_so_does_plan(tmp_path, capsys):
    flags = ["--model.base", tiny.save_base(tmp_path / "base", "gpt2"), "--model.dora", "true"]
    flags += ["--data.train", tiny.write_chats(tmp_path / "rows.jsonl", 8)]
    planned = exports.cli(capsys, "plan", *flags).out
    fitted = exports.cli(capsys, "fit", *flags, "--trainer.max_steps", 1, "--out", tmp_path / "run").out
    for printed in (planned, fitted.partition("\nSteps")[0]):
        assert "Serving   merged model, PEFT adapter\n" in printed
        assert "No vLLM adapter: a run with DoRA must be merged." in printed
        assert "No GGUF, Ollama or GGUF adapter: its type is gpt2." in printed and "--converter" in printed
