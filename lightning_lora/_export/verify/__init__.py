"""Checking an export with stock transformers and PEFT."""
