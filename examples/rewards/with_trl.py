"""The example with TRL, for comparison. Usage: python with_trl.py OUT [STEPS]

It has the settings that `fit` chooses for config.yaml, and like `fit` it validates on greedy answers.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import checks
import datasets
import peft
import torch
import transformers
import trl

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
REWARDS = [checks.uses_the_word, checks.one_short_sentence]
NEW_TOKENS = 32
VALIDATIONS = 4


def read_rows(file: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(file).read_text(encoding="utf-8").splitlines()]


class Validate(transformers.TrainerCallback):
    def __init__(self) -> None:
        self._rows = read_rows("val.jsonl")
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(BASE, padding_side="left")
        self._began = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if state.global_step % max(1, state.max_steps // VALIDATIONS) == 0:
            reward, seconds = self._reward(given["model"]), time.monotonic() - self._began
            print(f"step {state.global_step}  validation reward {reward:.4f}  after {seconds:.0f} s", flush=True)

    on_train_begin = on_step_end

    @torch.no_grad()
    def _reward(self, model: Any) -> float:
        chats = [row["prompt"] for row in self._rows]
        inputs = self._tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, use_cache=True)
        texts = self._tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        completions = [[{"role": "assistant", "content": text}] for text in texts]
        words = [row["word"] for row in self._rows]
        return sum(sum(reward(completions=completions, word=words)) for reward in REWARDS) / len(self._rows)


def train(out: str, steps: int = 32) -> None:
    config = trl.GRPOConfig(
        out,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        pad_to_multiple_of=None,
        per_device_train_batch_size=8,  # TRL counts answers: a step has 4 prompts with 8 each
        gradient_accumulation_steps=4,
        max_completion_length=NEW_TOKENS,
        shuffle_dataset=False,
        max_steps=steps,
        learning_rate=3e-4,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.1},
        warmup_steps=steps // 10,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    rows = datasets.Dataset.from_list(read_rows("train.jsonl"))
    trainer = trl.GRPOTrainer(BASE, REWARDS, config, rows, peft_config=lora, callbacks=[Validate()])
    trainer.train()
    trainer.save_model(out)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    train(sys.argv[1], *map(int, sys.argv[2:]))
