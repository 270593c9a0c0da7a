"""The example's DPO stage with TRL, for comparison. Usage: python with_trl.py SFT_ADAPTER OUT"""

import json
import sys
from pathlib import Path

import datasets
import peft
import transformers
import trl


def read_pairs(file: str) -> datasets.Dataset:
    pairs = []
    for row in json.loads(Path(file).read_bytes()):
        prompt = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
        answers = {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
        if row["chosen"] != row["rejected"]:
            pairs.append({"prompt": [{"role": "user", "content": prompt}], **answers})
    return datasets.Dataset.from_list(pairs)


def train(adapter: str, out: str) -> None:
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="float32", is_trainable=True)
    config = trl.DPOConfig(
        out,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        pad_to_multiple_of=None,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        max_steps=30,
        learning_rate=2e-5,
        lr_scheduler_type="cosine",
        warmup_steps=3,
        save_strategy="no",
        report_to="none",
    )
    data = {"train_dataset": read_pairs("train.json"), "eval_dataset": read_pairs("val.json")}
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    trainer = trl.DPOTrainer(model, args=config, processing_class=tokenizer, **data)
    trainer.train()
    print(json.dumps(trainer.evaluate(), indent=1))
    model.save_pretrained(out, selected_adapters=["default"])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    train(*sys.argv[1:])
