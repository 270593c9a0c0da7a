"""Describing a checkpoint from its safetensors headers."""
