# QLoRA on a mixture of experts, with adapters on the attention and on every expert:
#   lightning-lora fit --config examples/configs/experts.yaml
model:
  base: ibm-granite/granite-3.1-1b-a400m-instruct
  quantize: nf4
  targets: [all-linear, experts]
  rank: 8
  alpha: 16
  lr: 5.0e-4
data:
  train: examples/data/tickets.jsonl
trainer:
  max_epochs: 2
out: runs/experts
