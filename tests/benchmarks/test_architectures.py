"""A varied dozen from the sweep of every architecture."""

import json
from dataclasses import asdict

import pytest

from benchmarks.architectures import table
from benchmarks.architectures.__main__ import main
from benchmarks.architectures.check import Result, check_architecture

pytestmark = pytest.mark.slow

LAYOUTS = {
    "bloom": "padded",
    "deepseek_v3": "packed",  # shared experts, named as the fused ones are
    "ergo": "packed",  # its code reads a weight's dtype, and its files hold one transposed
    "falcon": "packed",  # its layers subclass Linear
    "falcon_h1": "packed",  # PEFT forbids its out_proj
    "gemma3n_text": "packed",  # training reads two layers' weights
    "gemma4": "packed",  # head_dim differs by layer
    "jamba": "packed",  # it calls dt_proj only when quantized
    "mamba": "packed",  # it never calls dt_proj
    "mistral3": "packed",  # AutoModelForCausalLM does not take it
    "nemotron_h": "packed",
    "qwen3_5_moe": "packed",  # trained without its wrapper, and stored with a key for each expert
}


IN_CI = ("bloom", "falcon", "mamba")


@pytest.mark.parametrize("name", [pytest.param(one, marks=[pytest.mark.extra] * (one not in IN_CI)) for one in LAYOUTS])
def test_it_trains_every_adapted_layer_and_passes_peft_merge_and_verify(name):
    for result in check_architecture(name):
        assert (result.outcome, result.layout) == ("passed", LAYOUTS[name]), result
        assert not [text for text in result.notices if "no gradient" in text or "unfused" in text]
        assert ("GGUF" in result.serves) == (name in ("gemma4", "qwen3_5_moe"))


@pytest.mark.parametrize("name", ["ergo", "lfm2"])  # its largest weight; and in NF4, most of its other values
def test_a_16_bit_model_may_have_much_in_float32(name):
    assert [result.outcome for result in check_architecture(name, "bfloat16")] == ["passed"] * 2


def test_the_manuals_table_joins_the_dtypes_and_replaces_only_itself(tmp_path):
    def results(name, failing=(), **facts):
        variants = [(nf4, dtype) for dtype in ("bfloat16", "float32") for nf4 in (False, True)]
        outcomes = {variant: "failed" if set(failing) & set(variant) else "passed" for variant in variants}
        return [asdict(Result(name, *variant, outcomes[variant], layout="packed", **facts)) for variant in variants]

    usual = {"extras": ["DoRA", "new tokens"], "serves": ["PEFT", "GGUF"]}
    rows = [*results("b", **usual), *results("a", **usual), *results("c", ["bfloat16"], serves=["PEFT"])]
    rows += results("d", [True], extras=["DoRA", "token rows"], serves=["PEFT"], is_multimodal=True)
    (tmp_path / "results.json").write_text(json.dumps(rows))
    head = "Before\n\n| Loads | Trains | Serves | Model types |\n|---|---|---|---|\n"
    (page := tmp_path / "page.md").write_text(f"{head}| old | | | |\n\nAfter\n")
    table.main([str(tmp_path / "results.json"), "--page", str(page)])
    assert page.read_text() == (
        f"{head}| text | packed | PEFT, GGUF | a, b |\n"
        "| multimodal, no NF4 | packed, no new tokens | PEFT | d |\n"
        "| text, float32 only | packed, no token rows | PEFT | c |\n\nAfter\n"
    )


def test_the_sweep_records_a_refusal_and_prints_a_table(tmp_path, capsys):
    main(["cpmant", "--out", str(tmp_path / "results.json")])
    assert "| refused |  |  | cpmant |" in capsys.readouterr().out
    assert all(
        "not a causal model" in result["detail"] for result in json.loads((tmp_path / "results.json").read_text())
    )
