"""lightning-lora beside its peers, on the same rows. Run `python -m benchmarks.speed --help`."""
