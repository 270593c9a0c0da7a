"""`export --converter`, with a stand-in for llama.cpp's script."""

import json
import shutil

import gguf
import pytest

from lightning_lora import commands
from lightning_lora.errors import UserError
from tests import exports, tiny
from tests.gguf_export import models
from tests.gguf_export.models import CONVERTER, error_against, failures, needs_llama_cpp

pytestmark = [pytest.mark.slow, needs_llama_cpp]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return models.train(tmp_path_factory.mktemp("gpt2"), "gpt2", data={"system": "Be brief."})


def test_its_file_is_verified_and_gets_the_prompting_of_training(adapter, tmp_path, capsys):
    (clone := tmp_path / "llama.cpp").mkdir()
    shutil.copyfile(CONVERTER, clone / "convert_hf_to_gguf.py")
    flags = ["--format", "gguf", "--quantize", "f32", "--converter", clone, "--out", tmp_path / "out"]
    printed = exports.cli(capsys, "export", adapter, *flags).out
    assert "ok       outputs" in printed and "ok       template    chats are rendered as in training\n" in printed
    (file,) = (tmp_path / "out").glob("*.gguf")
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == "gpt-2"
    assert error_against(models.by_peft(adapter), "--model", file) < 5e-3  # llama.cpp's GELU has 16 bits


def test_verify_tells_the_rounding_of_its_file_from_a_fault(adapter, tmp_path):
    file = commands.export(adapter, tmp_path / "out", format="gguf", quantize="q4_0", converter=CONVERTER)["file"]
    assert "Q4_0" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    result = commands.verify(file, converter=CONVERTER)
    assert result["passed"] and result["conversion_drift"] < 2e-3 < 0.03 < result["drift"]

    def swap(name, values):
        return values[::-1].copy() if name == "blk.0.ffn_up.weight" else values

    wrong = models.rewritten(file, tmp_path / "out" / "wrong.gguf", change=swap)
    assert "blk.0.ffn_up.weight is off" in failures(commands.verify(wrong, converter=CONVERTER))["weights"]


def test_a_wrong_conversion_is_not_written(adapter, tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_HEADS", "2")
    with pytest.raises(UserError, match=r"nothing is written:\s+outputs: drift"):
        commands.export(adapter, tmp_path / "out", format="gguf", converter=CONVERTER)
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_converted_is_refused_with_the_cause(tmp_path):
    base = tiny.save_base(tmp_path / "base", "bloom")

    def export(**options):
        commands.export(base, tmp_path / "out", **{"format": "gguf", "converter": CONVERTER} | options)

    with pytest.raises(UserError, match=r"There is no convert_hf_to_gguf\.py at"):
        export(converter=tmp_path)
    with pytest.raises(UserError, match='needs format="gguf"'):
        export(format="gguf-adapter")
    with pytest.raises(UserError, match="BloomForCausalLM is not supported"):
        export()
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(UserError, match="names code of its own"):
        export()
    assert not (tmp_path / "out").exists()
