import json

import peft
import pytest
import torch
import transformers

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora.callbacks import AdapterExport
from tests import runs, tiny

pytestmark = pytest.mark.slow

GSM8K = tiny.SHARED_DATA / "gsm8k_train_2000.jsonl"


@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K in ../shared/data")
def test_the_first_five_losses_in_bf16_are_within_a_hundredth_of_fp32s(caplog):
    rows = sorted(map(json.loads, GSM8K.read_text().splitlines()), key=lambda row: len(str(row)))[:20]
    losses = {}
    for dtype in ("float32", "bfloat16"):
        torch.manual_seed(0)
        watch = runs.Watch()
        runs.trainer(watch).fit(
            LoRAModule(tiny.SMOL, dtype=dtype), InstructionDataModule(rows, val_fraction=0, batch_size=4)
        )
        losses[dtype] = watch.series("train/loss")
    print(losses)
    assert len(losses["float32"]) == 5
    assert losses["bfloat16"] == pytest.approx(losses["float32"], abs=0.01)
    assert "fallback path" not in caplog.text


@pytest.mark.parametrize(("dtype", "quantize"), [("bfloat16", None), ("bfloat16", "nf4"), ("float32", "nf4")])
@pytest.mark.parametrize("name", [tiny.SMOL, "distilbert/distilgpt2"])
def test_rounding_does_not_keep_a_trained_model_off_the_tuned_path(name, dtype, quantize, caplog):
    assert LoRAModule(name, dtype=dtype, quantize=quantize).model.training
    assert "fallback path" not in caplog.text


def test_a_base_without_a_template_trains_and_exports_for_stock_peft(chats_file, tmp_path):
    module = LoRAModule("distilbert/distilgpt2", lr=1e-3, dtype="float32")
    runs.trainer(AdapterExport(tmp_path), max_steps=2).fit(module, InstructionDataModule(chats_file, val_fraction=0))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": "Count to 3."}], return_tensors="pt")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(**inputs).logits, module.eval()(**inputs).logits, atol=2e-3, rtol=1e-4)
    assert len(loaded.peft_config["default"].revision) == 40
