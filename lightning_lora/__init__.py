"""LoRA and NF4 QLoRA fine-tuning on the stock Lightning Trainer."""
