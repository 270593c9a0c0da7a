"""Test and benchmark a GPU within a deadline. Run `python -m benchmarks.gpu_check --help`."""
