"""Every causal language model in transformers, built small. Run `python -m benchmarks.architectures --help`."""
