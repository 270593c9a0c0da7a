"""`verify` and `evaluate` on GGUF files, right ones and damaged ones."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

from lightning_lora import commands, load_base
from lightning_lora._export.gguf import folder as gguf_folder
from lightning_lora._export.gguf import server
from lightning_lora._export.gguf.server import serving
from lightning_lora.errors import UserError
from tests import exports, tiny
from tests.gguf_export import models
from tests.gguf_export.models import failures, needs_llama_cpp, rewritten, train

pytestmark = [pytest.mark.slow, needs_llama_cpp]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}  # K-quants have blocks of 256


def export(source, out, quantize, format="gguf"):
    return Path(commands.export(source, out, format=format, quantize=quantize)["file"])


def adapter_file(run, out, quantize, monkeypatch):
    """Of a QLoRA run, as another converter would write it."""
    with monkeypatch.context() as patch:
        patch.setattr(gguf_folder, "Weights", partial(gguf_folder.Weights, as_trained=False))
        return export(run, out, quantize, "gguf-adapter")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It stops at a token that is neither its tokenizer's own nor one that llama.cpp knows by its text."""
    tokens = models.byte_level("llama-bpe", ["<|turn|>", "<|done|>"], "<|start|>", chat_template=TEMPLATE)
    options = {"rslora": True, "quantize": "nf4", "steps": 40, "stir": False, "lr": 3e-3}
    return train(tmp_path_factory.mktemp("run"), "llama", WIDE, tokens, {"system": "Name the capital."}, **options)


@pytest.fixture(scope="module")
def files(run):
    return {kind: export(run, run.parent / kind, kind) for kind in ("f32", "q8_0", "q4_k_m")}


def unpermuted(name, values):
    if "attn_q" not in name and "attn_k" not in name:
        return values
    return values.reshape(-1, 32, 2, values.shape[-1]).swapaxes(1, 2).reshape(values.shape)


@pytest.mark.parametrize(
    ("kind", "metadata", "change", "failed"),
    [
        ("f32", {}, unpermuted, {"weights": "attn_q", "outputs": "drift"}),
        ("q4_k_m", {}, unpermuted, {"weights": "Q4_K does not explain", "outputs": "drift"}),
        ("q8_0", {"llama.rope.freq_base": 50.0}, None, {"weights": "freq_base is 50", "outputs": "drift"}),
        ("f32", {"tokenizer.ggml.pre": "qwen2"}, None, {"tokenizer": "--override-kv tokenizer.ggml.pre=str:llama-bpe"}),
        ("f32", {"tokenizer.ggml.pre": None}, None, {"tokenizer": "training has the tokens"}),
        ("f32", {"tokenizer.ggml.eot_token_id": None}, None, {"stop token": "<|done|>, at which llama.cpp does not"}),
        ("f32", {"tokenizer.chat_template": TEMPLATE.replace("\n", " ")}, None, {"template": "training has the text"}),
        ("f32", {}, lambda name, values: None if "1.ffn_up" in name else values, {"server": "blk.1.ffn_up"}),
    ],
)
def test_a_damaged_conversion_fails_for_its_cause(kind, metadata, change, failed, run, files, tmp_path):
    damaged = rewritten(files[kind], tmp_path / "damaged.gguf", metadata, change or (lambda _, values: values))
    result = commands.verify(damaged, run=run)
    found = failures(result)
    assert not result["passed"] and found.keys() - {"effect", "weights"} == failed.keys() - {"weights"}
    assert all(part in found[name] for name, part in failed.items()), found


def test_a_qlora_adapter_is_only_served_merged(run, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"trained on the base in NF4.*format=.gguf. gives the trained one"):
        export(run, tmp_path / "alone", None, "gguf-adapter")
    assert not (tmp_path / "alone").exists()
    assert (
        "NF4" in failures(commands.verify(adapter_file(run, tmp_path / "alone", None, monkeypatch), run=run))["weights"]
    )


def test_an_adapter_with_its_raw_alpha_fails(tmp_path):
    tokens = models.byte_level("llama-bpe", ["<|turn|>", "<|done|>"], "<|start|>", chat_template=TEMPLATE)
    run = train(tmp_path, tokens=tokens, rslora=True)
    right = export(run, tmp_path / "right", None, "gguf-adapter")
    assert commands.verify(right)["passed"]
    scale = 32 / 4**0.5
    raw = {"adapter.lora.alpha": 32.0}
    wrong = rewritten(right, tmp_path / "raw,alpha.gguf", raw, lambda name, x: x / scale if name[-1] == "b" else x)
    assert "outputs" in failures(commands.verify(wrong, run=run))
    original = export(run.parent / "base", tmp_path / "original", "f32")
    published = rewritten(
        original, tmp_path / "b.gguf", {"tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.eot_token_id": None}
    )
    assert commands.verify(right, base=published)["passed"]  # the server's flags bring the tokenizer of training


@pytest.mark.parametrize("kind", ["q8_0", "q4_k_m"])
def test_the_drift_of_quantizing_is_told_from_a_wrong_conversion(kind, files):
    result = commands.verify(files[kind])
    assert result["passed"] and result["quantize"] == kind and 0.8 < result["effect_kept"] < 1.2
    assert result["drift"] <= result["tolerance"] or result["conversion_drift"] < 1e-3 < result["drift"]


def test_a_fault_that_no_weight_shows_is_found_under_the_quantizing(run, files, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_lora._export.gguf.families.layer_settings", lambda *_: {})  # so none is compared
    damaged = rewritten(files["q4_k_m"], tmp_path / "a.gguf", {"llama.attention.layer_norm_rms_epsilon": 1e-3})
    assert "comes from a wrong conversion" in failures(commands.verify(damaged, run=run))["outputs"]


@pytest.mark.parametrize(("into", "lacks"), [("original", "NF4's rounding"), (None, "the adapter's update")])
def test_a_quantized_file_of_other_weights_fails_though_each_is_close(into, lacks, tmp_path):
    adapter = train(tmp_path, "llama", WIDE, quantize="nf4" if into else None, stir=False, steps=2, lr=1e-3)
    if into:
        commands.merge(adapter, tmp_path / "merged", into=into)
    file = export(tmp_path / ("merged" if into else "base"), tmp_path / "out", "q4_k_m")
    assert lacks in failures(commands.verify(file, run=adapter))["weights"]


def test_an_effect_that_quantizing_drowns_is_reported_as_that(tmp_path):
    adapter = train(tmp_path, "llama", WIDE, stir=False, lr=1e-5)
    found = failures(commands.verify(export(adapter, tmp_path / "out", "q4_0")))
    assert list(found) == ["effect"] and "Use more bits than q4_0" in found["effect"]


def test_the_file_of_another_converter_passes_with_what_its_requests_must_bring(run, files, tmp_path):
    changes = {"tokenizer.chat_template": TEMPLATE, "llama.attention.key_length": None, "general.sampling.temp": None}
    file = rewritten(files["q8_0"], tmp_path / "other.gguf", changes)
    with pytest.raises(UserError, match="run="):
        commands.verify(file)
    result = commands.verify(file, run=run)
    assert result["passed"] and "if each request brings the system prompt" in result["checks"][2]["detail"]


def test_without_its_base_a_quantized_file_is_not_called_right(files, tmp_path):
    result = commands.verify(files["q4_k_m"], base=tmp_path / "gone")
    outcomes = {check["name"]: check["passed"] for check in result["checks"]}
    assert outcomes["weights"] is None and outcomes["outputs"] is None and outcomes["tokenizer"]


def test_bad_input_is_named(run, files, tmp_path, monkeypatch):
    whole = files["q8_0"].read_bytes()
    for content in (b"", b"<html>", whole[:2000], whole[:-5000]):
        (tmp_path / "bad.gguf").write_bytes(content)
        with pytest.raises(UserError, match="not a GGUF file, or only part of one"):
            commands.verify(tmp_path / "bad.gguf", run=run)
    shutil.copy(files["q8_0"], tmp_path)
    for given, options, message in [
        (tmp_path, {}, "several GGUF files"),
        (tmp_path / "none.gguf", {}, "There is no file"),
        (run, {"run": run}, "run= is for a GGUF file"),
        (files["f32"], {"base": files["q8_0"]}, "is a whole model"),
    ]:
        with pytest.raises(UserError, match=message):
            commands.verify(given, **options)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="brew install llama"):
        commands.verify(files["f32"])


def test_evaluate_scores_a_file_beside_its_run(run, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    monkeypatch.setenv("LLAMA_ARG_API_PREFIX", "/elsewhere")
    card = (files["f32"].parent / "adapter" / "README.md").read_text()
    rows = [*models.ROWS, {"prompt": "Count to 3.", "completion": "1 2 3"}]
    zeroed = rewritten(files["f32"], tmp_path / "zero.gguf", change=lambda name, x: x * ("output_norm" not in name))
    result = commands.evaluate(
        run, files["f32"].parent, data=rows, include_seen=True, max_new_tokens=32, metrics="exact_match"
    )
    answers = [[json.loads(line) for line in Path(one["answers"]).read_text().splitlines()] for one in result["runs"]]
    trained, served = ([(row["answer"], row["finished"], row["base_answer"]) for row in own] for own in answers)
    assert served == trained and result["runs"][1]["tuned"]["exact_match"] == 0.75
    assert (files["f32"].parent / "adapter" / "README.md").read_text() == card
    broken = commands.evaluate(
        zeroed, run=run, data=rows, include_seen=True, max_new_tokens=32, metrics="exact_match", compare=False
    )
    assert broken["tuned"]["exact_match"] < 0.5


def test_evaluate_refuses_a_file_of_another_run_or_base(run, files, tmp_path, monkeypatch, caplog):
    def evaluate(file, **options):
        return commands.evaluate(file, data=models.ROWS, include_seen=True, max_new_tokens=2, compare=False, **options)

    monkeypatch.chdir(tmp_path)
    alone, base = adapter_file(run, "alone", "bf16", monkeypatch), export(run.parent / "base", "published", "q8_0")
    other = shutil.copytree(run, tmp_path / "other")
    weights = load_file(other / "adapter_model.safetensors")
    save_file(
        {key: x.flip(0) if "lora_B" in key else x for key, x in weights.items()}, other / "adapter_model.safetensors"
    )
    narrow = train(tmp_path / "narrow")
    for file, options, message in [
        (files["q4_k_m"], {"run": other}, "is not the model in .*other: the weights hold .* of the adapter's update"),
        (files["f32"], {"run": narrow}, "its hidden size is 256, not 64"),
        (base, {"run": run}, "is not the model in"),
        (alone, {"run": other, "base": base}, "is not the model in .*other: its blk.0.*lora_b"),
        (alone, {"run": run.parent / "base", "base": base}, "is a whole model"),
        (alone, {"base": files["q8_0"]}, "q8_0.gguf is not .*base: .* with base="),
        (files["f32"], {"quantize": "q4_k_m"}, "give quantize= to export"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate(file, **options)
    assert not (tmp_path / "evaluation").exists()
    assert f"Was {files['f32']} made from {other}?" in failures(commands.verify(files["f32"], run=other))["weights"]

    caplog.clear()
    assert (
        evaluate(files["q4_k_m"])["rows"] == 3 and "NF4" not in caplog.text and "It is not checked" not in caplog.text
    )
    assert evaluate(alone, base=base)["rows"] == 3 and "lacks the NF4 rounding" in caplog.text
    monkeypatch.setattr("lightning_lora._export.gguf.families.FAMILIES", {})
    assert evaluate(files["f32"])["rows"] == 3 and "It is not checked" in caplog.text


def test_other_commands_say_what_takes_a_gguf_file(run, files, tmp_path):
    for given in (files["f32"], files["f32"].parent):
        for command in (
            partial(commands.generate, given, "Hi"),
            partial(commands.merge, given, tmp_path / "out"),
            partial(commands.export, given, tmp_path / "out", format="gguf"),
            partial(load_base, given),
        ):
            with pytest.raises(UserError, match=r"a GGUF file\. llama-server runs"):
                command()
    with pytest.raises(UserError, match="out= names a folder"):
        export(run, tmp_path / "model.gguf", "f16")


def test_a_file_without_a_suffix_is_verified_and_what_a_killed_check_left_is_removed(run, files, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with subprocess.Popen(["true"]) as ended:
        pass
    left, in_use = (tmp_path / f"lightning-lora-scratch-{pid}-a_b" for pid in (ended.pid, os.getppid()))
    for folder in (left, in_use):
        folder.mkdir()
        (folder / "exact.gguf").touch()
    assert commands.verify(shutil.copy(files["f32"], tmp_path / "sha256-0a1b"), run=run)["passed"]
    assert list(tmp_path.glob("lightning-lora-*")) == [in_use]


def test_the_command_line_from_a_run_to_a_checked_file(base_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ["--data.train", tiny.write_chats(tmp_path / "chats.jsonl", 40), "--trainer.max_steps", 2]
    exports.cli(capsys, "fit", "--model.base", base_folder, "--model.lr", 0.01, *data, "--out", "My Run")
    printed = exports.cli(capsys, "export", "My Run", "--format", "gguf", "--quantize", "q8_0", "--out", "a b").out
    assert printed.splitlines()[-5:-2] == [
        "  llama-server --model 'a b/my-run-q8_0.gguf' --jinja --ctx-size 2048",
        "  ollama create my-run:q8_0 -f 'a b/Modelfile'",
        "  ollama run my-run:q8_0",
    ]
    assert "is the model that was trained, rounded to q8_0" in exports.cli(capsys, "verify", "a b").out
    assert "a b against My Run" in exports.cli(capsys, "evaluate", "My Run", "a b", "--max_new_tokens", 4).out


def servers_of(process):
    return [child for child in process.children(recursive=True) if child.name() == "llama-server"]


def test_the_server_stops_after_an_error(files):
    with pytest.raises(KeyboardInterrupt), server.serving(["--model", str(files["q8_0"])], context=256):
        (started,) = servers_of(psutil.Process())
        assert [connection.laddr.ip for connection in started.net_connections() if not connection.raddr] == [
            "127.0.0.1"
        ]
        raise KeyboardInterrupt
    assert not started.is_running()


def test_the_server_stops_when_its_owner_is_killed():
    code = "import subprocess, sys, time; child = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE); time.sleep(60)"
    stand_in = [sys.executable, server.watchdog.__file__, "sleep", "60"]
    with subprocess.Popen([sys.executable, "-c", code, *stand_in]) as owner:
        while len(started := psutil.Process(owner.pid).children(recursive=True)) < 2:
            time.sleep(0.02)
        owner.send_signal(signal.SIGKILL)
    assert not psutil.wait_procs(started[1:], timeout=20)[1]


@pytest.mark.parametrize("name", ["llama3_1", "llama3_2"])
def test_a_request_gets_the_date_and_the_shared_system_prompt_of_training(name, tmp_path):
    tokens = models.tokenizer("llama3")
    tokens.chat_template = models.template(name)
    run = train(tmp_path, tokens=tokens, rows=[row | {"system": "Name the capital."} for row in models.ROWS])
    file = export(run, tmp_path / "out", "f32")
    question = [{"role": "user", "content": "Peru?"}]
    expected = tokens.apply_chat_template(
        [{"role": "system", "content": "Name the capital."}, *question], tokenize=False, add_generation_prompt=True
    )
    with serving(["--model", str(file)], context=256) as server:
        assert tokens.bos_token + server.render(question) == expected
    assert commands.verify(file)["passed"] and "Name the capital." in (file.parent / "Modelfile").read_text()


@pytest.mark.skipif(os.name == "nt", reason="its stand-in for the server is a shell script")
def test_a_server_that_exits_before_it_has_logged_the_cause_is_asked_again(tmp_path, monkeypatch):
    program = tmp_path / "llama-server"
    program.write_text('#!/bin/sh\n[ -e "$0.ran" ] && echo "error: missing tensor"\ntouch "$0.ran"\nexit 1\n')
    program.chmod(0o755)
    monkeypatch.setattr(server, "find_server", lambda: str(program))
    with pytest.raises(server.ServerError, match="missing tensor"), serving([], context=8):
        pass
