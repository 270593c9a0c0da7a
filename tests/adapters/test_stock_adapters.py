"""Adapters beyond plain LoRA that stock PEFT saved."""

import peft
import pytest
import torch

from lightning_lora import LoRAModule
from lightning_lora.commands import generate, merge, verify
from lightning_lora.errors import UserError
from tests import runs, tiny
from tests.adapters import stock
from tests.exports import edit_json, load, logits, stock_answer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
VOCABULARY = ["embed_tokens", "lm_head"]
CASES = {
    "DoRA": ("qwen2", {"use_dora": True, "target_modules": "all-linear"}),
    "token rows": ("llama", {"trainable_token_indices": [200, 3]}),
    "other rows in a tied head": ("qwen2", {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 7]}}),
    "token rows, resized": ("qwen2", {"trainable_token_indices": [273], "size": 276}),
    "resized alone": ("phi", {"size": 276}),
    "saved modules, resized": ("phi", {"modules_to_save": VOCABULARY, "size": 276}),
    "saved modules, tied": ("qwen2", {"modules_to_save": VOCABULARY, "ensure_weight_tying": True, "size": 276}),
    "a stored head": ("qwen2", {"target_modules": ["q_proj", "lm_head"]}),
    "a stored head, resized": ("phi", {"target_modules": ["q_proj", "lm_head"], "size": 276}),
    "experts": ("gpt_oss", {"target_parameters": EXPERTS}),
    "one projection": ("mixtral", {"target_parameters": EXPERTS[:1], "target_modules": []}),
    "all-linear, which takes the router too": ("qwen3_moe", {"target_modules": "all-linear"}),
}


def saved_by_peft(folder, name, options):
    options = {"r": 4, "task_type": "CAUSAL_LM", "target_modules": ["q_proj"]} | options
    base, size = tiny.save_base(folder / "base", name), options.pop("size", None)

    def fresh():
        model = load(base)
        model.resize_token_embeddings(size, mean_resizing=False)
        return model

    model = peft.get_peft_model(fresh(), peft.LoraConfig(**options)).eval()
    stock.stir(model)
    model.save_pretrained(folder / "theirs")
    return base, model, fresh


@pytest.mark.parametrize("case", CASES)
def test_it_generates_merges_and_trains_on(case, tmp_path):
    base, theirs, fresh = saved_by_peft(tmp_path, *CASES[case])
    expected, adapter, close = logits(theirs), tmp_path / "theirs", {"atol": 1e-4, "rtol": 1e-4}
    answer = stock_answer(theirs, tiny.tokenizer(), [{"role": "user", "content": "Hi"}], 4)
    assert generate(adapter, "Hi", max_new_tokens=4, dtype="float32")[0]["answer"] == answer
    merge(adapter, tmp_path / "merged")
    torch.testing.assert_close(logits(load(tmp_path / "merged")), expected, **close)

    module = LoRAModule(base, adapter=adapter, dtype="float32", lr=0.01)
    torch.testing.assert_close(logits(module.eval()), expected, **close)
    (trainer := runs.trainer()).fit(module, runs.loader(tiny.padded(tiny.rows())))
    trained = logits(module.eval())
    assert not torch.allclose(trained, expected, atol=0.01)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    module.save_adapter(tmp_path / "ours")
    assert [check for check in verify(tmp_path / "ours")["checks"] if check["passed"] is False] == []
    reopened = (
        LoRAModule.load_from_checkpoint(tmp_path / "a.ckpt"),
        LoRAModule(base, adapter=tmp_path / "a.ckpt", dtype="float32"),
    )
    for model in (stock.in_peft(fresh(), tmp_path / "ours"), *reopened):
        torch.testing.assert_close(logits(model.eval()), trained, **close)


def test_a_stored_head_that_is_the_bases_own_is_not_stored_again(tmp_path):
    base, _, _ = saved_by_peft(tmp_path, *CASES["a stored head"])
    module = LoRAModule(base, adapter=tmp_path / "theirs", dtype="bfloat16")
    module.configure_model()
    assert {key.split(".")[-2] for key in module.state_dict()} == {"lora_A", "lora_B"}


def test_the_expert_layout_of_an_older_peft_is_refused(tmp_path):
    saved_by_peft(tmp_path, *CASES["experts"])
    edit_json(tmp_path / "theirs" / "adapter_config.json", peft_version="0.18.1")
    with pytest.raises(UserError, match=r"saved by PEFT 0\.18"):
        generate(tmp_path / "theirs", "Hi")
