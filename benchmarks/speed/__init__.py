"""Compare training speed with other tools on the same rows. Run `python -m benchmarks.speed --help`.

A contender is one tool with one set of settings. A peer is any contender other than lightning-lora.
"""
