# Distil SmolLM2-360M-Instruct into an adapter on the 135M model. From the repository root:
#   lightning-lora fit --config examples/configs/distil.yaml --out runs/distil
model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  distill_weight: 0.7
  lr: 1.0e-3
data:
  train: examples/data/tickets.jsonl
  val_fraction: 0.1
