# Each target installs what it needs into $(VENV) first.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
ARM_FOLDER ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/nnjit-arm
BIN := $(VENV)/bin

.PHONY: demo test test-tools test-random test-arm lint format bench

demo: $(VENV)/.with-nnjit
	$(BIN)/nnjit run examples/digits/digits.onnx examples/digits/seven.png --labels examples/digits/labels.txt --top 3

test: $(VENV)/.with-test
	$(BIN)/python -m pytest -n $(WORKERS) $(ARGS)

test-tools: $(VENV)/.with-test
	NNJIT_SLOW=1 $(BIN)/python -m pytest -n $(WORKERS) tests/tools $(ARGS)

test-random: $(VENV)/.with-test
	$(BIN)/python -m tests.random_graphs --seconds 60 --first 0

test-arm: $(VENV)/.with-test
	tests/arm/setup.sh "$(ARM_FOLDER)" $(BIN)/python
	NNJIT_ARM_FOLDER="$(ARM_FOLDER)" $(BIN)/python -m pytest -n $(WORKERS) tests/arm tests/compiler/cpu tests/compiler/kernels -k "neon and not test_assembly" $(ARGS)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.with-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-nnjit: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
