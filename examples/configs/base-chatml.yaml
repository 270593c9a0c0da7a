# A base model learns a chat format, in a few minutes on a laptop:
#   lightning-lora fit --config examples/configs/base-chatml.yaml
model:
  base: HuggingFaceTB/SmolLM2-135M
  # This tokenizer has both markers, but pretraining never used them. Another base would get them added.
  new_tokens: ["<|im_start|>", "<|im_end|>"]
  lr: 1.0e-3
data:
  train: examples/data/tickets.jsonl
  chat_template: chatml
trainer:
  max_epochs: 3
out: runs/base-chatml
