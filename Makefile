PYTHON ?= python3
BIN := .venv/bin
NODE_PYTHON ?= $(if $(wildcard .venv/installed-dev),$(BIN)/python,$(PYTHON))

.PHONY: quickstart test lint docs bench gpu-kit gpu-check

quickstart: .venv/installed
	$(BIN)/python -m grpo.main --config quickstart $(ARGS)

# Without vLLM or the libraries of environments the rest still runs, and pytest's summary lists what it left out.
# In CI those tests fail. Four workers even on two cores, as many tests mostly wait.
test: .venv/installed-dev
	-PYTHON=$(PYTHON) scripts/install-test-vllm
	-PYTHON=$(PYTHON) scripts/install-test-libraries
	$(BIN)/python -m pytest --numprocesses 4 --dist loadgroup $(ARGS)
	@if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then $(BIN)/python -m pytest -m cuda; fi

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/installed-dev
	$(BIN)/zensical build --clean --strict

bench: .venv/installed-dev
	PYTHON=$(PYTHON) benchmarks/run-all "$(GSM8K)" "$(SNIPS)"

# Run where there is a network. The kit is for the node's Python, which is 3.12 unless ARGS="--python 3.13".
gpu-kit: .venv/installed-dev
	$(BIN)/python scripts/gpu_kit.py $(ARGS)

# It installs nothing, so that it works on an offline node.
gpu-check:
	$(NODE_PYTHON) scripts/gpu_check.py $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("grpo needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; this takes a few minutes, once."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

# The tests import a small part of what this installs, so Python compiles that when it is first used, and keeps it.
unexport PYTHONDONTWRITEBYTECODE
.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/installed
