# QLoRA on a laptop. From the repository root:
#   lightning-lora fit --config examples/configs/qlora.yaml --out runs/qlora
model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  quantize: nf4
  rank: 16
  alpha: 32
data:
  train: examples/data/tickets.jsonl
