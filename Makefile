PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Development installs the versions in constraints.txt. The package itself accepts ranges.
INSTALL := $(BIN)/pip install -q --no-compile -c constraints.txt
TORCH := $(shell grep '^torch==' constraints.txt)
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile
# A Python for `make lowest`. If it has the lowest torch already, that one is used.
LOWEST_PYTHON ?= $(PYTHON)

.PHONY: demo quick test test-extra test-bench lint lowest constraints bench gpu-check

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

quick: lint
	$(PYTEST) -m "not slow and not bench and not extra"

test: lint
	$(PYTEST) -m "not bench and not extra"

test-extra: $(VENV)/.dev
	$(PYTEST) -m extra

test-bench: $(VENV)/.dev
	$(PYTEST) -m bench

# mypy and import-linter must find callbacks/ inside the package, where it is installed.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint/lightning_lora && mkdir -p build/lint && cp -Rp lightning_lora pyproject.toml build/lint
	rm build/lint/lightning_lora/callbacks.py && cp -Rp callbacks build/lint/lightning_lora
	cd build/lint && $(abspath $(BIN))/mypy && $(abspath $(BIN))/lint-imports

# From a wheel, on the lowest version of each dependency, and beside Colab's old torchao.
lowest: $(VENV)/lowest/.ready
	rm -rf build/lib
	$(VENV)/lowest/bin/pip install -q --no-deps --force-reinstall .
	$(VENV)/lowest/bin/python tests/journey.py

$(VENV)/lowest/.ready: pyproject.toml
	$(LOWEST_PYTHON) -m venv --clear --system-site-packages $(@D)
	$(@D)/bin/python .ci/lowest.py > $(@D)/constraints.txt
	$(@D)/bin/pip install -q --no-compile -r $(@D)/constraints.txt "jsonargparse[signatures]" torchao==0.10.0
	touch $@

# The newest versions that pyproject.toml allows. For another torch: make constraints TORCH=torch==X
constraints:
	$(PYTHON) -m venv --clear build/constraints
	build/constraints/bin/pip install -q --no-compile $(TORCH) -e ".[dev,bench]"
	echo "# Written by \`make constraints\`." > build/constraints.txt
	build/constraints/bin/pip freeze --exclude-editable | sed 's/+.*//' >> build/constraints.txt
	mv build/constraints.txt constraints.txt
	rm -rf build/constraints

bench: $(VENV)/.bench $(VENV)/litgpt/.ready $(VENV)/unsloth/.ready
	$(BIN)/python -m benchmarks.speed $(ARGS)

# It installs nothing, so that it can use the torch that came with the GPU machine.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

$(VENV)/.package: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.package
	$(INSTALL) -e ".[$*]"
	touch $@

# LitGPT pins a huggingface_hub and a jsonargparse older than ours, so it gets an environment of its own.
$(VENV)/litgpt/.ready: | $(VENV)/.package
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH) litgpt==0.5.13 "bitsandbytes<0.50" "tokenizers<1"
	touch $@

# Unsloth needs an older TRL, and its other requirements would bring a GPU's packages.
$(VENV)/unsloth/.ready: | $(VENV)/.package
	$(BIN)/pip install -q --no-deps --target $(@D) unsloth==2026.10.9 unsloth_zoo==2026.12.13 trl==1.20.0
	touch $@
