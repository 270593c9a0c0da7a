"""A varied dozen from the sweep of every architecture."""

import json

import pytest

from benchmarks.architectures.__main__ import main
from benchmarks.architectures.check import check_architecture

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


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_trains_every_adapted_layer_and_passes_peft_merge_and_verify(name):
    for result in check_architecture(name):
        assert (result.outcome, result.layout) == ("passed", LAYOUTS[name]), result
        assert not [text for text in result.notices if "no gradient" in text or "unfused" in text]


def test_the_sweep_records_a_refusal_and_prints_a_table(tmp_path, capsys):
    main(["cpmant", "--out", str(tmp_path / "results.json")])
    assert "| refused | refused | cpmant |" in capsys.readouterr().out
    assert all(
        "not a causal model" in result["detail"] for result in json.loads((tmp_path / "results.json").read_text())
    )
