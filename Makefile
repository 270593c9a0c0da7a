PYTHON ?= python3
# Development is pinned to one torch. The package itself accepts a range.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench $(VENV)/litgpt/.ready
	$(BIN)/python -m benchmarks.speed $(ARGS)

# It installs nothing, so that it can use the torch that came with the GPU machine.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

$(VENV)/.package: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile $(TORCH) -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.package
	$(BIN)/pip install -q --no-compile $(TORCH) -e ".[$*]"
	touch $@

# LitGPT pins a huggingface_hub and a jsonargparse older than ours, so it gets an environment of its own.
$(VENV)/litgpt/.ready: | $(VENV)/.package
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH) litgpt==0.5.13 "bitsandbytes<0.50" "tokenizers<1"
	touch $@
