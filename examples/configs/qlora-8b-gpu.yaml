# QLoRA of an 8B model on one GPU. This config has not been run with these weights. Check that it fits first:
#   lightning-lora plan --config examples/configs/qlora-8b-gpu.yaml --data.train chats.jsonl
#   lightning-lora fit  --config examples/configs/qlora-8b-gpu.yaml --data.train chats.jsonl --out runs/8b
model:
  base: Qwen/Qwen3-8B
  quantize: nf4
  rank: 16
  alpha: 32
data:
  batch_size: 16
  max_length: 4096
export:
  monitor: val/loss
trainer:
  accelerator: gpu
  devices: 1
