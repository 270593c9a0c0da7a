"""Writing and reading adapters in PEFT's format."""
