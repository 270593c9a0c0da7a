# The example in docs/rewards.md. Run it in this folder, after `python prompts.py`.
model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
  objective: grpo
  rewards: [checks.uses_the_word, checks.one_short_sentence]
  max_new_tokens: 32
data:
  train: train.jsonl
  val: val.jsonl
  batch_size: 4
  shuffle: false  # so that with_trl.py sees the same prompts
trainer:
  max_steps: 32
