"""Speed and memory benchmarks. They are not installed with the package."""
