# LoRA on a laptop. From the repository root:
#   lightning-lora fit --config examples/configs/lora.yaml --out runs/lora
model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  rank: 16
  alpha: 32
data:
  train: examples/data/tickets.jsonl
