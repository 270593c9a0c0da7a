"""Adapters that stock PEFT saved."""

import json

import peft
import pytest
import torch

from lightning_lora import LoRAModule
from lightning_lora.callbacks import AdapterExport
from lightning_lora.commands import generate, merge, verify
from lightning_lora.errors import UserError
from tests import exports, judge, runs, tiny
from tests.exports import by_peft, load, logits

VARIED = {
    "target_modules": r".*\.(0\.self_attn\.[qv]_proj|mlp\.down_proj)",
    "rank_pattern": {"v_proj": 2, r"1\.mlp\.down_proj": 6},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 7},
}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [VARIED, VARIED | {"use_rslora": True}, {"target_modules": ["up_proj"], "layers_to_transform": [1]}],
    ids=["patterns", "rslora", "layers"],
)
def test_it_trains_further_generates_merges_and_verifies(options, base_folder, tmp_path):
    theirs = by_peft(adapter := tmp_path / "theirs", base_folder, **options)
    expected = exports.stock_answer(theirs, tiny.tokenizer(), [{"role": "user", "content": "Hi"}], 8)
    assert generate(adapter, "Hi", max_new_tokens=8, dtype="float32")[0]["answer"] == expected
    merge(adapter, tmp_path / "merged")
    assert_close(logits(load(tmp_path / "merged")), logits(theirs))
    for folder in (adapter, tmp_path / "merged"):
        found = verify(folder)
        assert not any(check["passed"] is False for check in found["checks"])
        assert not found["passed"] and found["drift"] is None  # there is no probe to compare its outputs with

    module = LoRAModule(base_folder, adapter=adapter, lr=1e-2, dtype="float32")
    assert_close(logits(module), logits(theirs))
    runs.trainer(AdapterExport(tmp_path / "ours")).fit(module, runs.loader(tiny.padded(tiny.rows())))
    assert_close(logits(peft.PeftModel.from_pretrained(tiny.model(), tmp_path / "ours")), logits(module))
    assert (logits(module) - logits(theirs)).abs().max() > 1e-2


def test_validate_gives_pefts_loss(base_folder, tmp_path, capsys):
    theirs = by_peft(tmp_path / "theirs", base_folder, **VARIED)
    (tmp_path / "val.jsonl").write_text('{"prompt": "Hi", "completion": "Hello"}\n')
    flags = ["--model.base", base_folder, "--model.adapter", tmp_path / "theirs", "--model.dtype", "float32"]
    printed = exports.cli(capsys, "validate", *flags, "--data.val", tmp_path / "val.jsonl", "--json").out
    ids = torch.tensor(tiny.tokenizer().encode("<|user|>Hi<|end|><|assistant|>Hello<|end|>"))
    labels = ids.masked_fill(torch.arange(len(ids)) < 5, -100)
    assert json.loads(printed)["val/loss"] == pytest.approx(judge.mean_loss(theirs, [(ids, labels)]).item(), rel=1e-5)


def test_another_tools_qlora_merges_into_the_dequantized_weights_when_asked(base_folder, tmp_path):
    by_peft(tmp_path / "theirs", base_folder, **VARIED)
    merge(tmp_path / "theirs", tmp_path / "merged", into="dequantized")
    expected = peft.PeftModel.from_pretrained(judge.round_to_nf4(tiny.model()), tmp_path / "theirs")
    assert_close(logits(load(tmp_path / "merged")), logits(expected))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"bias": "all"}, "bias='all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ],
    ids=str,
)
def test_what_we_cannot_honour_is_refused_by_name(options, named, base_folder, tmp_path):
    by_peft(adapter := tmp_path / "theirs", base_folder, **{"target_modules": ["q_proj"]} | options)
    for use in (
        lambda: LoRAModule(base_folder, adapter=adapter),
        lambda: generate(adapter, "Hi"),
        lambda: merge(adapter, tmp_path / "merged"),
    ):
        with pytest.raises(UserError, match=named):
            use()


def test_a_pickled_adapter_is_never_opened(base_folder, tmp_path):
    by_peft(tmp_path, base_folder, **VARIED).save_pretrained(tmp_path / "old", safe_serialization=False)
    with pytest.raises(UserError, match="is a pickle"):
        generate(tmp_path / "old", "Hi")
