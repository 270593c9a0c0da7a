"""The parts of LoRAModule."""
