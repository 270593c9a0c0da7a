"""Test a tiny version of every causal LM in transformers. Run `python -m benchmarks.architectures --help`."""
