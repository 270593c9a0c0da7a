"""GGUF files, judged by llama.cpp against stock transformers and PEFT."""

import json
import random
import shlex
import shutil
from pathlib import Path

import gguf
import pytest
import torch
import transformers

from lightning_lora import LoRAModule, commands
from lightning_lora._export.gguf import weights
from lightning_lora._export.gguf.server import serving
from lightning_lora.errors import UserError
from tests import exports, tiny
from tests.gguf_export import models
from tests.gguf_export.models import error_against, failures, needs_llama_cpp, train

pytestmark = pytest.mark.slow

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1, 1.2, 1.5, 2, 2.5, 3], "long_factor": [9.0] * 6}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
MOE = {"norm_topk_prob": True}
FAMILIES = {  # the architecture, its config, its tokenizer, and how the data is given
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True}, "llama3", {"system": 'Be "brief".'}),
    "mistral": ("mistral", {"sliding_window": 512, "head_dim": 32}, "mistral", {"system": "Be brief."}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}, "qwen2_5", {}),
    "qwen3": ("qwen3", {}, "qwen3", {"chat_template_kwargs": {"enable_thinking": False}}),
    "qwen3_moe": ("qwen3_moe", MOE, "qwen3", {}),
    "gemma3": ("gemma3_vision", {"rope_parameters": GEMMA_ROPE}, "gemma3", {}),
    "phi3": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 1024}, "phi3", {}),
}


def export(source, out, quantize="f32", format="gguf"):
    return commands.export(source, out, format=format, quantize=quantize)


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_answers_as_stock_peft_does_merged_and_as_an_adapter(family, tmp_path):
    name, config, kind, data = FAMILIES[family]
    targets = "all-linear,experts" if family == "qwen3_moe" else "all-linear"
    adapter = train(tmp_path, name, config, models.tokenizer(kind), data, rslora=True, targets=targets)
    stock = models.by_peft(adapter)
    merged = export(adapter, tmp_path / "merged")
    assert error_against(stock, "--model", merged["file"]) < 2e-3
    result = commands.verify(tmp_path / "merged")
    assert [check["passed"] for check in result["checks"]] == [True] * 6, result["checks"]
    assert merged["modelfile"]

    base, alone = (
        export(tmp_path / "base", tmp_path / "plain"),
        export(adapter, tmp_path / "lora", None, "gguf-adapter"),
    )
    flags = [base["file"] if flag == "BASE.gguf" else flag for flag in shlex.split(alone["serve"][0])[1:-2]]
    assert error_against(stock, *flags) < 2e-3
    assert not failures(commands.verify(alone["file"], base=base["file"]))


@needs_llama_cpp
def test_an_adapter_keeps_the_rank_and_the_alpha_of_each_layer(base_folder, tmp_path):
    patterns = {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"q_proj": 7}, "use_rslora": True}
    stock = exports.by_peft(tmp_path / "peft", base_folder, target_modules="all-linear", **patterns)
    base = export(base_folder, tmp_path / "base")["file"]
    alone = export(tmp_path / "peft", tmp_path / "lora", None, "gguf-adapter")["file"]
    assert error_against(stock, "--model", base, "--lora", alone) < 2e-3
    for result in (commands.verify(alone, base=base), commands.verify(base, run=base_folder)):  # neither has a probe
        assert result["passed"] and result["drift"] < 1e-3
    assert "outputs" in failures(commands.verify(base, run=tmp_path / "peft"))


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "options", "refused"),
    [
        ("qwen2", {"quantize": "nf4", "dora": True, "new_tokens": [f"<new{n}>" for n in range(6)]}, "DoRA or trained"),
        ("llama", {"modules_to_save": ["norm", "lm_head"], "dtype": "bfloat16"}, "all of "),
        ("qwen2", {"targets": "q_proj,lm_head"}, "LoRA on lm_head, which is tied"),
    ],
)
def test_what_only_a_merge_can_carry_comes_along_and_is_refused_in_an_adapter(name, options, refused, tmp_path):
    rows = [*models.ROWS, {"prompt": "New?", "completion": "<new1> <new5>"}]
    adapter = train(tmp_path, name, rows=rows, steps=3, train_tokens="auto", **options)
    file = export(adapter, tmp_path / "merged")["file"]
    result = commands.verify(file)
    assert not failures(result) and result["drift"] < 5e-3
    if "dtype" not in options:
        commands.merge(adapter, tmp_path / "stock")
        assert error_against(exports.load(tmp_path / "stock"), "--model", file) < 2e-3
    with pytest.raises(UserError, match=refused):
        export(adapter, tmp_path / "lora", None, "gguf-adapter")
    assert not (tmp_path / "lora").exists()


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o", "spm"])
def test_llama_cpp_splits_random_text_as_the_tokenizer_does(kind, tmp_path):
    if kind == "spm":
        tokens = models.sentencepiece_tokenizer(transformers.LlamaTokenizer, [], None)
    else:
        tokens = models.byte_level(kind)
    tiny.model(vocab_size=len(tokens)).save_pretrained(tmp_path / "phi3-is-only-its-name")
    tokens.save_pretrained(tmp_path / "phi3-is-only-its-name")
    file = export(tmp_path / "phi3-is-only-its-name", tmp_path / "out")["file"]
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == kind.replace("spm", "default")
    draw, parts = random.Random(0), [*"aZ 1\n\t'.,/é世😀", "  ", "'s", "'LL", "123", "the", "Case", "return", "\n\n"]
    with serving(["--model", file], context=256) as server:
        for text in ("x" + "".join(draw.choices(parts, k=20)) for _ in range(40)):
            assert server.tokenize(text) == tokens.encode(text), text


def test_a_tokenizer_that_skips_merges_is_refused_only_where_that_changes_a_word(tmp_path):
    tokens = models.byte_level("harmony")
    tiny.model(vocab_size=len(tokens) + 1).save_pretrained(tmp_path / "base")
    tokens.save_pretrained(tmp_path / "base")
    file = export(tmp_path / "base", tmp_path / "out")["file"]
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == "gpt-4o"
    rules = json.loads((tmp_path / "base" / "tokenizer.json").read_text())
    rules["model"]["merges"].pop()
    (tmp_path / "base" / "tokenizer.json").write_text(json.dumps(rules))
    with pytest.raises(UserError, match="its pre-tokenizer is not one of"):
        export(tmp_path / "base", tmp_path / "refused")


@pytest.mark.parametrize(("quantize", "tolerance"), [("f32", 1e-4), (None, 0.02), ("BF16", 0.2), ("q8_0", 0.4)])
def test_transformers_reads_the_file_back(quantize, tolerance, tmp_path):
    trained = exports.trained()
    result = export(trained.adapter, tmp_path / "out", quantize)
    file = Path(result["file"])
    assert {path.name for path in file.parent.iterdir()} == {file.name, "Modelfile", "adapter"}
    types = {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert types == {"F32", (quantize or "f16").upper()} and result["bytes"] == file.stat().st_size
    loaded = transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    assert (exports.logits(loaded) - exports.logits(trained.module.model)).abs().max() < tolerance


@pytest.mark.parametrize(
    ("name", "config", "tokens", "message"),
    [
        ("gpt2", {}, None, "its type is gpt2"),
        ("qwen3_moe", {}, None, "its norm_topk_prob is False"),
        ("llama", {"hidden_act": "gelu"}, None, "its hidden_act is 'gelu'"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 8}}, None, "beta_fast"),
        ("llama", {"vocab_size": 904}, "unknown", "its pre-tokenizer is not one of"),
    ],
)
def test_any_other_model_is_refused_with_the_way_to_the_converter(name, config, tokens, message, tmp_path):
    tiny.save_base(tmp_path / "base", name, **config)
    if tokens:
        models.byte_level(tokens).save_pretrained(tmp_path / "base")
    with pytest.raises(UserError, match=f"(?s){message}.*give that folder with converter="):
        export(tmp_path / "base", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_window_that_llama_cpp_lacks_limits_the_context_or_is_refused(tmp_path, caplog):
    short = train(tmp_path / "short", "mistral", {"sliding_window": 300})
    result = export(short, tmp_path / "out")
    assert result["serve"][0].endswith("--ctx-size 300") and "sliding window of 300" in caplog.text
    assert "num_ctx 300" in Path(result["modelfile"]).read_text()
    assert gguf.GGUFReader(result["file"]).fields["llama.context_length"].contents() == 300
    long = train(tmp_path / "long", "mistral")
    with pytest.raises(UserError, match="sliding window of 7 tokens, and training had rows of"):
        export(long, tmp_path / "refused")
    if shutil.which("llama-server"):  # the converter's file has no window either
        with pytest.raises(UserError, match="sliding window of 7 tokens"):
            commands.export(long, tmp_path / "refused", format="gguf", converter=models.CONVERTER)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format", "gguf", "--quantize", "q4_k_m"], "conda install -c conda-forge llama.cpp"),
        (["--format", "gguf", "--quantize", "nf4"], "Use one of: f32, f16, bf16, q8_0"),
        (["--format", "gguf-adapter", "--quantize", "q8_0"], "Use one of: f32, f16, bf16."),
        (["--quantize", "q8_0"], "Add --format gguf"),
    ],
)
def test_a_storage_that_cannot_be_written_is_refused_before_the_run_is_read(flags, message, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert message in exports.cli(capsys, "export", "./nowhere", "--out", "nowhere", *flags, status=2).err


def test_an_export_that_fails_halfway_leaves_nothing(tmp_path, monkeypatch):
    tensors = weights.Weights.tensors

    def failing(self):
        for number, tensor in enumerate(tensors(self)):
            if number == 5:
                raise KeyboardInterrupt
            yield tensor

    monkeypatch.setattr(weights.Weights, "tensors", failing)
    with pytest.raises(KeyboardInterrupt):
        export(exports.trained().adapter, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_values_too_large_for_f16_are_refused(tmp_path):
    module = LoRAModule(tiny.save_base(tmp_path / "base"), dtype="float32")
    module.save_adapter(tmp_path / "adapter")
    exports.edit_tensors(tmp_path / "adapter" / exports.WEIGHTS, lambda all_: [one.fill_(300) for one in all_.values()])
    with pytest.raises(UserError, match="too large for f16"):
        export(tmp_path / "adapter", tmp_path / "out", "f16")


@needs_llama_cpp
def test_a_run_of_the_first_release_is_exported(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures" / "format-1"
    commands.export(stored / "run", tmp_path / "out", format="gguf", quantize="f32", base=stored / "base")
    result = commands.verify(tmp_path / "out", base=stored / "base")
    assert not failures(result) and result["drift"] < 1e-3
