"""Loading a base, its LoRA and NF4 layers, and running it on packed rows."""
